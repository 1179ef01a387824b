"""Asking the pool which fingerprints its answers get now. A kept answer is reused only if it has one of them."""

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


class PoolFingerprints:
    """Asks the workers, on the connection's loop. One of these lasts for one call or one run."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        # Each list stands with when it was asked for.
        self._known: dict[tuple[str | None, Lora | None], tuple[list[str], float]] = {}

    async def get(self, model: str | None, lora: Lora | None) -> list[str]:
        """The first time, this waits for a worker. Later it follows new weights, and outlasts a pool with no worker."""
        fingerprints, asked_at = self._known.get((model, lora), (None, 0.0))
        if fingerprints is not None and time.monotonic() - asked_at < _FRESH_S:
            return fingerprints
        notice_at = time.monotonic() + _NOTICE_S
        while (now_in_use := await self._ask(model, lora)) is None and fingerprints is None:
            if time.monotonic() > notice_at:
                notice_at = float("inf")
                log.warning("Waiting for a worker with %s", model or "any model")
            await asyncio.sleep(_RETRY_S)
        fingerprints = (fingerprints or []) if now_in_use is None else now_in_use
        self._known[model, lora] = fingerprints, time.monotonic()
        return fingerprints

    async def confirm(self, *loras: Lora | None) -> None:
        """Call this before the results are used. What came from the workers themselves needs no check."""

    async def _ask(self, model: str | None, lora: Lora | None) -> list[str] | None:
        try:
            [reply] = await self._connection.call(m.AskWorkers(model, "stamps", pack({"lora": lora}), None, True))
        except PoolError as error:
            if error.code not in ("no_worker", "control_failed"):  # the latter, if the worker was lost meanwhile
                raise
            return None
        fingerprints: list[str] | None = unpack(reply)
        return fingerprints


def weights_of(fingerprint: str) -> str | None:
    """The digest of the weights that made an answer. None if `collective_rpc` may have changed them in memory."""
    weights = fingerprint.partition("|")[0]
    return None if weights.startswith("changed-") else weights
