"""A rank that imports this gets dummy weights of a trained model's scale. So name its `Extension` to an engine.

The weights follow from their names, so two engines get the same ones.
"""

import zlib

import torch
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from tests.gpu.extension import Extension  # noqa: F401

# Scores with this spread make each token attend to a few others, so that it matters which blocks it reads.
_SCORE_SPREAD = 3.0
_load_noise = DummyModelLoader.load_weights


@torch.no_grad()
def _load_weights(loader, model, model_config):
    _load_noise(loader, model, model_config)
    for name, weight in model.state_dict().items():
        _draw(name, weight)
    for module in model.modules():
        if "RMSNorm" in type(module).__name__:
            _set_gain(module, 1.0)
    for module in model.modules():
        if hasattr(getattr(module, "attn", None), "impl"):
            _sharpen(module)
    if "Gemma" in type(model).__name__:
        # Its head is its embeddings, and with large ones it would only repeat the last token.
        embeddings = model.model.embed_tokens.weight
        embeddings *= 0.3 / embeddings.float().norm(dim=1).mean()
        _set_gain(model.model.norm, 4.0)


def _draw(name, weight):
    generator = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
    if weight.dim() > 1 and weight.is_floating_point():
        weight.normal_(std=1.0 if "embed_tokens" in name else weight.shape[-1] ** -0.5, generator=generator)
    elif name.endswith("sinks"):
        weight.normal_(8.0, 1.0, generator=generator)
    elif name.endswith("A_log"):  # A state then lasts for ten to a thousand tokens.
        weight.uniform_(-7.0, -2.0, generator=generator)
    elif name.endswith("layer_scalar"):
        weight.fill_(1.0)


def _set_gain(norm, gain):
    if getattr(norm, "weight", None) is not None:
        norm.weight.fill_(gain - 1 if "Gemma" in type(norm).__name__ else gain)


def _sharpen(attention):
    gain = _SCORE_SPREAD / (attention.attn.impl.scale * attention.attn.head_size**0.5)
    if hasattr(attention, "q_norm"):
        _set_gain(attention.q_norm, gain)
    else:
        attention.qkv_proj.weight *= gain**0.5


DummyModelLoader.load_weights = _load_weights
