"""Finds out what a server is, and which model stands behind a name there, with one request of a few tokens.

Only an answer says which version an alias leads to. It also shows a wrong key or name before any row is sent.
"""

import asyncio
import hashlib
import json
from dataclasses import dataclass
from typing import Any

from promptmill.errors import PoolError

from .. import REFUSED
from .caller import Call, Caller
from .pace import back_off_s
from .replies import Reply

CHAT, COMPLETIONS, EMBEDDINGS = "/chat/completions", "/completions", "/embeddings"
LISTING = Call("/models")
_TRIES = 4  # At the start, a server that does not answer is more likely a wrong URL than an outage.
_TIMEOUT_S = 120.0
_PROBE_TOKENS = 16  # A model that reasons may refuse fewer.


@dataclass(frozen=True)
class RemoteModel:
    name: str
    reported: str  # the name in its answers
    card: dict[str, Any]  # its entry in the server's list, if it has one
    probe: Call  # a small request that it answers

    @property
    def is_on_vllm(self) -> bool:
        """Such a server takes more parameters than OpenAI's, and gives token ids."""
        return self.card.get("owned_by") == "vllm"

    @property
    def max_model_len(self) -> int | None:
        length = self.card.get("max_model_len")
        return length if isinstance(length, int) else None

    @property
    def takes_seeds(self) -> bool:
        return "seed" in (self.probe.body or {})

    @property
    def chat_limit_name(self) -> str:
        """OpenAI's newer models refuse the old name, and some other servers ignore the new one."""
        return "max_completion_tokens" if "max_completion_tokens" in (self.probe.body or {}) else "max_tokens"

    def digest(self, url: str) -> str:
        """vLLM reports the name that it was asked for, and lists as `root` what it has loaded."""
        facts = json.dumps([url, self.name, self.reported, self.card.get("root")])
        return hashlib.sha256(facts.encode()).hexdigest()[:32]


async def discover(caller: Caller, name: str) -> RemoteModel:
    """Raises a PoolError with the cause if the model cannot be used."""
    limited = {"model": name, "max_tokens": _PROBE_TOKENS, "seed": 0}
    refusals = []
    for route, body in (
        (CHAT, limited | {"messages": [{"role": "user", "content": "Say OK."}]}),
        (COMPLETIONS, limited | {"prompt": "OK"}),
        (EMBEDDINGS, {"model": name, "input": "OK"}),
    ):
        probe, reply = await _in_a_form_that_it_takes(caller, Call(route, body))
        if reply.verdict == "answered":
            listing = await _patiently(caller, LISTING)
            if listing.verdict in ("unavailable", "failed"):  # Or else the model would be taken for another.
                raise caller.reason_to_stop(listing)
            return RemoteModel(name, reported_model(reply), card_in(listing, name), probe)
        if reply.verdict in ("fatal", "unavailable") or not reply.status:
            raise caller.reason_to_stop(reply)
        refusals.append(reply)
    error = caller.reason_to_stop(refusals[0])
    raise PoolError(f"{error.message}. Check the name {name!r}, and that the URL ends as in /v1", REFUSED)


def card_in(listing: Reply, name: str) -> dict[str, Any]:
    """Empty where the server has no list, or the key may not read it."""
    cards = listing.body.get("data")
    if not isinstance(cards, list):
        return {}
    return next((card for card in cards if isinstance(card, dict) and card.get("id") == name), {})


def reported_model(reply: Reply) -> str:
    # In a stream of the Responses API, it is inside the last event.
    whole = reply.body.get("response")
    return str((whole if isinstance(whole, dict) else reply.body).get("model") or "")


async def _in_a_form_that_it_takes(caller: Caller, probe: Call) -> tuple[Call, Reply]:
    while True:
        reply, body = await _patiently(caller, probe), dict(probe.body or {})
        if reply.verdict == "rejected" and "max_completion_tokens" in reply.text and "max_tokens" in body:
            body["max_completion_tokens"] = body.pop("max_tokens")
        elif reply.verdict == "rejected" and "seed" in reply.text and "seed" in body:
            del body["seed"]
        else:
            return probe, reply
        probe = Call(probe.route, body)


async def _patiently(caller: Caller, call: Call) -> Reply:
    failures = 0
    while True:
        reply = await caller.once(call, _TIMEOUT_S)
        if reply.verdict in ("unavailable", "failed") and failures + 1 < _TRIES:
            failures += 1
            await asyncio.sleep(back_off_s(failures))
        elif reply.verdict != "limited":
            return reply
