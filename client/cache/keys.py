"""The one rule for an answer's key and its seed: what was asked, and how many times the same had been asked before.

Keys are stored, so a change to how they are made loses every kept answer. `old_keys.py` has those of release 0.2.
"""

import json
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from promptmill.protocol.bodies import pack, unpack
from promptmill.protocol.media import names_outside_media
from promptmill.protocol.rows import Row
from promptmill.repeats import digest_of

from ..jobs.encoding import row_seed

Lora = tuple[str, str]  # an adapter's name and path

_FOR_ALL, _FOR_ITS_RUN = b"A", b"R"  # a key's first byte
SAMPLE_KEY_BYTES = 17  # The keys of requests that differ only in their limits begin with the same so many bytes.
# These say how much is sampled, and what is asked of it afterwards. They do not change which tokens are drawn.
_LIMITS = ("n", "max_tokens", "max_completion_tokens", "max_output_tokens")
_CHECKS = ("fail_on_length", "is_json", "is_choice")


class Content(NamedTuple):
    """What a request asks, without the seed that was drawn for it. Requests with one `digest` count as equal."""

    digest: bytes
    lora: Lora | None = None  # not in the digest, since the fingerprint has the adapter's content
    is_volatile: bool = False  # it names a URL or a file, which may hold something else in another run
    limits: bytes = b""  # its `n`, its `max_tokens` and its checks, which are in its key and not in its seed
    is_sampled: bool = False  # False if it has one right answer: it is greedy, has its own seed, or draws nothing


class OldPlace(NamedTuple):
    """What release 0.2 had in place of an `AnswerId`'s `earlier`, `row` and `branch`."""

    earlier: int
    row: bytes = b""
    branch: str = ""
    gives_the_seed: bool = False  # in a run that it began


class AnswerId(NamedTuple):
    """Tells one answer to some content from the others. Two requests with equal ids get the same answer."""

    content: Content
    earlier: int  # how many equal requests came before it, within its `row` and `branch`
    row: bytes = b""  # the identity of the row whose function made it, or the file that it is counted in
    branch: str = ""  # the `key=` of that call, or which of the row's tasks made it
    round: int = 0  # how many of the client's earlier calls and maps have drawn this very sample
    attempt: int = 0
    old: OldPlace | None = None  # only if there are answers of release 0.2 to look among


@dataclass(frozen=True)
class AnswerKeys:
    """Makes the keys and the seeds of one run, or of one client."""

    tenant: str
    seed: int | None
    run_id: str

    def key(self, answer_id: AnswerId) -> bytes:
        """The key under which this answer is kept."""
        content = answer_id.content
        run_id = self.run_id if content.is_volatile else ""
        sample = digest_of(repr((self.tenant, self.seed, run_id, *_sample_of(answer_id))).encode())
        return (_FOR_ITS_RUN if content.is_volatile else _FOR_ALL) + sample + content.limits

    def seed_for(self, answer_id: AnswerId) -> int | None:
        """The answer's own seed, which depends on neither its row's position nor timing. None in an unseeded run."""
        return None if self.seed is None else row_seed(self.seed, *_sample_of(answer_id))


def content_of(request: Row) -> Content:
    """Return the content of a request that can run."""
    body = unpack(request.body)
    lora = body.pop("lora", None)
    body.pop("seed", None)
    body.pop("echo", None)  # A kept answer has no prompt either way.
    # Searching the bytes first saves walking through every message of every request.
    is_volatile = b"_url" in request.body or b"image_pil" in request.body or b"multi_modal_data" in request.body
    if "http_body" in body:
        parts = json.loads(body.pop("http_body"))
        body["params"], limits, is_sampled = _split(parts)
        is_sampled = is_sampled and body["url"].endswith(("completions", "responses"))
    else:
        parts = {"messages": body.get("messages")}
        body["params"], limits, is_sampled = _split_packed(body["params"])
        is_sampled = is_sampled and "task" not in body
    for name in _CHECKS:
        if body.pop(name, False):
            limits += name.encode()
    is_volatile = is_volatile and names_outside_media(parts, body.get("multi_modal_data"))
    digest = digest_of(pack(sorted(body.items())))
    return Content(digest, lora and (lora[0], lora[1]), is_volatile, limits, is_sampled)


def is_for_all(key: bytes) -> bool:
    """Whether another run could ever ask for this key."""
    return key.startswith(_FOR_ALL)


def max_tokens_in(key: bytes) -> str:
    """The `max_tokens` of this answer's request, as text. It is empty if that had none."""
    return key[SAMPLE_KEY_BYTES:].decode().split(",")[_LIMITS.index("max_tokens")]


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


def _sample_of(answer_id: AnswerId) -> tuple[bytes, int, bytes, str, int, int]:
    content, earlier, row, branch, round, attempt, _ = answer_id
    return content.digest, earlier, row, branch, round, attempt


@lru_cache(maxsize=1024)
def _split_packed(params: bytes) -> tuple[bytes, bytes, bool]:
    """Most rows of a run have the same parameters."""
    return _split(unpack(params))


def _split(params: dict[str, Any]) -> tuple[bytes, bytes, bool]:
    """The parameters that decide what is drawn, the limits among them, and whether anything is drawn at all."""
    plain = {name: _plain(name, params[name]) for name in sorted(params, key=str)}
    plain.setdefault("n", 1)
    limits = "".join(f"{plain.pop(name)!r}," if name in plain else "," for name in _LIMITS)
    is_sampled = plain.get("temperature") != 0 and plain.get("seed") is None
    return repr(plain).encode(), limits.encode(), is_sampled


def _plain(name: str, value: Any) -> Any:
    """One form for a value that can be written in two."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if name == "logit_bias" and isinstance(value, dict):
        return {str(token): _plain("bias", bias) for token, bias in value.items()}
    return [value] if name == "stop" and isinstance(value, str) else value
