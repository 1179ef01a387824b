"""Where an OpenAI-compatible server is, and on what terms it is used. This module does not load `openai`."""

import math
import os
from dataclasses import dataclass, field
from typing import Any, Self
from urllib.parse import urlsplit

from promptmill.errors import UsageError


@dataclass(frozen=True)
class ApiServer:
    url: str  # with no slash at its end
    key: str | None = field(default=None, repr=False)
    requests_per_minute: float | None = None
    tokens_per_minute: float | None = None

    @classmethod
    def of(
        cls, base_url: Any = None, api_key: Any = None, requests_per_minute: Any = None, tokens_per_minute: Any = None
    ) -> Self:
        """From the user's options. No error repeats the URL or the key, since either may hold a secret."""
        limits = {"requests_per_minute": requests_per_minute, "tokens_per_minute": tokens_per_minute}
        for name, limit in limits.items():
            if limit is not None and not (isinstance(limit, int | float) and 0 < limit < math.inf):
                raise UsageError(f"{name}: give a number above 0")
        return cls(_checked_url(base_url), _checked_key(api_key), **limits)


def _checked_url(url: Any) -> str:
    wrong = UsageError("base_url: give the server's URL up to its version, such as http://HOST:8000/v1")
    if not (isinstance(url, str) and url.isprintable() and " " not in url):
        raise wrong
    try:
        parts = urlsplit(url)
        is_whole = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        raise wrong from None
    if not is_whole:
        raise wrong
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise UsageError("base_url: it is stored and shown, so give it no password or query; set $OPENAI_API_KEY")
    return url.rstrip("/")


def _checked_key(key: Any) -> str | None:
    name = "api_key"
    if key is None:
        name, key = "$OPENAI_API_KEY", os.environ.get("OPENAI_API_KEY", "")
    # The HTTP library would quote a header that it cannot send.
    if not (isinstance(key, str) and key.isascii() and key.strip().isprintable()):
        raise UsageError(f"{name}: give the key as one line of ASCII text")
    return key.strip() or None
