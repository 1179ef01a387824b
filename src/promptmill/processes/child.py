"""Child processes that never outlive their parent, and neither does anything that they start.

A child is a fresh interpreter that leads its own process group. It reads its settings from standard
input and reports on a pipe, a JSON object a line. Beside it runs a small guardian, which kills the
group once the parent is gone. That works when the child is frozen, or was killed at the same moment.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from promptmill.errors import PoolError, PromptmillError, from_code

from . import guardian


class Child:
    def __init__(self, module: str, spec: Mapping[str, Any], log: Path, env: Mapping[str, str] = {}) -> None:
        self._reports, writer = os.pipe()
        os.set_blocking(self._reports, False)
        self._unread = b""
        self.failure: PromptmillError | None = None
        self.heard_at = time.monotonic()
        log.parent.mkdir(parents=True, exist_ok=True)  # a cleaner may have removed it during a long run
        with log.open("ab") as output:
            self._process = start_process(module, writer, output.fileno(), env)
        os.close(writer)
        self.pid = self._process.pid
        self._guardian = subprocess.Popen(
            [sys.executable, "-I", "-S", guardian.__file__, str(os.getpid()), str(self.pid)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        send_spec(self._process, spec)

    def reports(self) -> list[dict[str, Any]]:
        """What it has said since the last call. A failure goes to `failure`."""
        with contextlib.suppress(BlockingIOError):
            while data := os.read(self._reports, 65536):
                self._unread += data
                self.heard_at = time.monotonic()
        *lines, self._unread = self._unread.split(b"\n")
        reports = [json.loads(line) for line in lines]
        for report in reports:
            if "failed" in report:
                self.failure = from_code(report["code"], report["failed"], PoolError)
        return reports

    def exit_status(self) -> int | None:
        return self._process.poll()

    def send_signal(self, number: int) -> None:
        self._process.send_signal(number)

    def end(self) -> None:
        """Kill all that is left of its group. Call it once."""
        guardian.end_group(self.pid)
        self._process.wait()
        self._guardian.kill()
        self._guardian.wait()
        os.close(self._reports)


def start_process(module: str, descriptor: int, output: int, env: Mapping[str, str] = {}) -> subprocess.Popen[bytes]:
    """A fresh interpreter with no guardian, which gets this descriptor and waits for `send_spec`."""
    return subprocess.Popen(
        # -P, so that a file in the working folder cannot shadow a library.
        [sys.executable, "-P", "-m", module, str(descriptor)],
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=output,
        pass_fds=[descriptor],
        env=findable({**os.environ, **env}),
        start_new_session=True,
    )


def send_spec(process: subprocess.Popen[bytes], spec: Mapping[str, Any]) -> None:
    assert process.stdin
    with contextlib.suppress(BrokenPipeError), process.stdin as stdin:
        stdin.write(json.dumps([spec, sys.path], default=os.fspath).encode() + b"\n")


def read_spec() -> tuple[int, dict[str, Any]]:
    """The new process's side: its descriptor and its settings."""
    descriptor = int(sys.argv[1])
    os.set_inheritable(descriptor, False)
    spec, parent_path = json.loads(sys.stdin.readline())
    sys.path.extend(entry for entry in parent_path if entry not in sys.path)
    return descriptor, spec


def describe_exit(status: int) -> str:
    return f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"


@contextlib.contextmanager
def as_child() -> Iterator[tuple[dict[str, Any], Callable[..., None]]]:
    """The child's side: gives its settings and a way to report, and reports our own errors."""
    pipe, spec = read_spec()

    def send_to_parent(**report: Any) -> None:
        os.write(pipe, json.dumps(report).encode() + b"\n")

    try:
        yield spec, send_to_parent
    except PromptmillError as error:
        send_to_parent(failed=error.message, code=error.code)
        os._exit(1)
    os._exit(0)  # an engine's threads would hold up a normal exit


def findable(env: dict[str, str]) -> dict[str, str]:
    """The parent may have found this package through a path that it added itself."""
    home = str(Path(__file__).parents[2])
    if home != sysconfig.get_path("purelib"):
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), home]))
    return env
