"""Has each shared prefix computed once, on a model whose cache does not keep every token.

vLLM finds a branch only after two rows have computed the prefix before it. But the rows that wait in its scheduler
show their branches before the first one runs, by whatever way they came in.
"""

import time
from typing import Any

from .. import versions
from . import scored_prefixes
from .branches import WORTH_A_GUESS, Branches
from .cache_layout import FULL_KINDS, Group
from .held_contexts import HeldContexts
from .kept_states import KeptStates
from .kept_windows import KeptWindows

# An idle engine waits this long for the siblings of a long prompt, unless so many rows have come.
_GATHER_S, _GATHER_ROWS, _LONG_PROMPT = 0.02, 16, 256
_MOST_AWAITED = 32  # prefixes that are guarded from eviction, which costs time in every step


class SharedPrefixes:
    """The scheduler tells it of each row and each step. It hears from the cache when a row's tokens are scheduled."""

    def __init__(self, cache: Any, groups: list[Group], unit: int, *, may_cut_prompts: bool) -> None:
        self._cache, self._unit = cache, unit
        self._hashes_a_unit = unit // cache.block_pool.hash_block_size
        self._branches = Branches(unit)
        managers = list(zip(cache.coordinator.single_type_managers, groups, strict=True))
        windowed = [(manager, group.window) for manager, group in managers if group.window]
        # A few models have windows that other rows may not read, or not within the step that writes them.
        windowed = [pair for pair in windowed if versions.shares_its_window(pair[0])]
        self._windows = KeptWindows(windowed) if windowed else None
        full = [manager for manager, group in managers if group.kind in FULL_KINDS]
        recurrent = [manager for manager, group in managers if group.is_recurrent and may_cut_prompts]
        block_size = cache.coordinator.scheduler_block_size
        self._states = KeptStates(self._branches, unit, block_size, full) if recurrent else None
        for manager in recurrent:
            versions.hold_one_state_a_row(manager)
        self.held = HeldContexts(cache, [number for number, group in enumerate(groups) if group.drops_tokens])
        self._own_texts: dict[str, bytes] = {}  # for a row with a long text of its own, the prefix that ends with it
        self._awaited: dict[bytes, tuple[list[bytes], int]] = {}  # a row's hashes, and the length of the prefix
        self._gather_until = 0.0
        self._cache_blocks = cache.coordinator.cache_blocks
        cache.coordinator.cache_blocks = self._cache_more_blocks

    def add(self, request: Any, *, was_idle: bool) -> None:
        """A row has come."""
        hashes = self._hashes(request)[: scored_prefixes.most_cached_tokens(request) // self._unit]
        self._branches.add(request, hashes)
        self.held.note_arrival(hashes, was_idle=was_idle)
        if was_idle and len(hashes) * self._unit >= _LONG_PROMPT:
            self._gather_until = time.monotonic() + _GATHER_S

    def is_gathering(self, rows: int) -> bool:
        """Whether an idle engine that has so many rows should start none yet, because siblings may be on their way."""
        return rows < _GATHER_ROWS and time.monotonic() < self._gather_until

    def begin_step(self) -> int:
        """Move the prefixes that rows wait for to the end of the line for eviction. Returns their free blocks' number.

        No running row holds a state or a whole window that it has started from, so a crowded cache would lose them.
        """
        if self._states:
            self._states.coming.clear()
        self.held.begin_step()
        awaited = [each for each in self._awaited.items() if self._branches.is_awaited(each[0])]
        self._awaited = dict(awaited[-_MOST_AWAITED:])
        free: dict[int, Any] = {}
        for hashes, tokens in self._awaited.values():
            for blocks in self._cache.coordinator.find_longest_cache_hit(hashes, tokens)[0]:
                free |= {block.block_id: block for block in reversed(blocks) if not (block.ref_cnt or block.is_null)}
        if free:
            self._cache.block_pool.touch(list(free.values()))
            self._cache.block_pool.free_blocks(free.values())
        return len(free)

    def tokens_to_wait_for(self, request: Any) -> int:
        """The length of a prefix whose state a running row is about to leave for this one, or 0 if it may start."""
        if not self._states or request.num_computed_tokens:
            return 0
        blocks, cached_tokens, *_ = self._cache.get_computed_blocks(request)
        hashes, coming = self._hashes(request), self._states.coming
        for place in range(scored_prefixes.most_cached_tokens(request) // self._unit, cached_tokens // self._unit, -1):
            if place <= len(hashes) and hashes[place - 1] in coming:
                return place * self._unit
        is_unwritten = cached_tokens and versions.is_written_in_this_step(self._cache, blocks, cached_tokens)
        return int(cached_tokens) if is_unwritten else 0

    def before_chunk(self, request: Any, computed_tokens: int) -> None:
        """vLLM is about to choose where the next chunk of a hybrid model's prompt ends."""
        if self._states:
            self._states.name_next_stop(request, self._hashes(request), computed_tokens)

    def started(self, request: Any, cached_tokens: int) -> None:
        """A row has got its first blocks."""
        self._branches.remove(request.request_id)
        self._note_if_awaited(request, cached_tokens)
        hashes = self._hashes(request)
        guess = min(len(hashes), self._branches.of_next_call(request))
        if guess * self._unit - cached_tokens >= WORTH_A_GUESS and not self._branches.is_awaited(hashes[guess - 1]):
            self._own_texts[request.request_id] = hashes[guess - 1]
        self.held.hold_once_read(request, {cached_tokens, guess * self._unit, len(hashes) * self._unit})

    def preempted(self, request: Any) -> None:
        """Call it while the row still has its blocks."""
        self.held.release(request)
        if self._states:
            self._states.forget(request.request_id)

    def ended(self, request: Any) -> None:
        """Call it while the row still has its blocks. A chat's next turn starts from the window at its answer's end."""
        self._branches.remove(request.request_id)
        self.held.release(request)
        if prefix := self._own_texts.pop(request.request_id, None):
            self.held.note_end_of_text(prefix)
        if self._states:
            self._states.forget(request.request_id)
        if self._windows:
            self._windows.keep(request, request.num_tokens - self._unit, request.num_tokens)

    def _cache_more_blocks(self, request: Any, cached_tokens: int) -> None:
        """So many of the row's tokens have been scheduled, and vLLM gives hashes to their blocks."""
        if self._states and cached_tokens > request.num_prompt_tokens:
            self._states.name_last_block(request, cached_tokens)
        self._cache_blocks(request, cached_tokens)
        if self._states:
            self._states.keep_attention(request, cached_tokens)
        if request.num_computed_tokens < request.num_prompt_tokens:
            self._keep_branches(request, cached_tokens)

    def _keep_branches(self, request: Any, cached_tokens: int) -> None:
        """For the chunk of the prompt that was just scheduled."""
        done = request.num_computed_tokens // self._unit
        for place in self._branches.of_waiting_rows(request.request_id, self._hashes(request), done):
            if (tokens := place * self._unit) <= cached_tokens:
                self._note_if_awaited(request, tokens)
                if self._windows:
                    self._windows.keep(request, tokens, tokens)
        if self._windows:
            guess = self._branches.of_next_call(request) * self._unit
            if guess <= cached_tokens:
                self._windows.keep(request, guess, request.num_prompt_tokens)

    def _note_if_awaited(self, request: Any, tokens: int) -> None:
        if tokens >= self._unit:
            prefix = request.block_hashes[tokens // self._unit * self._hashes_a_unit - 1]
            self._awaited.pop(prefix, None)  # The latest stand last.
            self._awaited[prefix] = request.block_hashes, tokens

    def _hashes(self, request: Any) -> list[bytes]:
        """One for each whole match unit before the prompt's last token, which every row computes for itself."""
        units = (request.num_prompt_tokens - 1) // self._unit if scored_prefixes.most_cached_tokens(request) else 0
        step = self._hashes_a_unit
        return list(request.block_hashes[step - 1 : units * step : step])
