"""Names the concurrent branches of a row's function, such as those of `asyncio.gather`, alike on every run.

The order in which branches reach a call depends on timing, but the order in which they were started does not. So a
task is named by its parent, its function, and how many tasks with that function the parent had started before it.
"""

import asyncio
from collections import Counter
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary


@dataclass(slots=True)
class _Branch:
    row: bytes
    name: str
    started: Counter[str] = field(default_factory=Counter)


class Branches:
    """It is its loop's task factory, since nothing else is told when a task starts. Other tasks pass through it."""

    def __init__(self, earlier_factory: Any) -> None:
        self._earlier_factory = earlier_factory
        self._branches: WeakKeyDictionary[asyncio.Task[Any], _Branch] = WeakKeyDictionary()

    @classmethod
    def of_this_loop(cls) -> "Branches":
        """It stays on the loop afterwards, where other runs may be using it."""
        loop = asyncio.get_running_loop()
        factory = loop.get_task_factory()
        if not isinstance(factory, cls):
            factory = cls(factory)
            loop.set_task_factory(factory)
        return factory

    def begin_row(self, row: bytes) -> None:
        """The current task is this row's own. Its name is empty."""
        task = asyncio.current_task()
        assert task
        self._branches[task] = _Branch(row, "")

    def current_name(self, row: bytes) -> str:
        """A task that the row did not start, such as one that serves all rows, counts as the row's own."""
        branch = self._current()
        return branch.name if branch and branch.row == row else ""

    def __call__(self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> Any:
        parent = self._current(loop)
        if self._earlier_factory:
            task = self._earlier_factory(loop, coroutine, **options)
        else:
            task = asyncio.Task(coroutine, loop=loop, **options)
        function = getattr(coroutine, "__qualname__", "")
        if parent and function.startswith("PipelineLLM."):
            self._branches[task] = parent  # A task that is just one call makes it at once, and so in order.
        elif parent:
            name = function.rpartition(".")[2]
            self._branches[task] = _Branch(parent.row, f"{parent.name}/{name}-{parent.started[name]}")
            parent.started[name] += 1
        return task

    def _current(self, loop: asyncio.AbstractEventLoop | None = None) -> _Branch | None:
        task = asyncio.current_task(loop)
        return self._branches.get(task) if task else None
