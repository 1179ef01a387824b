"""Stamps each answer with its model's fingerprint, by which a client tells whether a kept answer is still good.

A stamp has the digest of the weights, a digest of the rest of the fingerprint, and the digest of any adapter.
An answer that another length of context would change also has that length. Clients only compare stamps.
"""

import hashlib
import uuid
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from promptmill.errors import RequestError
from promptmill.fingerprint import REUSE, select
from promptmill.protocol.bodies import Answer, Body

from .engines import EngineInfo
from .engines.request_checks import adapter_version
from .engines.sampled_digest import sampled_digest

Lora = tuple[str, str]  # a name and a path


class StampFacts(NamedTuple):
    """What a stamp needs of a request. The worker keeps these in place of the whole request."""

    lora: Lora | None
    fills_the_context: bool  # its prompt is cut to whatever fits
    may_name_an_adapter: bool

    @classmethod
    def of(cls, body: Body) -> "StampFacts":
        """The facts of this request."""
        is_http = body.http_body is not None
        truncates = (body.tokenization or {}).get("truncate_prompt_tokens") == -1
        return cls(body.lora, truncates or "truncate_prompt_tokens" in (body.http_body or ""), is_http)


class Stamps:
    """The stamps of one engine."""

    def __init__(self, info: EngineInfo) -> None:
        # Unset fields are left out, so that a release which knows a new field can reuse the answers of this one.
        fields = {
            name: value for name, value in select(REUSE, info.fingerprint).items() if value not in (None, "unset")
        }
        self.weights = fields.pop("weights")
        self._settings = hashlib.sha256(repr(sorted(fields.items())).encode()).hexdigest()[:12]
        self._context = info.max_model_len
        self._adapters: dict[str, str] = {}  # each version's digest

    def forget_weights(self) -> None:
        """They may have been changed in memory, where no digest can follow."""
        self.weights = f"changed-{uuid.uuid4().hex[:12]}"

    def accepted(self, lora: Lora | None) -> list[str]:
        """The stamps of the answers that this engine could give to a request with this adapter."""
        version = lora and self._look_at_adapter(lora)
        return [] if lora and not version else self._stamps(version)

    def add_to(self, answer: Answer, facts: StampFacts, *, pool_has_adapters: bool) -> None:
        """An answer gets no stamp, and so is never kept, if it is not whole or if no one model made all of it."""
        is_whole = not ("error" in answer or answer.get("aborted") or answer.get("response", (200,))[0] >= 400)
        if not is_whole or answer.get("earlier_weights") or (facts.may_name_an_adapter and pool_has_adapters):
            return
        if facts.lora and answer.get("lora") not in self._adapters:
            self._look_at_adapter(facts.lora)
        # A version that is still unknown has had its files replaced since the request loaded them.
        if not facts.lora or answer.get("lora") in self._adapters:
            stamps = self._stamps(answer.get("lora"))
            answer["made_by"] = stamps[facts.fills_the_context or self._met_the_context(answer)]

    def _stamps(self, adapter_version: str | None) -> list[str]:
        stamp = f"{self.weights}|{self._settings}" + (f"|{self._adapters[adapter_version]}" if adapter_version else "")
        return [stamp, f"{stamp}|{self._context}"]

    def _met_the_context(self, answer: Answer) -> bool:
        lengths = [len(sample["token_ids"]) for sample in answer.get("outputs", ())]
        longest = max(lengths, default=answer.get("output_tokens", 0))
        return answer.get("note") == "limit_lowered" or answer.get("prompt_tokens", 0) + longest >= self._context

    def _look_at_adapter(self, lora: Lora) -> str | None:
        """Returns the version that its files now have, or None if they cannot be read."""
        with suppress(RequestError, OSError, ValueError):
            version = adapter_version(*lora)
            if version not in self._adapters:
                files = sorted(Path(lora[1]).glob("adapter_*"))
                self._adapters[version] = sampled_digest(files) if files else lora[1]  # the latter is on the Hub
            return version
        return None
