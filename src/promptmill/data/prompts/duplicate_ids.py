"""Noticing a `custom_id` that a batch file uses twice."""

from typing import Any

_MAX_REMEMBERED = 100_000  # twice OpenAI's largest batch; memory stops growing here
_MAX_NOTES = 10


class DuplicateIds:
    def __init__(self, notes: list[str]) -> None:
        self._notes = notes
        self._first: dict[int, str] = {}
        self._count = 0

    def see(self, custom_id: Any, where: str) -> None:
        if not isinstance(custom_id, str):
            return
        first = self._first.get(hash(custom_id))
        if first is None:
            if len(self._first) < _MAX_REMEMBERED:
                self._first[hash(custom_id)] = where
            return
        self._count += 1
        if self._count <= _MAX_NOTES:
            self._notes.append(f"custom_id {custom_id[:80]!r} is on {first} and again on {where}; both run")
        elif self._count == _MAX_NOTES + 1:
            self._notes.append("more custom_ids repeat, and are not listed")
