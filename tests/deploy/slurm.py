"""A real Slurm with several nodes, each with a host name of its own."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.deploy.sandbox import daemon
from tests.support import ROOT, wait_until

# A host name that is an address needs no entry in /etc/hosts.
HOSTS = {f"node{number}": f"127.0.0.1{number}" for number in (1, 2, 3, 4)}

_CONFIG = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
GresTypes=gpu
MpiDefault=none
MailProg=/bin/true
ReturnToService=2
{nodes}
PartitionName=all Nodes=ALL Default=YES State=UP
"""


class Slurm(contextlib.ExitStack):
    def __init__(self, folder, nodes=3, gpus=0):
        super().__init__()
        self._folder, self._hosts, self._gpus = folder, dict(list(HOSTS.items())[:nodes]), gpus
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])
        self.env = os.environ | {"SLURM_CONF": str(folder / "slurm.conf"), "HOME": str(folder), "PATH": path}
        if missing := [
            name for name in ("munged", "slurmctld", "slurmd", "sbatch") if not shutil.which(name, path=path)
        ]:
            pytest.skip(f"needs {missing[0]}, which scripts/test --all installs")

    def start(self):
        folder = self._folder
        resources = "CPUs=2 RealMemory=1000"
        if self._gpus:
            resources += f" Gres=gpu:{self._gpus}"
            self._declare_gpus()
        nodes = [
            f"NodeName={name} NodeHostname={host} NodeAddr={host} Port={17001 + number} {resources}"
            for number, (name, host) in enumerate(self._hosts.items())
        ]
        (folder / "slurm.conf").write_text(_CONFIG.format(folder=folder, nodes="\n".join(nodes)))
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "log", "seed")]
        self._daemon("munged", ["munged", "--foreground", "--force", f"--socket={folder}/munge", *files])
        wait_until((folder / "munge").exists)
        self._daemon("slurmctld", ["slurmctld", "-D"])
        for name, host in self._hosts.items():
            self._daemon(name, ["unshare", "--uts", "sh", "-c", f"hostname {host} && exec slurmd -D -N {name}"])
        idle = ["idle"] * len(nodes)
        wait_until(lambda: self.call("sinfo", "--noheader", "--Node", "--format=%t").split() == idle, 60)

    def call(self, *words, cwd=None, env={}):  # noqa: B006
        done = subprocess.run(map(str, words), cwd=cwd, env=self.env | env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def submit(self, folder, slurm_options, words, **env):
        script = ROOT / "deploy" / "slurm.sh"
        return Job(self, folder, self.call("sbatch", "--parsable", *slurm_options, script, *words, cwd=folder, env=env))

    def _declare_gpus(self):
        """Slurm wants a file for each GPU, and does not mind that it is no device."""
        for number in range(self._gpus):
            (self._folder / f"gpu{number}").touch()
        (self._folder / "gres.conf").write_text(f"Name=gpu File={self._folder}/gpu[0-{self._gpus - 1}]\n")

    def _daemon(self, name, command):
        self.enter_context(daemon(command, self._folder / f"{name}.out", self.env))


class Job:
    def __init__(self, slurm, folder, number):
        self._slurm, self.number = slurm, number
        self._log = folder / f"slurm-{number}.out"
        self.folder = folder / f"promptmill-{number}"

    @property
    def log(self):
        return self._log.read_text() if self._log.exists() else ""

    def __getitem__(self, field):
        return re.search(rf"\b{field}=(\S*)", self._slurm.call("scontrol", "show", "job", self.number))[1]

    def update(self, *fields):
        self._slurm.call("scontrol", "update", f"JobId={self.number}", *fields)

    def start_again(self, *fields):
        """Slurm holds a requeued job back for two minutes. It refuses one that starts in the second of its end."""
        wait_until(lambda: self["JobState"] == "PENDING", 120)
        self.update("StartTime=now+3", *fields)

    def exit_status(self, timeout_s=120):
        wait_until(lambda: self["JobState"] in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT"), timeout_s)
        return int(self["ExitCode"].partition(":")[0])
