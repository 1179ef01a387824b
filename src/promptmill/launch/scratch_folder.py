"""A private folder in $TMPDIR for sockets and logs, which outlasts the cleaners that tidy that place."""

import fcntl
import os
import shutil
from contextlib import suppress
from pathlib import Path

from promptmill.durable import replace_file
from promptmill.errors import PoolError
from promptmill.protocol import addresses


class ScratchFolder:
    """Call `restore` often, and `close` at the end."""

    def __init__(self) -> None:
        self.path = addresses.private_folder()
        self._kept: dict[Path, bytes] = {}
        self._descriptor = self._hold()

    def keep(self, folder: Path) -> None:
        """Remember the small files in this subfolder, so that they are restored too."""
        self._kept |= {file: file.read_bytes() for file in folder.iterdir()}

    def restore(self) -> None:
        """Make the folder again if it was removed. Whoever listened on a socket in it binds that again."""
        if not (self.path.exists() and os.path.samestat(self.path.lstat(), os.fstat(self._descriptor))):
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            # Its name is known by now, so someone else may have been quicker.
            if self.path.is_symlink() or self.path.stat().st_uid != os.getuid():
                raise PoolError(f"{self.path} was removed, and another user has taken its name")
            self.path.chmod(0o700)
            stale, self._descriptor = self._descriptor, self._hold()
            os.close(stale)
            for file, data in self._kept.items():
                file.parent.mkdir(exist_ok=True)
                replace_file(file, data, 0o600)

    def close(self, *, keep_logs: bool) -> None:
        """The files given to `keep` are secrets, and go in any case."""
        for folder in {file.parent for file in self._kept} if keep_logs else [self.path]:
            shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):
            os.close(self._descriptor)
        self._descriptor = -1

    def _hold(self) -> int:
        """systemd-tmpfiles leaves a folder alone while it is locked."""
        descriptor = os.open(self.path, os.O_RDONLY)
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return descriptor
