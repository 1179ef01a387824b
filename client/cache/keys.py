"""The key of an answer: what was asked, by whom, and how many times the same had been asked before.

Keys are stored, so a change to how they are made loses every kept answer.
"""

import json
from dataclasses import dataclass
from typing import NamedTuple

from promptmill.protocol.bodies import pack, unpack
from promptmill.protocol.media import names_outside_media
from promptmill.protocol.rows import Row
from promptmill.repeats import digest_of

from ..jobs.encoding import row_seed

Lora = tuple[str, str]  # an adapter's name and path

_FOR_ALL, _FOR_ITS_RUN = b"a", b"r"  # a key's first byte


class Content(NamedTuple):
    """What a request asks, without the seed that was drawn for it."""

    digest: bytes
    lora: Lora | None = None  # not in the digest, since the fingerprint has the adapter's content
    is_volatile: bool = False  # it names a URL or a file, which may hold something else in another run


class AnswerId(NamedTuple):
    """Tells one answer to some content from the others. Two requests with equal ids get the same answer."""

    content: Content
    earlier: int  # how many equal requests came before it, within its row if it has one
    row: bytes = b""  # the identity of the row whose function made it
    branch: str = ""  # the `key=` of that call
    attempt: int = 0


@dataclass(frozen=True)
class AnswerKeys:
    """Makes the keys and the seeds of one run, or of one client."""

    tenant: str
    seed: int | None
    run_id: str

    def key(self, answer_id: AnswerId) -> bytes:
        """The key under which this answer is kept."""
        is_volatile = answer_id.content.is_volatile
        parts = [
            self.tenant,
            str(self.seed),
            self.run_id if is_volatile else "",
            answer_id.content.digest,
            *answer_id[1:],
        ]
        return (_FOR_ITS_RUN if is_volatile else _FOR_ALL) + digest_of(pack(parts))

    def seed_for(self, answer_id: AnswerId) -> int | None:
        """The answer's own seed, which depends on neither its row's position nor timing. None in an unseeded run."""
        return None if self.seed is None else row_seed(self.seed, answer_id.content.digest, *answer_id[1:])


def content_of(request: Row) -> Content:
    """Return the content of a request that can run."""
    body = unpack(request.body)
    seed, lora = body.pop("seed", None), body.pop("lora", None)
    digest = digest_of(request.body if seed is None and lora is None else pack(body))
    # Searching the bytes first saves walking through every message of every request.
    is_volatile = b"_url" in request.body or b"image_pil" in request.body or b"multi_modal_data" in request.body
    if is_volatile:
        parts = json.loads(body["http_body"]) if "http_body" in body else {"messages": body.get("messages")}
        is_volatile = names_outside_media(parts, body.get("multi_modal_data"))
    return Content(digest, lora and (lora[0], lora[1]), is_volatile)


def is_for_all(key: bytes) -> bool:
    """Whether another run could ever ask for this key."""
    return key.startswith(_FOR_ALL)


def redrawn(request: Row, attempt: int) -> Row:
    """For an attempt after the first. A seed among its parameters would give the same answer again."""
    if not attempt:
        return request
    body = unpack(request.body)
    params = unpack(body["params"])
    if params.get("seed") is not None:
        params["seed"] = row_seed(params["seed"], attempt)
    return request._replace(body=pack(body | {"params": pack(params)}))


def with_seed(request: Row, seed: int | None) -> Row:
    """The request with this seed in place of the one that was drawn for it. A seed among its parameters still wins."""
    return request if seed is None else request._replace(body=pack(unpack(request.body) | {"seed": seed}))
