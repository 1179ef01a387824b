"""A schema's masks in a step without drafts, made and applied as an engine that never drafts would.

An engine that may draft makes them on one thread, and sends four for each row whether the step has drafts or not.
"""

import copy
from typing import Any

from vllm.v1.worker.gpu.structured_outputs import StructuredOutputsWorker


def for_steps_without_drafts(manager: Any) -> Any:
    """A second manager of grammars for the scheduler. It shares the first one's threads, and has masks of its own."""
    plain = copy.copy(manager)
    plain.vllm_config = copy.copy(manager.vllm_config)
    plain.vllm_config.speculative_config = None
    return plain


class MaskApplier(StructuredOutputsWorker):  # type: ignore[misc]
    """It takes as many masks for each row as the scheduler has sent."""

    def apply_grammar_bitmask(self, logits: Any, input_batch: Any, request_ids: list[str], masks: Any) -> None:
        """As vLLM's."""
        self.mask_stride = len(masks) // max(1, len(request_ids))
        super().apply_grammar_bitmask(logits, input_batch, request_ids, masks)
