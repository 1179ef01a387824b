"""Keeps the sliding windows that other rows will start from.

A row can start from a cached prefix only if the window before that place is cached too. vLLM keeps the one at a
prompt's end, and one at a branch only after a second row has computed the prefix again.
"""

from collections.abc import Sequence
from typing import Any


class KeptWindows:
    """It gives hashes to more of a row's blocks, as vLLM does to all of them if it is told to keep every window."""

    def __init__(self, managers: Sequence[tuple[Any, int]]) -> None:
        """Each is one of vLLM's managers for a group of layers, with that group's window."""
        self._managers = managers

    def keep(self, request: Any, first: int, last: int) -> None:
        """Let other rows start after any number of the row's tokens from `first` to `last`, once they are scheduled."""
        for manager, window in self._managers:
            blocks, size = manager.req_to_blocks.get(request.request_id, ()), manager.block_size
            start = max(0, first - window + 1) // size
            # vLLM has passed over the blocks up to this one, and will not come back to them.
            end = min(last // size, manager.num_cached_block.get(request.request_id, 0))
            is_new = [block.block_hash is None and not block.is_null for block in blocks[start:end]]
            if any(is_new):
                manager.block_pool.cache_full_blocks(
                    request, blocks, start, end, size, manager.kv_cache_group_id, block_mask=is_new
                )
