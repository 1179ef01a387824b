"""This tree and the released commit, each of which can serve a pool, so that a benchmark can compare the two."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

RELEASED = "6f23aa4"
ROOT = Path(__file__).parent.parent


@dataclass
class Served:
    """A running `promptmill serve`. The gateway is a thread of `process`."""

    process: psutil.Process
    address: str
    url: str | None

    @property
    def broker(self) -> psutil.Process:
        return next(child for child in self.process.children() if "promptmill.broker" in child.cmdline())


@dataclass
class Release:
    name: str
    root: Path

    @property
    def env(self) -> dict[str, str]:
        return os.environ | {"PYTHONPATH": str(self.root / "src")}

    @contextlib.contextmanager
    def serve(self, state: Path, *words: object) -> Iterator[Served]:
        """On the simulated engine. It yields once a worker is ready."""
        command = [sys.executable, "-m", "promptmill", "serve", "--model", "echo", "--engine", "sim"]
        command += ["--bind", "tcp://127.0.0.1:*", "--state", str(state), *map(str, words)]
        with (
            tempfile.NamedTemporaryFile("w+") as log,
            subprocess.Popen(command, env=self.env, stderr=log) as process,
        ):
            try:
                while not (serving := re.search(r"Serving echo at (\S+)\n", said := Path(log.name).read_text())):
                    assert process.poll() is None, said
                    time.sleep(0.05)
                url = re.search(r"http://\S+", said)
                yield Served(psutil.Process(process.pid), serving[1], url and url[0])
            finally:
                process.terminate()


@contextlib.contextmanager
def both() -> Iterator[tuple[Release, Release]]:
    """The released commit, taken from git, and this tree."""
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", RELEASED], cwd=ROOT, capture_output=True, check=True).stdout
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        yield Release(RELEASED, Path(folder)), Release("this tree", ROOT)


def cpu_s(process: psutil.Process) -> float:
    """Unlike the time on the clock, it depends little on what else the machine is doing."""
    times = process.cpu_times()
    return times.user + times.system
