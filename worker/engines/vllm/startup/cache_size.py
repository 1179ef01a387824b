"""How much cache one rank needs for one whole context. vLLM refuses less, so this errs on the high side."""

from typing import Any

from ...layer_kinds import Layers, count_layers

_ROUNDING_TOKENS = 512  # for the blocks at a sequence's two ends
_STATES_A_LAYER = 3  # with prefix caching, a sequence holds its current state and up to two earlier ones
_STATE_SIZES = ("state_size", "mamba_d_state", "ssm_state_size", "linear_key_head_dim")


def context_bytes(config: Any) -> int:
    """By the model and the options in vLLM's `config`."""
    model, parallel = config.model_config, config.parallel_config
    layers, context = _own_layers(config), model.max_model_len
    # A window's old blocks are freed only after the steps that are under way.
    in_flight = config.scheduler_config.max_num_batched_tokens * (parallel.pipeline_parallel_size + 1)
    frees_blocks = not config.scheduler_config.disable_hybrid_kv_cache_manager
    window = min(context, layers.window + in_flight) if frees_blocks else context
    tokens = layers.full * (context + _ROUNDING_TOKENS) + layers.windowed * (window + _ROUNDING_TOKENS)
    size = tokens and tokens * 2 * model.get_num_kv_heads(parallel) * model.get_head_size() * model.dtype.itemsize
    if layers.recurrent:
        # Beside such layers, a block of attention is made as large as a state.
        size += (_STATES_A_LAYER * layers.recurrent + layers.full + 2 * layers.windowed) * _state_bytes(model)
    return int(size)


def _own_layers(config: Any) -> Layers:
    """This rank's layers, with those that vLLM adds to put all kinds into groups of one size."""
    model = config.model_config
    own = model.get_num_layers(config.parallel_config)
    if model.is_attention_free:
        return Layers(0, 0, own, 0)
    total = model.get_total_num_hidden_layers()
    layers = count_layers(lambda name: getattr(model.hf_text_config, name, None), total)
    counts = layers.full, layers.windowed, layers.recurrent or (total if model.is_hybrid else 0)
    shares = [-(-count * own // max(1, total)) for count in counts]
    fewest = min(filter(None, shares), default=1)
    group = max(1, *shares) if max(shares) < 1.5 * fewest else fewest
    full, windowed, recurrent = (-(-share // group) * group for share in shares)
    return Layers(full, windowed, recurrent, layers.window)


def _state_bytes(model: Any) -> int:
    """In float32, for a layer up to four times as wide as the model, and with the inputs of its convolution."""
    given = (getattr(model.hf_text_config, name, None) for name in _STATE_SIZES)
    return int(4 * 4 * model.get_hidden_size() * (next(filter(None, given), 128) + 8))
