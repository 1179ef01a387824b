"""Finds this account's keepers on this machine, and asks them what they have, or to stop."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from promptmill.processes.guardian import DYING_S
from promptmill.protocol import addresses
from promptmill.worker.supervision.settings import Settings

from .conditions import devices_of
from .link import SOCKET_NAME, Link

log = logging.getLogger("promptmill")

PATIENCE_S = DYING_S + 10  # A keeper that is stopping answers nobody, and its engines may take this long to end.


@dataclass(frozen=True)
class WarmEngines:
    """What a keeper says of itself."""

    model: str
    gpus: list[str]
    pid: int
    logs: str
    stops_in_s: float | None  # None while a command uses them


def sockets() -> list[Path]:
    """Where keepers listen, or did until they were killed."""
    return [folder / SOCKET_NAME for folder in addresses.private_folders() if (folder / SOCKET_NAME).exists()]


def links() -> Iterator[Link]:
    """A new link to each keeper, which takes one request. The caller closes it."""
    for path in sockets():
        with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
            connection.connect(os.fspath(path))
            yield Link(connection)


def list_engines() -> list[WarmEngines]:
    """All that are kept warm."""
    return [WarmEngines(**reply) for reply in _ask_each("describe")]


def stop_engines() -> list[WarmEngines]:
    """Stop the idle ones and wait for that. The others stop when their command ends. Returns what they all were."""
    return [WarmEngines(**reply) for reply in _ask_each("stop")]


def make_room_for(settings: Settings) -> None:
    """Stop the idle engines on the GPUs that these settings need, and wait until their memory is free."""
    for reply in _ask_each("make_room", devices=devices_of(settings)):
        if reply["stops_in_s"] is not None:
            log.info("Stopped the warm engines of %s, to make room.", reply["model"])


def _ask_each(request: str, **arguments: Any) -> Iterator[dict[str, Any]]:
    """A keeper closes the link once it has done what was asked."""
    for link in links():
        with closing(link):
            link.send(request=request, **arguments)
            reply = link.receive(PATIENCE_S)
            if reply:
                link.receive(PATIENCE_S)
            if not link.has_ended:
                log.warning("A process that keeps engines warm does not answer, and may still hold their GPUs.")
            elif reply:
                yield reply
