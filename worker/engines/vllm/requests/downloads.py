"""The images, sounds and videos that vLLM is fetching, and which requests wait for them.

Such a request is no work for the engine yet. It must not look like a stall, nor use up the worker's credit.
"""

import time
from contextvars import ContextVar
from typing import Any

import aiohttp
from vllm.connections import global_http_connection

# aiohttp's default of 100 would soon be taken by URLs that never answer.
_MOST_CONNECTIONS = 512
# Set by the task that serves a request, and inherited by the tasks that fetch for it.
owner: ContextVar[int] = ContextVar("owner")


class Downloads:
    """It stands in front of vLLM's one HTTP connection, which our chats and OpenAI bodies both use."""

    def __init__(self) -> None:
        self._started: dict[object, tuple[int, float]] = {}  # each download's request, and the time

    def watch(self) -> None:
        """Call it once, on the loop that will fetch."""
        connection, get_bytes = global_http_connection, global_http_connection.async_get_bytes
        connector = aiohttp.TCPConnector(limit=_MOST_CONNECTIONS)
        connection._async_client = aiohttp.ClientSession(connector=connector, trust_env=True)  # noqa: SLF001

        async def watched(url: str, **options: Any) -> Any:
            download = object()
            self._started[download] = owner.get(), time.monotonic()
            try:
                return await get_bytes(url, **options)
            except TimeoutError:
                raise TimeoutError(f"{url:.200} did not answer in time") from None
            finally:
                del self._started[download]

        connection.async_get_bytes = watched

    def waiting_requests(self, for_s: float = 0.0) -> int:
        """How many requests have been waiting for a download for at least this long."""
        latest = time.monotonic() - for_s
        return len({request_id for request_id, since in self._started.values() if since <= latest})
