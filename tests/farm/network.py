"""Hosts in network namespaces of their own, joined by a switch. Each lasts as long as the process that holds it."""

import contextlib
import ctypes
import shutil
import subprocess
from pathlib import Path

import pytest

_CLONE_NEWNET = 0x40000000


class Host:
    def __init__(self, stack, address=None):
        self.address = address
        command = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
        self._holder = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        self._holder.stdout.readline()
        self.pid = self._holder.pid

    @contextlib.contextmanager
    def entered(self):
        """The threads and the processes that are started meanwhile stay on this host."""
        with Path("/proc/thread-self/ns/net").open() as home, Path(f"/proc/{self.pid}/ns/net").open() as here:
            assert ctypes.CDLL(None).setns(here.fileno(), _CLONE_NEWNET) == 0
            try:
                yield
            finally:
                assert ctypes.CDLL(None).setns(home.fileno(), _CLONE_NEWNET) == 0

    def run(self, *commands):
        with self.entered():
            return subprocess.run(["sh", "-ec", "\n".join(commands)], check=True, stdout=subprocess.PIPE).stdout

    @contextlib.contextmanager
    def dropping(self, packets):
        """Drops the arriving packets that match, in nft's words. Gives a way to ask whether there were any."""
        self.run(
            "nft add table inet fault",
            "nft 'add chain inet fault input { type filter hook input priority 0; }'",
            f"nft 'add rule inet fault input iifname eth0 {packets} counter drop'",
        )
        try:
            yield lambda: b"packets 0 " not in self.run("nft list table inet fault")
        finally:
            self.run("nft delete table inet fault")


class Network(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        if missing := [tool for tool in ("unshare", "ip", "nft") if not shutil.which(tool)]:
            pytest.skip(f"network namespaces need {', '.join(missing)}: install util-linux, iproute2 and nftables")
        trial = subprocess.run(["unshare", "--net", "true"], capture_output=True, text=True)
        if trial.returncode:
            pytest.skip(f"this user may not make network namespaces: {trial.stderr.strip()}")
        self._switch, self.hosts = Host(self), []
        self._switch.run("ip link add name switch up type bridge")

    def add_host(self):
        number = len(self.hosts) + 1
        self.hosts.append(host := Host(self, f"192.0.2.{number}"))
        self._switch.run(
            f"ip link add name port{number} type veth peer name eth0 netns {host.pid}",
            f"ip link set dev port{number} master switch up",
        )
        host.run(
            "ip link set dev lo up",
            f"ip address add {host.address}/24 dev eth0",
            "ip link set dev eth0 gso_max_segs 1 up",  # or else one "packet" is up to 64 KB
        )
        return host
