"""Asking the pool which fingerprints its answers get now. A kept answer is reused only if it has one of them."""

import asyncio
import logging
import time

from promptmill.errors import PoolError
from promptmill.fingerprint import CHANGED, ModelIdentity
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
        # Each stands with when it was asked for.
        self._known: dict[tuple[str | None, Lora | None], tuple[ModelIdentity, float]] = {}

    async def get(self, model: str | None, lora: Lora | None) -> list[str]:
        """The fingerprints that a kept answer may have, to stand in for a new one."""
        return (await self.identity(model, lora)).fingerprints

    async def identity(self, model: str | None, lora: Lora | None, *, fresh: bool = False) -> ModelIdentity:
        """The first time, this waits for a worker. Later it follows new weights, and outlasts a pool with no worker.

        What it says may be a second old, unless it must be `fresh`.
        """
        known, asked_at = self._known.get((model, lora), (None, 0.0))
        if known and not fresh and time.monotonic() - asked_at < _FRESH_S:
            return known
        notice_at = time.monotonic() + _NOTICE_S
        while (identity := await self._ask(model, lora, may_load=known is None) or known) is None:
            if time.monotonic() > notice_at:
                notice_at = float("inf")
                log.warning("Waiting for a worker with %s", model or "any model")
            await asyncio.sleep(_RETRY_S)
        self._known[model, lora] = identity, time.monotonic()
        return identity

    async def parts_from_files(self, lora: Lora | None) -> dict[str, str]:
        """Those parts of the model's identity that can be known with no worker. Of another's pool, none can."""
        return {}

    async def confirm(self, *loras: Lora | None) -> None:
        """Call this before the results are used. What came from the workers themselves needs no check."""

    async def _ask(self, model: str | None, lora: Lora | None, *, may_load: bool) -> ModelIdentity | None:
        question = m.AskWorkers(model, "identity", pack({"lora": lora}), any_one=True, may_load=may_load)
        try:
            [reply] = await self._connection.call(question)
        except PoolError as error:
            if error.code not in ("no_worker", "control_failed"):  # the latter, if the worker was lost meanwhile
                raise
            return None
        fields = unpack(reply)
        return ModelIdentity(**fields) if fields else None


def weights_of(fingerprint: str) -> str | None:
    """The digest of the weights that made an answer. None if `collective_rpc` may have changed them in memory."""
    weights = fingerprint.partition("|")[0]
    return None if weights.startswith(f"{CHANGED}-") else weights
