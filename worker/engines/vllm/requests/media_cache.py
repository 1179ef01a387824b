"""Keeps vLLM's cache of processed images from failing one request for the fate of another.

By default the renderer sends an image once, and then trusts the core to have it. That is wrong if the first request
was refused or cancelled after rendering, or is overtaken by the second. So we use the renderer's other cache, which
keeps the processed images itself and sends them each time.
"""

from typing import Any


def halve(config: Any) -> None:
    """The core still keeps a copy of what it is sent, so each side gets half of the size that was asked for."""
    if media := config.model_config.multimodal_config:
        media.mm_processor_cache_gb /= 2


def keep_in_renderer(renderer: Any) -> None:
    """Every way of rendering, the server's too, ends in one of these two methods."""
    for name in ("process_for_engine", "process_for_engine_async"):
        setattr(renderer, name, _without_shared_cache(getattr(renderer, name)))


def _without_shared_cache(process: Any) -> Any:
    return lambda *args, **options: process(*args, **options | {"skip_mm_cache": True})
