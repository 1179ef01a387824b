"""What a Compose or Kubernetes file asks of a container, and running that as a plain process."""

import re
import socket
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import httpx

from promptmill import Client, SamplingParams
from tests.support import ROOT, sentences, texts, wait_until


@dataclass
class Container:
    words: list[str]
    mounts: dict[str, Path]  # by the path inside
    probe: list[str] = field(default_factory=list)

    def option(self, name):
        (value,) = [word.partition("=")[2] for word in self.words if word.startswith(f"--{name}=")]
        return value


def docker_targets():
    return re.findall(r"^FROM \S+ AS (\w+)$", (ROOT / "Dockerfile").read_text(), re.MULTILINE)


class Host:
    """A port becomes a free one on loopback, and a path must lie in one of the container's mounts."""

    def __init__(self, shell, services):
        self.shell = shell
        self._services = services  # the port that each "name:port" leads to
        with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
            self._ports = dict(zip(services.values(), (one.getsockname()[1], other.getsockname()[1]), strict=True))

    def address(self, name_and_port):
        name, _, port = name_and_port.rpartition(":")
        inside = int(port) if name in ("0.0.0.0", "127.0.0.1") else self._services[name_and_port]
        return f"127.0.0.1:{self._ports[inside]}"

    def start(self, container, *more):
        assert "--insecure" not in container.words
        return self.shell.start(*self._translate(container, container.words), *more)

    def passes_probe(self, container):
        programs = {"promptmill": [sys.executable, "-m", "promptmill"], "python": [sys.executable]}
        program, *words = self._translate(container, container.probe)
        command = [*programs.get(program, [program]), *words]
        return subprocess.run(command, env=self.shell.env, capture_output=True).returncode == 0

    def get(self, url, token=None):
        """None while nothing listens."""
        headers = {"host": httpx.URL(url).netloc.decode()} | ({"authorization": f"Bearer {token}"} if token else {})
        try:
            return httpx.get(self._on_loopback(url), headers=headers, trust_env=False)
        except httpx.ConnectError:
            return None

    def _translate(self, container, words):
        def outside(found):
            for inside, mounted in container.mounts.items():
                if Path(found[0]).is_relative_to(inside):
                    return str(mounted / Path(found[0]).relative_to(inside))
            raise AssertionError(f"{found[0]} is in no mount")

        return [re.sub(r"(^|(?<==))/.*", outside, self._on_loopback(word)) for word in words]

    def _on_loopback(self, word):
        return re.sub(r"[\w.-]+:\d+", lambda found: self.address(found[0]), word)


def stop_in_mid_job(host, worker, keys):
    """SIGTERM, as a container is stopped, must let the rows that run finish."""
    with Client(f"tcp://{host.address('broker:5557')}", key=keys / "client.key") as client:
        job = client.submit(sentences(3), SamplingParams(ignore_eos=True, max_tokens=150))
        wait_until(lambda: job.status()["running"] == 3)
        worker.process.terminate()
        assert worker.process.wait(30) == 0
        assert [len(text.split()) for text in texts(job.results(timeout=5))] == [150] * 3
