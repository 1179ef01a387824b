"""Puts the model's fingerprint on each answer, by which a client tells whether a kept answer is still good.

There it is one short text: the digest of the weights, a digest of the other fields, and the digest of any adapter.
An answer that another length of context would change also has that length.
"""

import asyncio
import hashlib
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from promptmill.errors import RequestError
from promptmill.fingerprint import CHANGED, FILE_FIELDS, REUSE, UNSET, ModelIdentity, select
from promptmill.protocol.bodies import Answer, Body, has_failed

from .engines import EngineInfo
from .engines.adapter_files import adapter_version, known_adapter
from .engines.model_files import KnownFiles

Lora = tuple[str, str]  # a name and a path


class RequestFacts(NamedTuple):
    """What an answer's fingerprint needs of its request. The worker keeps these in place of the whole request."""

    lora: Lora | None
    fills_the_context: bool  # its prompt is cut to whatever fits
    may_name_an_adapter: bool
    kept_by: str | None = None  # the fingerprint of the samples that came with it

    @classmethod
    def of(cls, body: Body) -> "RequestFacts":
        """The facts of this request."""
        names_a_model = '"model"' in (body.http_body or "")
        truncates = (body.tokenization or {}).get("truncate_prompt_tokens") == -1
        truncates = truncates or "truncate_prompt_tokens" in (body.http_body or "")
        return cls(body.lora, truncates, names_a_model, body.kept.made_by if body.kept else None)


class AnswerFingerprints:
    """The fingerprints of one engine's answers."""

    def __init__(self, info: EngineInfo) -> None:
        self._fields = {name: value or UNSET for name, value in select(REUSE, info.fingerprint).items()}
        old_fields = {name: value for name, value in self._fields.items() if name not in FILE_FIELDS}
        old_fields |= info.old_fingerprint
        self._settings, self._old_settings = _digest_of_settings(self._fields), _digest_of_settings(old_fields)
        self._context, self._changed_at = info.max_model_len, info.files_changed_at
        self.weights = KnownFiles(self._fields["weights"], old_fields["weights"], info.files_changed_at)

    def forget_weights(self, call_id: int) -> None:
        """This call may change them in memory, where no digest can follow. The workers that get it stay alike."""
        mark = f"{CHANGED}-{call_id:x}"
        self.weights = KnownFiles(mark, mark, 0.0)

    async def identity(self, lora: Lora | None) -> ModelIdentity:
        """Of the answers that this engine would now give to a request with this adapter."""
        try:
            adapter = await asyncio.to_thread(known_adapter, lora[1], adapter_version(*lora)) if lora else None
        except (RequestError, OSError):
            return ModelIdentity()
        weights = self.weights
        return ModelIdentity(
            fingerprints=self._texts(weights.digest, self._settings, adapter.digest if adapter else None),
            parts=self._fields | {"weights": weights.digest, "adapter": adapter.digest if adapter else UNSET},
            old_fingerprints=self._texts(
                weights.old_digest, self._old_settings, adapter.old_digest if adapter else None
            ),
            files_changed_at=max(self._changed_at, weights.changed_at, adapter.changed_at if adapter else 0.0),
        )

    def add_to(self, answer: Answer, facts: RequestFacts, *, pool_has_adapters: bool) -> None:
        """An answer gets none, and so is never reused, if it is not whole or if no one model made all of it."""
        is_whole = not (has_failed(answer) or answer.get("aborted"))
        if not is_whole or answer.get("earlier_weights") or (facts.may_name_an_adapter and pool_has_adapters):
            return
        adapter = _digest_of_adapter(facts.lora, answer.get("lora")) if facts.lora else None
        texts = self._texts(self.weights.digest, self._settings, adapter)
        if "kept_tokens" in answer and facts.kept_by != texts[0]:  # The model changed while the request waited.
            answer["earlier_weights"] = [("unknown", {})]
        else:
            answer["made_by"] = texts[facts.fills_the_context or self._met_the_context(answer)]

    def _texts(self, weights: str, settings: str, adapter: str | None) -> list[str]:
        text = f"{weights}|{settings}|{adapter}" if adapter else f"{weights}|{settings}"
        return [text, f"{text}|{self._context}"]

    def _met_the_context(self, answer: Answer) -> bool:
        lengths = [len(sample["token_ids"]) for sample in answer.get("outputs", ())]
        longest = max(lengths, default=answer.get("output_tokens", 0))
        return answer.get("note") == "limit_lowered" or answer.get("prompt_tokens", 0) + longest >= self._context


def _digest_of_settings(fields: Mapping[str, str]) -> str:
    """Unset fields are left out, so that a release which knows a new field can reuse the answers of this one."""
    settings = sorted((name, value) for name, value in fields.items() if name != "weights" and value != UNSET)
    return hashlib.sha256(repr(settings).encode()).hexdigest()[:12]


def _digest_of_adapter(lora: Lora, version_at_start: str | None) -> str:
    """vLLM reads an adapter again whenever another has pushed it out. So it is known only while its files stay."""
    with suppress(RequestError, OSError):
        adapter = known_adapter(lora[1], version_at_start)
        if adapter_version(*lora) == version_at_start:
            return adapter.digest
    return CHANGED
