"""Our scheduler for an engine that drafts, and our drafter's entry in vLLM's registry.

The engine's configuration holds the scheduler's class. So each process that gets the configuration imports this
module, and knows the drafter, with no plugin that every other use of vLLM would load too.
"""

import time
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig, register_speculative_method

from ..scheduling.admission import AdmittingAsyncScheduler
from . import drafts_with_head, masks
from .draft_count import MOST_DRAFTS, DraftCount

METHOD = "promptmill"
_TOO_SHORT_FOR_A_HEAD = 64  # An answer of at most so many tokens does not pay back the head's reading of its prompt.
_LEAST_USEFUL_TOKENS = 1.1  # of a step with one draft. A head that gives fewer, as one for other weights may, rests.


class DrafterConfig(SpeculatorConfig):  # type: ignore[misc]
    """A drafter with no model."""

    speculator_class = f"{__package__}.drafter.Drafter"
    adaptive_verification_uses_draft_logits = False

    @classmethod
    def default_model(cls, spec: Any) -> str:
        """vLLM asks for a name all the same."""
        return METHOD


register_speculative_method(METHOD, DrafterConfig)


class _ChosenEachStep:
    """Stands in for vLLM's fixed table from a step's rows to its count of drafts."""

    def __init__(self, choose: Callable[[int], int]) -> None:
        self._choose = choose

    def __getitem__(self, rows: int) -> int:
        return self._choose(rows)


class DraftingScheduler(AdmittingAsyncScheduler):
    """It times the steps for `DraftCount`, and tells the drafter whose text each row may draft from."""

    clock = staticmethod(time.perf_counter)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._draft_count = DraftCount()
        self.dynamic_sd_lookup = _ChosenEachStep(self._drafts_for)
        self._has_head, self._head_rests = drafts_with_head(self.vllm_config), False
        self._last_output_at: float | None = None
        self._plain_grammars = masks.for_steps_without_drafts(self.structured_output_manager)

    def add_request(self, request: Any) -> None:
        """An engine that was idle is probably starting another job, whose steps have other costs."""
        if not self.requests:
            self._draft_count.forget_costs()
            self._last_output_at = None
        super().add_request(request)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        """The ranks are not told of a row's salt, which is what keeps tenants apart."""
        step = super().schedule(*args, **kwargs)
        step.head_rests = self._head_rests
        for new in step.scheduled_new_reqs:
            request = self.requests[new.req_id]
            salt, prompt = request.cache_salt, tuple(request.prompt_token_ids or ())
            new.draft_scopes = hash(("row", salt, new.req_id)), hash(("prompt", salt, prompt)), hash(("salt", salt))
        return step

    def _drafts_for(self, rows: int) -> int:
        are_all_short = self._has_head and all(row.max_tokens <= _TOO_SHORT_FOR_A_HEAD for row in self.running)
        drafts = 0 if are_all_short else self._draft_count.choose(rows)
        guesses_badly = self._draft_count.acceptance.tokens_a_step(1) < _LEAST_USEFUL_TOKENS
        self._head_rests = self._has_head and not drafts and (are_all_short or guesses_badly)
        return drafts

    def get_grammar_bitmask(self, step: Any) -> Any:
        """The masks for the step's rows that have a schema."""
        if step.scheduled_spec_decode_tokens or not step.has_structured_output_requests:
            return super().get_grammar_bitmask(step)
        with patch.object(self, "structured_output_manager", self._plain_grammars):
            return super().get_grammar_bitmask(step)

    def update_from_output(self, step: Any, output: Any) -> Any:
        """The next step is already under way, so the time between two outputs is what the later step has cost."""
        if step.num_scheduled_tokens:
            self._note(step, output)
        return super().update_from_output(step, output)

    def _note(self, step: Any, output: Any) -> None:
        drafted, rows = step.scheduled_spec_decode_tokens, len(step.num_scheduled_tokens)
        drafts = max(map(len, drafted.values()), default=0)
        if drafts:
            rows_by_accepted = [0] * (MOST_DRAFTS + 1)
            for request_id, tokens in zip(output.req_ids, output.sampled_token_ids, strict=True):
                if tokens and request_id in drafted:
                    rows_by_accepted[len(tokens) - 1] += 1
            self._draft_count.acceptance.note(drafts, rows_by_accepted)
        now = self.clock()
        if self._last_output_at is not None:
            only_decoded = step.total_num_scheduled_tokens == rows * (1 + drafts) and not step.scheduled_new_reqs
            self._draft_count.note_step(rows, drafts, now - self._last_output_at, only_decoded=only_decoded)
        self._last_output_at = now
