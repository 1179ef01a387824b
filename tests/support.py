"""Real processes for tests, and waiting for conditions."""

import contextlib
import io
import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import psutil

from promptmill import cli
from promptmill.cli.terminal import StandardErrorHandler

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# In float32 a request's tokens do not depend on its batch, so they can be compared exactly.
EXACT = {"dtype": "float32", "enforce_eager": True, "max_model_len": 1024}
EXACT_FLAGS = ["--dtype", "float32", "--enforce-eager", "--max-model-len", "1024"]
SIM = ["--model", "echo", "--engine", "sim"]
ROOT = Path(__file__).parent.parent
_REPEATABLE = ("-", "-i", "--prompt", "--stop", "--param", "--override", "--try", "--tag", "--allow", "--add-model")


def wait_until(condition, timeout_s=30):
    """The timeout is for a machine with a core to spare. It grows with the number of processes that wait for each."""
    began_at, slowdown = time.monotonic(), 1.0
    while not (value := condition()):
        slowdown = max(slowdown, os.getloadavg()[0] / os.cpu_count())
        assert time.monotonic() - began_at < timeout_s * slowdown, "the condition never held"
        time.sleep(0.01)
    return value


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def descendants(pid=None):
    return set(filter(is_alive, psutil.Process(pid).children(recursive=True)))


def shared_memory(processes):
    """The files in /dev/shm that they have open."""
    paths = {Path(mapped.path) for process in processes for mapped in process.memory_maps()}
    return {path for path in paths if path.parent == Path("/dev/shm")}


def stop_and_see_nothing_left(running, tree, number=signal.SIGKILL):
    assert (files := shared_memory(tree))
    running.stop(number)
    wait_until(lambda: not any(map(is_alive, tree)), 10)
    assert [file for file in files if file.exists()] == []


def kill_ours_and_see_the_engines_end(running):
    """All of promptmill's own processes die at once, so no guardian is left to end vLLM's."""
    tree = descendants(running.pid)
    ours = [each for each in tree if {"promptmill.worker", "promptmill.broker", "-I"} & set(each.cmdline())]
    files = shared_memory(tree)
    # Frozen processes can neither guard nor notice that their parent has gone.
    for process in [each for each in tree if "resource_tracker" not in " ".join(each.cmdline())]:
        process.suspend()
    for process in [running.process, *ours]:
        process.kill()
    wait_until(lambda: not any(map(is_alive, tree)), 10)
    assert [file for file in files if file.exists()] == []


def ready_workers(client):
    return [worker for worker in client.status()["workers"] if worker["state"] == "ready"]


def texts(outputs):
    return [output.outputs[0].text for output in outputs]


def sentences(count, words=5):
    return [" ".join(f"r{row}w{word}" for word in range(words)) for row in range(count)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def read_rows(text):
    return [json.loads(line) for line in (text.read_text() if isinstance(text, Path) else text).splitlines()]


def with_last_values(words):
    """Tests vary a command by adding an option again, which the command itself refuses. So the earlier one goes."""
    words = [str(word) for word in words]
    for place in reversed(range(len(words))):
        is_varied = words[place].startswith("-") and words[place] in words[place + 2 :]
        if is_varied and words[place] not in _REPEATABLE and not words[place + 1].startswith("--"):
            del words[place : place + 2]
    return words


class Running:
    """A `promptmill` command in the background."""

    def __init__(self, command, folder, env):
        self._errors = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(command, cwd=folder, env=env, stderr=self._errors, stdin=subprocess.DEVNULL)
        self.pid = self.process.pid

    @property
    def stderr(self):
        return Path(self._errors.name).read_text()

    def completed(self):
        """By its last progress line."""
        lines = [line for line in self.stderr.splitlines() if line.startswith('{"type"') and line.endswith("}")]
        assert lines or self.process.poll() is None, self.stderr
        return json.loads(lines[-1])["completed"] if lines else 0

    def stop(self, number, timeout_s=60):
        self.process.send_signal(number)
        return self.process.wait(timeout_s)

    def close(self):
        self.process.kill()
        self.process.wait()
        self._errors.close()


class Shell(contextlib.ExitStack):
    """Runs commands in a folder, with a temporary folder of their own."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.temporary = Path(self.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        self.env = os.environ | {"TMPDIR": str(self.temporary)}

    def run(self, *words, status=0, **options):
        return self.python("-m", "promptmill", *with_last_values(words), status=status, **options)

    def call(self, *words, status=0):
        """As `run`, but in this process, which saves starting one. It takes no signal, pipe or `env`."""
        stdout, stderr = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True), io.StringIO()
        with (
            contextlib.chdir(self.folder),
            contextlib.redirect_stdout(stdout),
            contextlib.redirect_stderr(stderr),
            mock.patch.object(cli.log, "handlers", [StandardErrorHandler()]),
        ):
            cli.log.setLevel(logging.INFO)
            try:
                ended = cli.exit_status_of(with_last_values(words))
            finally:
                cli.log.setLevel(logging.NOTSET)
        assert ended == status, stderr.getvalue()
        assert "Traceback" not in stderr.getvalue()
        return subprocess.CompletedProcess(words, ended, stdout.buffer.getvalue().decode(), stderr.getvalue())

    def python(self, *words, status=0, **options):
        command = [sys.executable, *map(str, words)]
        done = subprocess.run(command, cwd=self.folder, env=self.env, capture_output=True, text=True, **options)
        assert done.returncode == status, done.stderr
        assert "Traceback" not in done.stderr
        return done

    def start(self, *words, prefix=()):
        command = [*prefix, sys.executable, "-m", "promptmill", *with_last_values(words)]
        running = Running(command, self.folder, self.env)
        self.callback(running.close)
        return running

    def start_listening(self, command, *words, bind="tcp://127.0.0.1:*", prefix=()):
        """`serve` or `broker`, with its address."""
        file = self.folder / "address"
        file.unlink(missing_ok=True)
        running = self.start(command, "--bind", bind, "--address-file", file, *words, prefix=prefix)
        wait_until(lambda: file.exists() or running.process.poll() is not None)
        assert file.exists(), running.stderr
        return running, file.read_text().strip()
