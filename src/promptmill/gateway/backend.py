"""The gateway's client of the pool, and how a route gets it."""

import asyncio
import copy
import secrets
import time
from collections.abc import Mapping
from typing import Annotated, Any, Self

from fastapi import Depends, Request

from promptmill.client.controls import Controls
from promptmill.client.core import ClientCore
from promptmill.client.jobs.live import LiveCall
from promptmill.protocol import messages as m
from promptmill.protocol.keys import digest_of

from .json_checks import Json
from .settings import Settings

_TRANSFERS_AT_ONCE = 8


class Backend(ClientCore):
    """A core that can act for any tenant, and that fails at once while the broker is known to be absent."""

    def __init__(self, broker: str, settings: Settings) -> None:
        super().__init__(broker, key=settings.key, connect_timeout=settings.connect_timeout)
        self.settings, self.controls = settings, Controls(self)
        self.adapters: dict[str, str] = {}  # each one's model, by the last overview
        # A chunk on its way to or from the broker exists several times over. No client is waited for under this.
        self.transfers = asyncio.Semaphore(_TRANSFERS_AT_ONCE)
        self.table_writing = asyncio.Lock()  # a row group of Parquet takes tens of MiB
        self.key_name: str | None = None  # of the caller's token
        self.tenant: str | None = None  # None is the admin, who sees everything

    def acting_for(self, tenant: str | None) -> Self:
        """A view on the same connection, which the broker treats as that tenant's client."""
        view = copy.copy(self)
        view._connection, view.tenant = self.connection, tenant  # noqa: SLF001, since it is a copy of this object
        return view

    async def for_token(self, token: str) -> Self:
        """The broker is asked each time, so a revoked token stops working at once."""
        key_name, tenant = await self.call(m.CheckToken(digest_of(token)))
        view = self.acting_for(tenant)
        view.key_name = key_name
        return view

    async def call(self, call: m.Call, timeout_s: float | None = None) -> Any:
        self._check_broker()
        call.tenant = self.tenant
        return await super().call(call, timeout_s)

    def live_call(self, options: Mapping[str, Any]) -> LiveCall:
        self._check_broker()
        call = super().live_call(options)
        call.record.tenant = self.tenant
        return call

    async def overview(self, timeout_s: float | None = None) -> Json:
        overview = await super().overview(timeout_s)
        self._note_adapters(overview)
        return overview

    async def watch(self) -> Json:
        """The overview, for the monitor. It waits for an absent broker, and so notices its return."""
        overview: Json = await self.connection.call(m.GetOverview())
        self._note_adapters(overview)
        return overview

    def _note_adapters(self, overview: Json) -> None:
        self.adapters.clear()  # in place, since the views share it
        self.adapters.update({name: model["name"] for model in overview["models"] for name in model["loras"]})

    def model_for(self, name: str | None) -> str | None:
        """A request may name an adapter in place of its model."""
        return self.adapters.get(name, name) if name else None

    def _check_broker(self) -> None:
        """Once it is known to be absent, nobody waits for it but the monitor, which notices its return."""
        if error := self.error:
            raise type(error)(error.message, error.code)


def new_id(prefix: str) -> str:
    """Ids sort by age, so a list can go on after one that has since been deleted."""
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(8)}"


async def _backend(request: Request) -> Backend:
    backend: Backend = request.state.backend
    return backend


TheBackend = Annotated[Backend, Depends(_backend)]
