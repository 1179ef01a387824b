"""What followed each short run of tokens, in a hash table on the GPU. Nothing here waits for the GPU.

A row drafts from three scopes: its own answer, the prompt and the answers of all rows with that prompt, and all
answers under its cache salt. Text is entered as it is generated, so it serves a row's siblings at their next step.
Nothing is removed: newer entries take the cells of older ones.
"""

from typing import NamedTuple

import torch

from . import ngram_kernels as kernels
from .draft_count import MOST_DRAFTS

CELLS = 2**25  # of 8 bytes. That is about four times the entries of the text in an 80 GB card's cache.
LARGEST_VOCABULARY = 2**kernels.TOKEN_BITS.value
_LAST_STAMP = 2**kernels.STAMP_BITS.value - 1


class Scopes(NamedTuple):
    """Hashes, which are equal for rows that may draft from each other in that scope."""

    own: int
    prompt: int
    salt: int


class NgramTable:
    """`token_ids` has a row of text for each slot, and `lengths` says how much of it there is. Others write both."""

    def __init__(self, token_ids: torch.Tensor, lengths: torch.Tensor, cells: int = CELLS) -> None:
        self._text = token_ids, token_ids.stride(0), lengths
        self._table = lengths.new_zeros(cells, dtype=torch.int64)
        self._rows = lengths.new_zeros(len(lengths), kernels.COLUMNS.value, dtype=torch.int64)
        self._new_rows: dict[int, list[int]] = {}
        self._stamp = 0
        self.drafts = lengths.new_zeros(len(lengths), MOST_DRAFTS, dtype=torch.int64)

    def begin_row(self, slot: int, scopes: Scopes, prompt_length: int) -> None:
        """Another row has this slot from now on."""
        self._new_rows[slot] = [*scopes, prompt_length, 0]

    def clear(self) -> None:
        """Forget all text. The rows that are running are entered again."""
        self._table.zero_()
        self._rows[:, kernels.INDEXED.value] = 0
        self._stamp = 0

    def draft(self, slots: torch.Tensor, sampled_counts: torch.Tensor) -> torch.Tensor:
        """Enter the new text of the rows in these slots, and then draft for each of them."""
        self._send_new_rows()
        if self._stamp == _LAST_STAMP:
            self.clear()
        self._stamp += 1
        grid, cells = (len(slots),), len(self._table)
        kernels.index_new_tokens[grid](
            self._table, self._rows, slots, sampled_counts, *self._text, self._stamp, CELLS=cells, STRIDE=32
        )
        kernels.draft[grid](
            self.drafts, self._table, self._rows, slots, *self._text, CELLS=cells, DRAFTS=MOST_DRAFTS, num_warps=1
        )
        return self.drafts[: len(slots)]

    def _send_new_rows(self) -> None:
        if self._new_rows:
            values = [[slot, *row] for slot, row in self._new_rows.items()]
            sent = torch.tensor(values, pin_memory=self._rows.is_cuda).to(self._rows.device, non_blocking=True)
            self._rows.index_copy_(0, sent[:, 0], sent[:, 1:])
            self._new_rows.clear()
