"""What an operator can set. This module loads no web framework, so the command line can show the defaults."""

from dataclasses import dataclass

from promptmill.protocol.keys import Key
from promptmill.protocol.limits import MIB


@dataclass(frozen=True)
class Settings:
    http: str = "127.0.0.1:8000"
    key: Key | None = None  # an admin's
    insecure: bool = False
    connect_timeout: float = 10.0
    max_body_bytes: int = 32 * MIB
    max_upload_bytes: int = 4096 * MIB
    max_held_bytes: int = 128 * MIB
    max_live_requests: int = 4096
    max_active_batches: int = 1024
    allow_media_urls: bool = False
    allow_controls: bool = False  # on a pool without keys
