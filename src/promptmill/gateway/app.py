"""The routes, put together."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any

from fastapi import FastAPI
from fastapi.staticfiles import StaticFiles

from promptmill.errors import PromptmillError

from . import controls, dashboard, files, live, metrics, models
from .backend import Backend
from .batches import routes as batches
from .batches.driver import Driver
from .errors import handle_errors
from .guard import Guard
from .memory import MemoryBudget, return_freed_memory
from .monitor import Monitor
from .settings import Settings

PARTS = (live, files, batches, models, controls, metrics, dashboard)


def make_app(broker: str, settings: Settings, on_refusal: Callable[[PromptmillError], None]) -> FastAPI:
    """`on_refusal` is called if the broker will never serve this gateway."""

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[dict[str, Any]]:
        async with contextlib.aclosing(Backend(broker, settings)) as backend, asyncio.TaskGroup() as group:
            driver, monitor = Driver(backend), Monitor(backend)
            tasks = [group.create_task(work) for work in (driver.run(), monitor.run(on_refusal), return_freed_memory())]
            slots, budget = live.LiveSlots(settings.max_live_requests), MemoryBudget(settings.max_held_bytes)
            yield {"backend": backend, "driver": driver, "monitor": monitor, "slots": slots, "budget": budget}
            for task in tasks:
                task.cancel()

    app = FastAPI(lifespan=lifespan, openapi_url=None)  # FastAPI's own pages load scripts from other hosts
    for part in PARTS:
        app.include_router(part.router)
    app.mount("/static", StaticFiles(directory=dashboard.STATIC))
    app.add_middleware(Guard, settings=settings)
    handle_errors(app)
    return app
