"""What the terminal says while a machine's engines load, and when a load has taken too long."""

import logging
import time
from pathlib import Path

from promptmill.errors import PoolError
from promptmill.protocol.loading import in_words
from promptmill.protocol.messages import Loading

log = logging.getLogger("promptmill")

QUIET_S = 3.0  # A start that is quicker says nothing.
DOWNLOAD_EVERY_S = 10.0
REMIND_EVERY_S = 60.0


class LoadNotices:
    """A line for each new phase, and more during a long one. They are warnings, which Python shows by default."""

    def __init__(self, model: str, logs: Path) -> None:
        self._model, self._logs = model, logs
        self._began_at: float | None = None
        self._said_at = 0.0
        self._said: set[str] = set()

    def update(self, loading: Loading | None, now: float) -> None:
        """Call this often, with None while nothing loads."""
        if loading is None:
            self._began_at, self._said = None, set()
            return
        if self._began_at is None:
            self._began_at = now
        # A file that has only just been opened has nothing to show, and the small ones are soon done.
        if now - self._began_at < QUIET_S or (loading.phase == "downloading" and (loading.downloaded_bytes or 0) < 1e6):
            return
        if not self._said:
            log.warning("Loading %s. The workers' logs are in %s", self._model, self._logs)
            self._said, self._said_at = {"starting"}, now
        every_s = DOWNLOAD_EVERY_S if loading.phase == "downloading" else REMIND_EVERY_S
        if loading.phase not in self._said or now - self._said_at >= every_s:
            self._said.add(loading.phase)
            self._said_at = now
            elapsed = time.strftime("%H:%M:%S", time.gmtime(now - self._began_at)).removeprefix("00:")
            log.warning("  %s %s", elapsed, in_words(loading))


def timed_out(loading: Loading, timeout_s: float) -> PoolError:
    """The error for a load that `--load-timeout` has ended."""
    return PoolError(
        f"its load made no progress for {timeout_s:g} s ({in_words(loading)}): if it is only slow, raise --load-timeout"
    )
