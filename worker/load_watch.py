"""Watching an engine load: which phase it is in, and for how long it has made no progress.

Progress is a new line in its log, more of its download, a new process such as a compiler, or more memory or disk
traffic. Time on a processor does not count, since ranks that wait for each other spin.
"""

import contextlib
import re
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from promptmill.protocol import messages as m

from .engines import EngineSpec
from .engines.vllm.startup.load_phases import phase_begun_by

_POLL_S = 0.5
_LOOKS_A_CENSUS = 4  # Listing processes reads all of /proc.
_NOTABLE_BYTES = 16 * 2**20
_CLOCK = re.compile(r"\d\d:\d\d:\d\d\S*")


class LoadWatch:
    """Looks at the load in process `pid` from a thread, since the files may be on a slow disk. `stop` ends that."""

    def __init__(self, spec: EngineSpec, pid: int) -> None:
        self._pid, self._log = pid, Path(spec.log) if spec.log else None
        self._read_to = self._log.stat().st_size if self._log and self._log.exists() else 0
        self._download = None
        if spec.kind == "vllm":
            from .engines.vllm.startup.model_download import Download  # The Hub's library comes with vLLM.

            self._download = Download(spec)
        self._phase: m.Phase = "starting"
        self._sizes: tuple[int, int | None] | None = None
        self._lines: set[int] = set()
        self._pids: set[int] = set()
        self._most_bytes = 0
        self._progress_at = time.monotonic()
        self._stopped = threading.Event()
        threading.Thread(target=self._watch, name="load-watch", daemon=True).start()

    def current(self, *, is_held_back: bool = False) -> m.Loading:
        """Where the load stands. The time for which a sleeping pool holds it back does not count against it."""
        now = time.monotonic()
        if is_held_back:
            self._progress_at = now
            return m.Loading("waiting for the pool to wake")
        idle_s = max(0.0, now - self._progress_at) or None
        if (sizes := self._sizes) and self._phase in ("starting", "loading weights"):
            return m.Loading("downloading", *sizes, idle_s)
        return m.Loading(self._phase, idle_s=idle_s)

    def stop(self) -> None:
        """Call this once the engine is ready, or gone."""
        self._stopped.set()

    def _watch(self) -> None:
        looks = 0
        while not self._stopped.wait(_POLL_S):
            signs = [self._has_logged(), self._has_downloaded(), looks % _LOOKS_A_CENSUS == 0 and self._has_grown()]
            if any(signs):
                self._progress_at = time.monotonic()
            looks += 1

    def _has_logged(self) -> bool:
        """A line that differs from an earlier one only in its time is no news: vLLM repeats that it is waiting."""
        known = len(self._lines)
        for line in self._new_lines():
            self._lines.add(hash(_CLOCK.sub("", line)))
            self._phase = phase_begun_by(line) or self._phase
        return len(self._lines) > known

    def _new_lines(self) -> Iterator[str]:
        if self._log is None:
            return
        with contextlib.suppress(OSError), self._log.open("rb") as file:
            file.seek(self._read_to)
            text = file.read()
            # A progress bar ends its lines with a carriage return.
            whole = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
            self._read_to += whole
            yield from text[:whole].decode(errors="replace").splitlines()

    def _has_downloaded(self) -> bool:
        before, self._sizes = self._sizes, self._download.sizes() if self._download else None
        return self._sizes != before

    def _has_grown(self) -> bool:
        """This is all that shows of a compiler, of one large file being read, or of a download that is buffered."""
        known, size_bytes = len(self._pids), 0
        with contextlib.suppress(psutil.Error):
            root = psutil.Process(self._pid)
            for process in (root, *root.children(recursive=True)):
                self._pids.add(process.pid)
                size_bytes += _memory_and_traffic(process)
        if size_bytes < self._most_bytes + _NOTABLE_BYTES:
            return len(self._pids) > known
        self._most_bytes = size_bytes
        return True


def _memory_and_traffic(process: psutil.Process) -> int:
    size_bytes = 0
    # Not every kernel counts a process's traffic.
    with contextlib.suppress(psutil.Error, OSError, AttributeError, ValueError, RuntimeError):
        size_bytes = process.memory_info().rss
        traffic = process.io_counters()
        size_bytes += traffic.read_bytes + traffic.write_bytes
    return size_bytes
