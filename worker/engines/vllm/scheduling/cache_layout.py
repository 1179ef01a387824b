"""How many blocks of the cache a row holds.

vLLM puts a model's layers into groups, which all draw their blocks from one pool. A group keeps every token, or a
window of the last ones, or a recurrent state that fills one block.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from promptmill.protocol.cache_costs import CacheCosts

FULL_KINDS = ("full_attention", "mla_attention", "sink_full_attention")
_WINDOWED_KINDS = ("sliding_window", "sliding_window_mla")
_STATE_KIND = "mamba"
_STEPS_TO_LET_GO = 4
_BESIDE_A_WINDOW = 320  # tokens: the blocks at its two ends, and what a row keeps for a second question


class Group(NamedTuple):
    """One group of layers, as vLLM describes it."""

    kind: str
    block_size: int
    sliding_window: int | None = None

    @property
    def window(self) -> int:
        """It is 0 for a group that keeps every token."""
        return (self.sliding_window or 0) if self.kind in _WINDOWED_KINDS else 0

    @property
    def is_recurrent(self) -> bool:
        return self.kind == _STATE_KIND

    @property
    def drops_tokens(self) -> bool:
        return bool(self.window or self.is_recurrent)


class Layout:
    """All the groups of a model. A row also holds `draft_states` in each recurrent group, for the tokens it drafts."""

    def __init__(self, groups: Iterable[Group], draft_states: int = 0) -> None:
        counts = Counter(groups)
        self._states = {group: count for group, count in counts.items() if group.is_recurrent}
        # vLLM has no name for the small buffers of a few models, whose size does not grow with the tokens.
        self._attention = {
            group: count for group, count in counts.items() if group.kind not in (_STATE_KIND, "unknown")
        }
        self._draft_states = draft_states
        self.has_states = bool(self._states)
        kinds = {group.kind for group in counts}
        self.is_understood = kinds <= {*FULL_KINDS, *_WINDOWED_KINDS, _STATE_KIND}

    @classmethod
    def as_described(cls, groups: Iterable[dict[str, Any]]) -> "Layout":
        """From what vLLM's core answers to `get_kv_cache_group_metadata`."""
        return cls(Group(each["kind"], each["block_size"], each["sliding_window"]) for each in groups)

    def blocks(self, tokens: Any, shared: Any = 0, unread: Any = 0, growth: Any = 0) -> Any:
        """The most blocks that a row holds while it gains `growth` tokens, for numbers or for arrays of them.

        Other rows hold its first `shared` tokens too. The last `unread` are still to be computed, which takes more.
        """
        blocks = 0
        for group, count in self._attention.items():
            own = -(-(tokens + growth) // group.block_size) - shared // group.block_size
            if group.window:
                own = np.minimum(own, -(-(group.window + unread) // group.block_size) + 1)
            blocks = blocks + count * own
        for group, count in self._states.items():
            # At the end of each block the state is copied, and the old one is let go a few steps later.
            lately = tokens - _STEPS_TO_LET_GO * (growth > 0)
            moves_on = (tokens + growth) // group.block_size > lately // group.block_size
            # A chunk of a prompt starts from one state, and leaves a copy of another behind.
            blocks = blocks + count * (1 + self._draft_states + moves_on + 2 * (unread > 0))
        return blocks

    def most_blocks(self, tokens: int) -> int:
        """No row takes more new blocks than this for so many more tokens, even if it has none yet."""
        attention = sum(count * (tokens // group.block_size + 1) for group, count in self._attention.items())
        return attention + sum(self._states.values()) * (4 + self._draft_states)

    def most_rows(self, blocks: int) -> int:
        """How many rows a cache holds if each is as short as can be."""
        return max(1, blocks // max(1, int(self.blocks(tokens=1))))

    def cache_tokens(self, blocks: int) -> int:
        """How many tokens a cache holds in all attention layers. It is 0 for a model that has none."""
        return round(blocks / self._blocks_a_token()) if self._attention else 0

    def costs(self) -> CacheCosts:
        """The layout in brief, for those who plan with `cache_tokens`."""
        windowed = {group: count / group.block_size for group, count in self._attention.items() if group.window}
        return CacheCosts(
            window=max((group.window + _BESIDE_A_WINDOW for group in windowed), default=0),
            windowed_share=min(1.0, sum(windowed.values()) / self._blocks_a_token()) if windowed else 0.0,
            state_tokens=self.cache_tokens(sum(self._states.values()) * (1 + self._draft_states)),
        )

    def _blocks_a_token(self) -> float:
        return sum(count / group.block_size for group, count in self._attention.items())
