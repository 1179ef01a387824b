"""What a model needs of each GPU at each tensor parallel size, worked out without vLLM.

Where the configuration leaves a doubt, this takes the lower figure, so that a model which fits is left alone.
"""

import re
from collections.abc import Mapping
from typing import Any

from ..engines.layer_kinds import count_layers
from .checkpoint import Checkpoint

_FULL_PRECISION = ("float32", "float")
_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}  # as in vLLM's `--max-model-len 32k`


class ModelNeeds:
    """The needs of `checkpoint` under the engine's `options`, which are by their names with dashes."""

    def __init__(self, checkpoint: Checkpoint, options: Mapping[str, Any]) -> None:
        config = checkpoint.config
        inner = config.get("text_config") or config.get("llm_config")
        self._config = config | inner if isinstance(inner, dict) else config
        # Unless it is asked for float32, vLLM loads a model in 16 bits.
        self._value_bytes = 4 if options.get("dtype") in _FULL_PRECISION else 2
        stored_bytes = 4 if (self._config.get("dtype") or self._config.get("torch_dtype")) == "float32" else 2
        is_quantized = bool(self._config.get("quantization_config"))
        self.weights_bytes = checkpoint.size_bytes * (1.0 if is_quantized else self._value_bytes / stored_bytes)
        self._heads = self._number("num_attention_heads")
        self._kv_heads = self._number("num_key_value_heads") or self._heads
        self.context_tokens = self._context(options.get("max-model-len"))

    def divides_into(self, size: int) -> bool:
        """Whether vLLM can share the attention heads among so many GPUs."""
        return self._heads % size == 0 and (self._kv_heads % size == 0 or size % self._kv_heads == 0)

    def context_bytes(self, size: int) -> int:
        """The cache for one whole context, on each of `size` GPUs."""
        layers = count_layers(self._config.get, self._number("num_hidden_layers"))
        tokens = layers.full * self.context_tokens + layers.windowed * min(layers.window, self.context_tokens)
        if latent := self._number("kv_lora_rank"):  # With latent attention, each GPU keeps all of it.
            return tokens * (latent + self._number("qk_rope_head_dim")) * self._value_bytes
        head = self._number("head_dim") or (self._heads and self._number("hidden_size") // self._heads)
        return tokens * 2 * max(1, self._kv_heads // size) * head * self._value_bytes

    def _context(self, given: object) -> int:
        """It is 0 for `auto` and -1, with which vLLM shortens the context until it fits."""
        if given is None:
            return self._number("max_position_embeddings")
        found = re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM]?)", str(given))
        return int(float(found[1]) * _SUFFIXES[found[2]]) if found else 0

    def _number(self, name: str) -> int:
        value = self._config.get(name)
        return value if isinstance(value, int) else 0
