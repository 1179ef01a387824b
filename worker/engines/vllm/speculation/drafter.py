"""Our drafter, behind the interface that vLLM's model runner calls.

vLLM's own suffix drafter learns only from answers that have ended, and would let tenants draft from each other.
"""

from typing import Any

import torch
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

from .ngram_table import NgramTable, Scopes


class Drafter(BaseSpeculator):  # type: ignore[misc]
    """It costs nothing in a step that is to draft nothing, and catches up with the text when drafting begins."""

    def __init__(self, vllm_config: Any, device: torch.device, req_states: Any) -> None:
        self._table = NgramTable(req_states.all_token_ids.gpu, req_states.total_len.gpu)
        self._last_token_id = req_states.vocab_size - 1

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None:
        """Two small kernels need no graph."""

    def capture(self) -> None:
        """Two small kernels need no graph."""

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        """Only the rows with which vLLM warms up have not been through our scheduler."""
        scopes = getattr(new_req_data, "draft_scopes", (0, 1, 2))
        self._table.begin_row(req_index, Scopes(*scopes), new_req_data.prompt_len)

    def reset_state(self) -> None:
        """vLLM calls this after it has warmed up."""
        self._table.clear()

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def propose(
        self,
        input_batch: Any,
        attn_metadata: Any,
        slot_mappings: Any,
        last_hidden_states: Any,
        aux_hidden_states: Any,
        num_sampled: torch.Tensor,
        *args: Any,
        dummy_run: bool = False,
        num_speculative_tokens: int | None = None,
        **kwargs: Any,
    ) -> torch.Tensor:
        """Returns the drafts for each row of the step. vLLM ignores those past the count that was asked for."""
        if dummy_run or num_speculative_tokens == 0:
            return self._table.drafts[: input_batch.num_reqs]
        # The tokens that stand for an image in a prompt may lie outside the vocabulary.
        return self._table.draft(input_batch.idx_mapping, num_sampled).clamp_(max=self._last_token_id)
