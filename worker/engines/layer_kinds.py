"""A model's layers, counted by what they keep for a sequence. Each family of models has its own way to say that."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

_RECURRENT = ("mamba", "linear_attention", "conv", "recurrent")
_WINDOWED = ("sliding_attention", "chunked_attention")
_STATELESS = ("mlp", "moe")
_NEMOTRON_LETTERS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}


class Layers(NamedTuple):
    """How many layers there are of each kind. One that has both attention and a state counts twice."""

    full: int  # keep every token
    windowed: int  # keep the last `window` tokens
    recurrent: int  # keep a state of a fixed size, as Mamba does
    window: int


def count_layers(setting: Callable[[str], Any], layers: int) -> Layers:
    """`setting` gives a value of the model's configuration, or None. A layer of an unknown kind counts as full."""
    has_window = setting("use_sliding_window") is not False
    window = (has_window and setting("sliding_window")) or setting("attention_chunk_size")
    window = window if isinstance(window, int) else 0
    kinds = Counter(_kinds(setting, layers, window))
    windowed = sum(kinds[kind] for kind in _WINDOWED) if window else 0
    recurrent, stateless = (sum(kinds[kind] for kind in group) for group in (_RECURRENT, _STATELESS))
    return Layers(kinds.total() - windowed - recurrent - stateless, windowed, recurrent + kinds["hybrid"], window)


def names_draft_head(setting: Callable[[str], Any]) -> bool:
    """Whether the model was made with a head that drafts its next tokens. A fine-tune may have dropped its tensors."""
    return any(map(setting, ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")))


def _kinds(setting: Callable[[str], Any], layers: int, window: int) -> list[str]:
    if listed := setting("layer_types") or setting("layers_block_type"):
        return list(map(str, listed))
    if letters := setting("hybrid_override_pattern"):
        return [_NEMOTRON_LETTERS.get(letter, letter) for letter in letters]
    periods = {
        "attn_layer_period": "mamba",
        "full_attention_interval": "linear_attention",
        "sliding_window_pattern": "sliding_attention",
    }
    for name, between in periods.items():
        if isinstance(period := setting(name), int) and period > 0:
            return [between if (number + 1) % period else "attention" for number in range(layers)]
    return ["sliding_attention" if window else "attention"] * layers
