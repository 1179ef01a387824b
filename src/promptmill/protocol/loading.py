"""A load's phase in words, the same on a terminal and in `status`."""

from collections.abc import Iterable
from typing import get_args

from .messages import Loading, Phase


def in_words(loading: Loading) -> str:
    """Such as "compiling", or "downloading, 1.2 GB of 16.4 GB"."""
    if loading.downloaded_bytes is None:
        return loading.phase
    total = f" of {_size(loading.total_bytes)}" if loading.total_bytes else ""
    return f"{loading.phase}, {_size(loading.downloaded_bytes)}{total}"


def earliest(loads: Iterable[Loading]) -> Loading | None:
    """The one that has the longest way to go, to stand for several."""
    return min(loads, key=lambda loading: get_args(Phase).index(loading.phase), default=None)


def _size(size_bytes: int) -> str:
    return f"{size_bytes / 1e9:,.1f} GB" if size_bytes >= 1e9 else f"{size_bytes / 1e6:.0f} MB"
