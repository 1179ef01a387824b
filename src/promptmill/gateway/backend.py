"""The gateway's client of the pool, and how a route gets it."""

import secrets
import time
from typing import Annotated, Any

from fastapi import Depends, Request

from promptmill.client.async_client import AsyncClient
from promptmill.client.live import LiveCall
from promptmill.protocol import messages as m

from .bodies import Json
from .settings import Settings


class Backend(AsyncClient):
    def __init__(self, broker: str, settings: Settings) -> None:
        super().__init__(broker, connect_timeout=settings.connect_timeout)
        self.settings = settings
        self.adapters: dict[str, str] = {}  # each one's model, by the last status

    async def call(self, call: m.Call, timeout_s: float | None = None) -> Any:
        self._check_broker()
        return await self._connection.call(call, timeout_s)

    def live_call(self, model: str | None, priority: int) -> LiveCall:
        self._check_broker()
        return LiveCall(self._connection, model, priority, None)

    async def status(self) -> Json:
        status = await super().status()
        self.adapters = {name: model["name"] for model in status["models"] for name in model["loras"]}
        return status

    def model_for(self, name: str | None) -> str | None:
        """A request may name an adapter in place of its model."""
        return self.adapters.get(name, name) if name else None

    def _check_broker(self) -> None:
        """Once it is known to be absent, nobody waits for it but the monitor, which notices its return."""
        if self.errored:
            raise type(self.dead_error)(self.dead_error.message, self.dead_error.code)


def new_id(prefix: str) -> str:
    """Ids sort by age, so a list can go on after one that has since been deleted."""
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(8)}"


async def _backend(request: Request) -> Backend:
    backend: Backend = request.state.backend
    return backend


TheBackend = Annotated[Backend, Depends(_backend)]
