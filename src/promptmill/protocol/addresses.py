"""Addresses: which are well formed, which are private, and where a peer can reach us."""

import ipaddress
import os
import socket
import stat
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from promptmill.errors import UsageError

DEFAULT_BROKER = "tcp://127.0.0.1:5557"
_IPC_PATH_BYTES = 107
_FOLDER_PREFIX = "promptmill-"


def default_broker() -> str:
    return os.environ.get("PROMPTMILL_BROKER") or DEFAULT_BROKER


def check(address: str) -> str:
    """The address, if it is one that a peer can be given."""
    if address.startswith("ipc://"):
        if not 0 < len(os.fsencode(address.removeprefix("ipc://"))) <= _IPC_PATH_BYTES:
            raise UsageError(f"{address}: an ipc path has 1 to {_IPC_PATH_BYTES} bytes")
        return address
    if address.startswith("file:"):
        return address
    host, _, port = address.removeprefix("tcp://").rpartition(":")
    if not (address.startswith("tcp://") and host and (port == "*" or (port.isdigit() and int(port) < 2**16))):
        raise UsageError(f"{address!r} is not an address: write tcp://HOST:PORT, ipc://PATH or file:PATH")
    return address


def resolve(address: str) -> str | None:
    """Read a `file:` address. None while the broker has not written it."""
    if not address.startswith("file:"):
        return address
    try:
        return Path(address.removeprefix("file:")).read_text().strip() or None
    except OSError:
        return None


def is_private(address: str) -> bool:
    """Whether only this machine can reach it."""
    if address.startswith("ipc://"):
        return True
    try:
        host = urlsplit(address).hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def public_form(bound: str) -> str:
    """What other machines dial to reach a socket that is bound to every interface."""
    parts = urlsplit(bound)
    if parts.hostname in ("0.0.0.0", "::"):
        return f"tcp://{socket.gethostname()}:{parts.port}"
    return bound


def local_form(bound: str) -> str:
    """What this machine dials to reach such a socket."""
    return bound.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")


def beside(broker: str) -> str:
    """A free TCP port on the interface that leads to the broker, where its workers can probably reach us."""
    parts = urlsplit(broker)
    host = own_host_towards(parts.hostname, parts.port)
    return f"tcp://[{host}]:*" if ":" in host else f"tcp://{host}:*"


def own_host_towards(host: str | None, port: int | None) -> str:
    """This machine's address on the interface that leads there."""
    family, _, _, _, target = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)  # picks a route, and sends nothing
        return str(probe.getsockname()[0])


def is_in_private_folder(address: str) -> bool:
    path = Path(address.removeprefix("ipc://"))
    return address.startswith("ipc://") and path.name == "broker" and path.parent.name.startswith(_FOLDER_PREFIX)


def private_folder() -> Path:
    """A new folder that only this user can enter, with a path short enough to hold ipc sockets."""
    return Path(tempfile.mkdtemp(prefix=_FOLDER_PREFIX, dir=_home_of_private_folders()))


def private_folders() -> Iterator[Path]:
    """Those that this user's processes have made. Anyone could have made a folder or a link of such a name."""
    for folder in sorted(_home_of_private_folders().glob(f"{_FOLDER_PREFIX}*")):
        with suppress(OSError):
            found = folder.lstat()
            if stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o077:
                yield folder


def _home_of_private_folders() -> Path:
    is_short_enough = len(os.fsencode(tempfile.gettempdir())) <= 40
    return Path(tempfile.gettempdir() if is_short_enough else "/tmp")
