"""Puts a backend of ours in FlashAttention's place, so that it is used exactly where vLLM would choose that."""

from typing import Any

from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from .. import versions

# vLLM finds a backend by its module and its name, so one that is made as the rank starts is kept here.
BackendForImages: Any = None


def register(backend: type) -> None:
    """Call it before the model is loaded. A plug-in that has taken FlashAttention's place keeps it."""
    if AttentionBackendEnum.FLASH_ATTN.is_overridden():
        return
    register_backend(AttentionBackendEnum.FLASH_ATTN)(backend)
    if versions.runs_every_kind_of_model_fast() and not AttentionBackendEnum.TRITON_FLASH_ATTN.is_overridden():
        _register_for_images(backend)


def _register_for_images(backend: type) -> None:
    """Gemma attends both ways within an image. vLLM gives those steps to Triton, and the others to FlashAttention."""
    from vllm.v1.attention.backends import composite, triton_flash_attn

    global BackendForImages
    vllms = triton_flash_attn.TritonFlashAttentionBackend
    BackendForImages = composite.create_composite_attention_backend(
        vllms.general_backend_cls,
        type(backend.__name__, (backend, vllms.causal_backend_cls), {}),
        name="BackendForImages",
        backend_name=vllms.get_name(),
        module=__name__,
        routing_policy=composite.MMPrefixAttentionRouting,
        head_sizes=tuple(vllms.get_supported_head_sizes()),
    )
    register_backend(AttentionBackendEnum.TRITON_FLASH_ATTN, f"{__name__}.BackendForImages")
