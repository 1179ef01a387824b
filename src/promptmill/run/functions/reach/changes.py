"""Notices a change to what a step reaches. Each process has a copy of its own, so no other would ever see it."""

import time
from collections.abc import Iterator
from types import BuiltinFunctionType, FunctionType, ModuleType
from weakref import WeakKeyDictionary

from .contents import Content
from .graph import Node, Reached, length_of
from .variables import Variable

_CANNOT_CHANGE = (str, bytes, int, float, type(None), frozenset, type, ModuleType, FunctionType, BuiltinFunctionType)
_SMALL_BYTES = 2048
_PAUSE_FACTOR = 20  # Large data is then hashed for a twentieth of the time at the most.


def plainly_changed(reached: Reached) -> str | None:
    """The name of a variable that was assigned to, or whose container has another length. This hashes nothing."""
    for variable, node in _all_of(reached):
        if variable.read and variable.read() is not variable.value:
            return variable.name
        if node.length is not None and node.length != length_of(node.value):
            return variable.name
    return None


class Watch:
    """Hashes data again. What it is given must come from a `Reach` that was made `for_changes`."""

    def __init__(self) -> None:
        self._next_look: WeakKeyDictionary[Node, float] = WeakKeyDictionary()

    def changed_small(self, reached: Reached) -> str | None:
        """This is quick enough to follow every call."""
        small = (name for name, node in _data_of(reached) if _is_small(node) and _has_changed(node))
        return plainly_changed(reached) or next(small, None)

    def large_to_look_at(self, reached: Reached) -> list[tuple[str, Node]]:
        """Large data is due after its first call, and from then on as often as there is time for."""
        now = time.monotonic()
        return [(name, node) for name, node in _data_of(reached) if not _is_small(node) and self._is_due(node, now)]

    def changed_large(self, large: list[tuple[str, Node]]) -> str | None:
        """Give it what `large_to_look_at` has returned."""
        for name, node in large:
            started = time.monotonic()
            if _has_changed(node):
                return name
            self._next_look[node] = started + _PAUSE_FACTOR * (time.monotonic() - started)
        return None

    def _is_due(self, node: Node, now: float) -> bool:
        return self._next_look.get(node, now) <= now


def _all_of(reached: Reached) -> Iterator[tuple[Variable, Node]]:
    for walk in (reached, *reached.parts):
        yield from walk.found


def _data_of(reached: Reached) -> Iterator[tuple[str, Node]]:
    seen = set()
    for variable, node in _all_of(reached):
        if not (node.is_definition or isinstance(node.value, _CANNOT_CHANGE) or node in seen):
            seen.add(node)
            yield variable.name, node


def _is_small(node: Node) -> bool:
    return node.content.size_bytes <= _SMALL_BYTES


def _has_changed(node: Node) -> bool:
    return Content(node.value, for_changes=True).digest != node.content.digest
