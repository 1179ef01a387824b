"""Two changes to how vLLM's model runner moves recurrent states between blocks, for a hybrid model with drafts."""

from typing import Any

import torch
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker import mamba_utils

_PROGRAMS_A_STATE = 4


def copy_with_fewer_programs() -> None:
    """Twice in a step, vLLM launches 16 programs for each state in case it is to be copied, and nearly none is."""
    mamba_utils._TEMPORAL_TILES = _PROGRAMS_A_STATE  # noqa: SLF001


def empty_rings_of_checkpoints(runner: Any) -> None:
    """Keep a row from replaying what a block held before a prompt's state was saved in it.

    With drafts, a block holds a state, a ring of the tokens since that state, and the count of those tokens. vLLM does
    not clear the count when it saves a state in the middle of a prompt. A row that starts there with one token left
    runs as a decode, takes the old bytes for its ring, and writes nonsense.
    """
    preprocess, layers = runner.model_state.preprocess_state, runner.compilation_config.static_forward_context

    def preprocess_state(input_batch: Any, block_tables: Any, kv_cache_config: Any, *args: Any) -> None:
        for group, by_row in (input_batch.mamba_prefill_checkpoints or {}).items():
            blocks = async_tensor_h2d([block for _, block in by_row.values()], runner.device, torch.int64)
            for layer in map(layers.get, kv_cache_config.kv_cache_groups[group].layer_names):
                if layer.use_replayssm:
                    layer.kv_cache[-1].index_fill_(0, blocks, 0)  # The ring's start and count are a block's last part.
        preprocess(input_batch, block_tables, kv_cache_config, *args)

    runner.model_state.preprocess_state = preprocess_state
