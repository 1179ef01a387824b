"""The gateway's socket, and its server on a thread of its own."""

import asyncio
import contextlib
import resource
import socket
import threading
import time
from typing import Any

import uvicorn
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from promptmill.errors import PoolError, PromptmillError, UsageError
from promptmill.protocol import accounts

from .app import make_app
from .guard import is_loopback
from .settings import Settings

_GRACE_S = 10
_BACKLOG = 4096
_KEEP_ALIVE_S = 75  # longer than clients and load balancers keep an idle connection


class _Connection(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
    """It tells the guard whose it is. A request's own `client` would not do, since a header can replace that."""

    app_state: dict[str, Any]  # Each request gets a copy.

    def connection_made(self, transport: asyncio.Transport) -> None:
        local, peer = transport.get_extra_info("sockname"), transport.get_extra_info("peername")
        is_own = bool(local and peer and accounts.is_own_connection(local, peer))
        self.app_state = self.app_state | {"is_own_account": is_own}
        super().connection_made(transport)


class Server:
    """It binds at once, so that a wrong address is refused before anything else starts."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        host, port = _split(settings.http)
        if not (settings.insecure or settings.key or is_loopback(f"{host}:{port}")):
            raise UsageError(
                f"anyone who can reach {settings.http} could run and read jobs. "
                "Give the pool keys, and the gateway --key; or, on a network that you trust, add --insecure"
            )
        try:
            family, _, _, _, address = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
            self._socket = socket.create_server(address, family=family, backlog=_BACKLOG)
        except OSError as error:
            raise PoolError(f"cannot listen on {settings.http}: {error.strerror}") from None
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://{host}:{self._socket.getsockname()[1]}"
        self.error: PromptmillError = PoolError("the gateway has stopped")
        self._running: tuple[uvicorn.Server, threading.Thread] | None = None

    def start(self, broker: str) -> None:
        _allow_many_connections()
        config = uvicorn.Config(
            make_app(broker, self._settings, self._refused),
            http=_Connection,
            lifespan="on",
            ws="none",
            log_level="warning",
            access_log=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=_GRACE_S,
        )
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([self._socket],), name="promptmill-gateway", daemon=True)
        self._running = server, thread
        thread.start()
        while not server.started:
            if self.has_stopped:
                raise self.error
            time.sleep(0.01)

    def _refused(self, error: PromptmillError) -> None:
        self.error = error
        if self._running:
            self._running[0].should_exit = True

    @property
    def has_stopped(self) -> bool:
        return self._running is not None and not self._running[1].is_alive()

    def close(self) -> None:
        """The requests under way get a grace time."""
        if self._running:
            server, thread = self._running
            server.should_exit = True
            thread.join(_GRACE_S + 5)
        self._socket.close()


def _split(address: str) -> tuple[str, int]:
    host, _, port = address.removeprefix("http://").rpartition(":")
    if not (port.isascii() and port.isdigit() and int(port) < 2**16):
        raise UsageError(f"--http: {address!r} is not HOST:PORT, such as 127.0.0.1:8000")
    return host or "127.0.0.1", int(port)


def _allow_many_connections() -> None:
    """The usual limit of 1,024 open files is soon reached by streams."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
