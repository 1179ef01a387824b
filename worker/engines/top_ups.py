"""Which samples of a request still have to run, given those that its client has kept."""

from collections.abc import Sequence
from typing import cast

from promptmill.protocol.bodies import Answer, Completion
from promptmill.protocol.kept_samples import KeptSamples


class TopUp:
    """The engine continues the samples in `cut`, draws those whose numbers are in `new`, and calls `answer`.

    If it cannot continue a sample of this request, all are new. To keep those that had ended and draw only the others
    again would favour short samples.
    """

    def __init__(self, kept: KeptSamples, n: int, *, can_continue: bool) -> None:
        usable = kept.samples[:n] if can_continue or kept.cut_at is None else []
        self._samples = [cast(Completion, sample.model_dump(exclude_unset=True)) for sample in usable]
        self._prompt_tokens = kept.prompt_tokens
        self.cut = {
            number: sample
            for number, sample in enumerate(self._samples)
            if sample["finish_reason"] == "length" and len(sample["token_ids"]) == kept.cut_at
        }
        self.new = range(len(self._samples), n)

    def answer(self, parts: Sequence[Answer]) -> Answer:
        """`parts` have each sample of `cut` from its first token, and then the new ones."""
        if failed := [part for part in parts if "error" in part or part.get("aborted")]:
            return failed[0]
        whole = Answer(prompt_tokens=self._prompt_tokens, cached_tokens=self._prompt_tokens)
        if parts:
            whole |= parts[0]
            whole["cached_tokens"] = min(whole.get("cached_tokens", 0), whole["prompt_tokens"])
        made = [sample for part in parts for sample in part["outputs"]]
        samples = dict(enumerate(self._samples)) | dict(zip([*self.cut, *self.new], made, strict=True))
        whole["outputs"] = [sample | {"index": number} for number, sample in samples.items()]
        if self._samples:
            whole["kept_tokens"] = sum(len(sample["token_ids"]) for sample in self._samples)
        else:
            whole["cannot_continue"] = True
        return whole
