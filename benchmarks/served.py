"""A `promptmill serve` on the simulated engine, for the benchmarks that measure its processes."""

import contextlib
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass
class Served:
    """A running `promptmill serve`. The gateway is a thread of `process`."""

    process: psutil.Process
    address: str
    url: str | None

    @property
    def broker(self) -> psutil.Process:
        return next(child for child in self.process.children() if "promptmill.broker" in child.cmdline())


@contextlib.contextmanager
def serve(state: Path, *words: object) -> Iterator[Served]:
    """It yields once a worker is ready."""
    command = [sys.executable, "-m", "promptmill", "serve", "--model", "echo", "--engine", "sim"]
    command += ["--bind", "tcp://127.0.0.1:*", "--state", str(state), *map(str, words)]
    with tempfile.NamedTemporaryFile("w+") as log, subprocess.Popen(command, stderr=log) as process:
        try:
            while not (serving := re.search(r"Serving echo at (\S+)\n", said := Path(log.name).read_text())):
                assert process.poll() is None, said
                time.sleep(0.05)
            url = re.search(r"http://\S+", said)
            yield Served(psutil.Process(process.pid), serving[1], url and url[0])
        finally:
            process.terminate()


def cpu_s(process: psutil.Process) -> float:
    """Unlike the time on the clock, it depends little on what else the machine is doing."""
    times = process.cpu_times()
    return times.user + times.system
