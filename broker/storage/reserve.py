"""Disk space that the broker sets aside, so that jobs can still be read and deleted once the volume is full."""

import logging
import os
import shutil
import sqlite3
from pathlib import Path

from . import database

log = logging.getLogger("promptmill")

FILE = f"{database.FILE}.reserve"
_MOST_BYTES = 64 * 2**20
_PAGE_BYTES = 4096


class Reserve:
    """Even a deletion writes to SQLite's log first. While `disk_is_full`, the broker stores nothing new."""

    def __init__(self, folder: Path, connection: sqlite3.Connection) -> None:
        self._path, self._db = folder / FILE, connection
        self._size_bytes = min(_MOST_BYTES, shutil.disk_usage(folder).total // 8) or _MOST_BYTES
        self._set_full(not self._take())

    def recover_from(self, error: sqlite3.OperationalError) -> None:
        """Undo a commit that found no room. Raises any other error, and this one if the reserve is spent."""
        if error.sqlite_errorname not in ("SQLITE_FULL", "SQLITE_IOERR_WRITE"):
            raise error
        self._db.rollback()
        # The reserve is held until it is needed, since whatever filled the disk may take that space too.
        if not self.disk_is_full:
            self._set_full(True)
        elif self._held_bytes():
            os.truncate(self._path, 0)
        else:
            raise error
        self._empty_the_log()

    def look_for_room(self) -> bool:
        """Returns whether a full disk has just got room again."""
        if not self.disk_is_full:
            return False
        self._empty_the_log()
        if self._take():
            self._set_full(False)
            log.warning("There is room on the disk of %s again, and its jobs go on.", self._path.parent)
        return not self.disk_is_full

    def _take(self) -> bool:
        """Fill the reserve, if as much again is free for the database to work in."""
        held_bytes, free_bytes = self._held_bytes(), shutil.disk_usage(self._path.parent).free
        if held_bytes + free_bytes < 2 * self._size_bytes:
            return False
        try:
            with self._path.open("ab") as file:
                try:
                    # A quota shows only when the space is asked for.
                    os.posix_fallocate(file.fileno(), 0, 2 * self._size_bytes)
                    held_bytes = self._size_bytes
                finally:
                    file.truncate(held_bytes)
        except OSError:
            return False
        return True

    def _held_bytes(self) -> int:
        return self._path.stat().st_size if self._path.exists() else 0

    def _empty_the_log(self) -> None:
        """Only now does the database's file shrink. It fails if the log holds pages that the file has no room for."""
        try:
            self._db.execute("pragma wal_checkpoint(truncate)")
        except sqlite3.OperationalError as error:
            log.debug("The database's log stays as it is: %s", error)

    def _set_full(self, is_full: bool) -> None:
        self.disk_is_full = is_full
        # The reserve must cover all that the log may hold. On a full disk the log is emptied after every commit.
        pages = 1 if is_full else self._size_bytes // 2 // _PAGE_BYTES
        self._db.execute(f"pragma wal_autocheckpoint = {pages}")
        self._db.execute(f"pragma journal_size_limit = {self._size_bytes}")
        if is_full:
            # Overwriting what is deleted would put as many bytes in the log.
            self._db.execute("pragma secure_delete = fast")
            log.warning(
                "The disk of %s is full. Stored jobs wait and take no new rows until there is room; "
                "`promptmill results` and `promptmill delete` still work.",
                self._path.parent,
            )
