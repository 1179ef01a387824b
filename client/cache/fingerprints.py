"""Asking the pool which stamps its answers get now. A kept answer is reused only if it has one of them."""

import asyncio
import logging
import time

from promptmill.errors import PoolError
from promptmill.protocol import messages as m
from promptmill.protocol.bodies import pack, unpack

from ..transport.connection import Connection
from .keys import Lora

log = logging.getLogger("promptmill")

_FRESH_S = 1.0
_RETRY_S = 0.1
_NOTICE_S = 5.0


class PoolStamps:
    """It runs on the connection's loop, and lasts for one call or one run."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._known: dict[tuple[str | None, Lora | None], tuple[list[str], float]] = {}  # with when they were asked for

    async def get(self, model: str | None, lora: Lora | None) -> list[str]:
        """The first time, this waits for a worker. Later it follows new weights, and outlasts a pool with no worker."""
        stamps, asked_at = self._known.get((model, lora), (None, 0.0))
        if stamps is not None and time.monotonic() - asked_at < _FRESH_S:
            return stamps
        notice_at = time.monotonic() + _NOTICE_S
        while (now_in_use := await self._ask(model, lora)) is None and stamps is None:
            if time.monotonic() > notice_at:
                notice_at = float("inf")
                log.warning("Waiting for a worker with %s", model or "any model")
            await asyncio.sleep(_RETRY_S)
        stamps = (stamps or []) if now_in_use is None else now_in_use
        self._known[model, lora] = stamps, time.monotonic()
        return stamps

    async def confirm(self, *loras: Lora | None) -> None:
        """Call it before the results are used. These stamps came from the workers, so there is nothing to check."""

    async def _ask(self, model: str | None, lora: Lora | None) -> list[str] | None:
        try:
            [reply] = await self._connection.call(m.AskWorkers(model, "stamps", pack({"lora": lora}), None, True))
        except PoolError as error:
            if error.code not in ("no_worker", "control_failed"):  # the latter, if the worker was lost meanwhile
                raise
            return None
        stamps: list[str] | None = unpack(reply)
        return stamps


def weights_of(stamps: list[str]) -> str | None:
    """The digest of the weights, which is the first part of a stamp."""
    return stamps[0].partition("|")[0] if stamps else None
