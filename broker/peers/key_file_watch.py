"""Follows the broker's key file, so that a key is added or revoked without a restart."""

import logging
from pathlib import Path

from promptmill.errors import PromptmillError
from promptmill.protocol import keys

from .access import Access

log = logging.getLogger("promptmill")


class KeyFileWatch:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._stamp = self._read_stamp()
        key = keys.read_broker(path)
        self.secret, self.access = key.secret, Access(key)

    def refresh(self) -> Access:
        """A file that cannot be used changes nothing, since it may only be half copied."""
        stamp, self._stamp = self._stamp, self._read_stamp()
        if stamp == self._stamp:
            return self.access
        try:
            # A copy that has come with the wrong mode must still revoke.
            key = keys.read_broker(self._path, must_be_private=False)
        except PromptmillError as error:
            log.warning("Keeping the keys as they were: %s", error.message)
            return self.access
        if key.secret != self.secret:
            log.warning("%s is now another pool's key, which takes a restart of the broker", self._path)
        else:
            self.access = Access(key)
        return self.access

    def _read_stamp(self) -> tuple[int, ...]:
        try:
            stat = self._path.stat()
        except OSError:
            return ()
        return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
