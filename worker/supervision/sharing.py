"""Whether two models can be loaded at the same time."""

from .config_file import options_in_file
from .settings import Settings


def exclude_each_other(first: Settings, second: Settings) -> bool:
    """An engine takes all of its GPUs' memory for its cache, unless the user has given it a share."""
    if not _gpus_of(first) & _gpus_of(second):
        return False
    return _share_of(first) + _share_of(second) > 1


def _gpus_of(settings: Settings) -> set[str]:
    """None on Ray, which gives each worker GPUs of its own."""
    if settings.launcher != "local" or settings.api:
        return set()
    groups = settings.gpu_groups()
    return {gpu for group in (groups if settings.workers == "auto" else groups[: settings.workers]) for gpu in group}


def _share_of(settings: Settings) -> float:
    options = options_in_file(settings.engine_options) | settings.engine_options.by_name()
    try:
        return float(options.get("gpu-memory-utilization") or 1)
    except (TypeError, ValueError):  # The engine will say what is wrong with it.
        return 1
