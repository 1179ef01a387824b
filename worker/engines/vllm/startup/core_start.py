"""Waiting for vLLM's core to start. vLLM itself may wait for ever for one that has failed."""

import asyncio
import concurrent.futures
import multiprocessing
from collections.abc import Awaitable, Callable
from multiprocessing.process import BaseProcess
from typing import Any

from ... import EngineDeadError
from ...lasting_thread import on_a_lasting_thread
from ..failure_causes import Log

FAILED = "Engine core initialization failed"  # These are vLLM's words for it too.
_LOGGED = "EngineCore failed to start"
_LOOK_EVERY_S = 0.5
_GRACE_S = 2.0  # for the core to log all of its traceback


def watched(start: Callable[[], Any], log: Log) -> Any:
    """What `start` returns. It raises within seconds if a core has died, or has logged that it cannot start."""
    started = on_a_lasting_thread(start)
    cores: set[BaseProcess] = set()
    while not _is_done(started, _LOOK_EVERY_S):
        cores |= {child for child in multiprocessing.active_children() if child.name.startswith("EngineCore")}
        has_failed = _LOGGED in log.tail() or not all(core.is_alive() for core in cores)
        if has_failed and not _is_done(started, _GRACE_S):
            raise RuntimeError(FAILED)
    return started.result()


async def first_answer(question: Awaitable[Any], llm: Any, log: Log) -> Any:
    """A core still has work to do once it has reported its start. If that fails, no question is ever answered."""
    asking = asyncio.ensure_future(question)
    while not (asking.done() or llm.errored or _LOGGED in log.tail()):
        await asyncio.wait([asking], timeout=_LOOK_EVERY_S)
    if asking.done() and not llm.errored:
        return asking.result()
    await asyncio.sleep(_GRACE_S)
    raise EngineDeadError(log.last_exception() or FAILED)


def _is_done(future: concurrent.futures.Future[Any], timeout_s: float) -> bool:
    return bool(concurrent.futures.wait([future], timeout_s).done)
