"""vLLM's scheduler, which here starts a waiting row only if the cache will still hold it as it grows.

On a windowed or hybrid model it also has `SharedPrefixes` decide what the cache keeps, and which rows wait for that.
vLLM imports these classes by name, in the core's process.
"""

import math
from bisect import bisect_left
from itertools import takewhile
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.request import RequestStatus

from .. import speculation, versions
from .cache_layout import Group, Layout
from .forecast import HORIZON, Forecast, Lengths, Row
from .quiet_steps import skip_bookkeeping
from .scored_prefixes import limit_cache_hits, take_at_most
from .shared_prefixes import SharedPrefixes
from .urgent_rows import URGENT, UrgentRowsScheduler

GROUP_SHARE = 8  # no request waits for more than this part of the cache, for the sake of starting all its samples


def choose(config: Any) -> None:
    """Give the engine this scheduler, unless the user has said how rows are to be admitted."""
    scheduling = config.scheduler_config
    if suits(config):
        kind = AdmittingAsyncScheduler if scheduling.async_scheduling else AdmittingScheduler
        scheduling.scheduler_cls = f"{__name__}.{kind.__name__}"


def suits(config: Any) -> bool:
    """Whether `choose` would give the engine this scheduler."""
    scheduling = config.scheduler_config
    is_users = scheduling.scheduler_cls or scheduling.watermark or scheduling.policy != "fcfs"
    return not (is_users or config.kv_transfer_config or config.model_config.runner_type != "generate")


def is_chosen(config: Any) -> bool:
    """Whether the engine has this scheduler."""
    return str(config.scheduler_config.scheduler_cls).startswith(__name__) or speculation.is_ours(config)


def may_cut_prompts(config: Any) -> bool:
    """Whether a chunk of a prompt may end at any token. If not, a row that had to stop there would never go on."""
    scheduling = config.scheduler_config
    return bool(scheduling.enable_chunked_prefill and not scheduling.disable_chunked_mm_input)


class AdmittingScheduler(UrgentRowsScheduler):
    """It answers for the cache when vLLM asks for a waiting row's blocks. A refusal ends that step's admissions."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        cache = self.kv_cache_manager
        managers = cache.coordinator.single_type_managers
        kinds = zip(cache.kv_cache_event_metadata, managers, strict=True)
        groups = [Group(kind, manager.block_size, window) for (kind, window), manager in kinds]
        self._layout = Layout(groups, max((getattr(each, "num_speculative_blocks", 0) for each in managers), default=0))
        self._lengths = Lengths(self.max_model_len)
        self._forecast: Forecast | None = None
        self._most_growth = 0  # in blocks
        self._passed_over: list[Row] = []  # the rows of this step that wait for a state, and are not yet forecast
        self._awaited_blocks = 0  # the free blocks that hold prefixes of waiting rows
        self._prefixes = self._shared_prefixes(groups)
        # Which blocks rows share is read from a group that keeps every token. Without one there is no forecast.
        is_new = versions.keeps_named_branches(self.vllm_config)
        is_known = self._layout.is_understood and (len(groups) == 1 or is_new)
        self._full = next((each for each in managers if is_known and type(each) is FullAttentionManager), None)
        limit_cache_hits(cache)
        has_short_steps = speculation.is_ours(self.vllm_config) or not self.num_spec_tokens
        if is_new and self._layout.is_understood and has_short_steps:
            skip_bookkeeping(cache, math.gcd(*(group.block_size for group in groups)), self.num_lookahead_tokens)
        self._allocate = cache.allocate_slots
        cache.allocate_slots = self._allocate_if_admitted

    def _shared_prefixes(self, groups: list[Group]) -> SharedPrefixes | None:
        """A cache that keeps every token shares prefixes without our help."""
        cache = self.kv_cache_manager
        drops_tokens = any(group.drops_tokens for group in groups)
        if not (drops_tokens and cache.enable_caching and versions.keeps_named_branches(self.vllm_config)):
            return None
        unit = self.hash_block_size if versions.stop_inside_blocks(self) else self.block_size
        return SharedPrefixes(cache, groups, unit, may_cut_prompts=may_cut_prompts(self.vllm_config))

    def add_request(self, request: Any) -> None:
        """An engine that was idle is probably starting another job, whose answers have other lengths."""
        if self._prefixes:
            self._prefixes.add(request, was_idle=not self.requests)
        if not self.requests:
            self._lengths, self._most_growth = Lengths(self.max_model_len), 0
        self._most_growth = max(self._most_growth, self._layout.most_blocks(min(HORIZON, request.max_tokens)))
        super().add_request(request)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        """Each step makes its own forecast, if it needs one."""
        self._forecast, self._passed_over = None, []
        if self._prefixes:
            self._awaited_blocks = self._prefixes.begin_step()
        return super().schedule(*args, **kwargs)

    def _handle_blocked_waiting_request(self, request: Any) -> bool:
        """vLLM passes over a row for which this is false. So other families start while one waits for its state."""
        if not super()._handle_blocked_waiting_request(request):
            return False
        if self._prefixes and (shared := self._prefixes.tokens_to_wait_for(request)):
            self._passed_over.append(self._new_row(request, shared, shared))
            return False
        return True

    def _mamba_block_aligned_split(self, request: Any, new_tokens: int, cached_tokens: int = 0, *args: Any) -> Any:
        computed_tokens = request.num_computed_tokens + cached_tokens
        if self._prefixes and request.num_computed_tokens < request.num_prompt_tokens:
            if request.num_preemptions:
                # A stop inside a block takes one block more, for want of which the row may have been preempted.
                request.shared_prefix_boundary = 0
            else:
                self._prefixes.before_chunk(request, computed_tokens)
        return super()._mamba_block_aligned_split(request, new_tokens, cached_tokens, *args)

    def _preempt_request(self, request: Any, *args: Any, **kwargs: Any) -> None:
        if self._prefixes:
            self._prefixes.preempted(request)
        super()._preempt_request(request, *args, **kwargs)

    def _free_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        by_itself = request.status == RequestStatus.FINISHED_STOPPED
        self._lengths.note_end(request.num_output_tokens, by_itself=by_itself)
        if self._prefixes:
            self._prefixes.ended(request)
        return super()._free_request(request, *args, **kwargs)

    def _allocate_if_admitted(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        if request.status == RequestStatus.RUNNING:
            blocks = self._allocate(request, *args, **kwargs)
            while blocks is None and self._prefixes and self._prefixes.held.release_latest():
                blocks = self._allocate(request, *args, **kwargs)
            return blocks
        cached_tokens = kwargs.get("num_new_computed_tokens", 0)
        if not self._admits(request, kwargs.get("new_computed_blocks"), cached_tokens):
            return None
        blocks = self._allocate(request, *args, **kwargs)
        if self._prefixes and blocks is not None:
            self._prefixes.started(request, cached_tokens)
        if blocks is None and not self.running and cached_tokens % self.block_size:
            # A hit inside a block needs a copy of it, which a cache for barely one context will never have room for.
            take_at_most(request, cached_tokens - cached_tokens % self.block_size)
        return blocks

    def _admits(self, request: Any, cached: Any, cached_tokens: int) -> bool:
        if request.priority == URGENT:
            return self._admit_urgent(request, cached_tokens)
        if self._urgent and not self._admits_beside_urgent(request, cached_tokens):
            return False
        if not self.running:
            return not (self._prefixes and self._prefixes.is_gathering(len(self.requests)))
        if self._full is None:
            return True
        group_share = self.kv_cache_config.num_blocks // GROUP_SHARE
        if self._forecast is None:
            free_blocks = self.kv_cache_manager.block_pool.get_num_free_blocks() - self._awaited_blocks
            # Most jobs never come near the limit, and should not pay for a forecast.
            rows = len(self.running) + len(self._passed_over) + 1
            if self._layout.most_blocks(request.num_tokens) + rows * self._most_growth + group_share <= free_blocks:
                return True
            self._forecast = self._forecast_of_running_rows(free_blocks)
        if self._passed_over:
            self._forecast.reserve(self._passed_over)
            self._passed_over = []
        shared = self._shared_tokens(cached.blocks[self._full.kv_cache_group_id] if cached else [], holders=1)
        siblings = min(self._waiting_siblings(request), group_share // self._most_growth)
        return self._forecast.admit(self._new_row(request, min(shared, cached_tokens), cached_tokens), siblings)

    def _forecast_of_running_rows(self, free_blocks: int) -> Forecast:
        assert self._full
        rows = []
        for each in self.running:
            blocks = self._full.req_to_blocks[each.request_id]
            shared = self._shared_tokens(blocks, holders=2)
            rows.append(Row(each.num_output_tokens, each.max_tokens, each.num_prompt_tokens, shared))
            # The forecast takes a row to have the blocks for all its prompt, which it gets only chunk by chunk.
            if (unread := each.num_prompt_tokens - len(blocks) * self._full.block_size) > 0:
                free_blocks -= self._layout.most_blocks(unread)
        return Forecast(self._layout, self._lengths, rows, free_blocks)

    def _new_row(self, request: Any, shared: int, cached_tokens: int) -> Row:
        # Two steps may be under way, and a window lets go of what earlier ones have read.
        unread = min(request.num_tokens - cached_tokens, 2 * self.max_num_scheduled_tokens)
        return Row(request.num_output_tokens, request.max_tokens, request.num_prompt_tokens, shared, unread)

    def _shared_tokens(self, blocks: Any, holders: int) -> int:
        """Blocks with at least so many `holders` are others' too, so they cost this row nothing."""
        assert self._full
        return int(bisect_left(blocks, True, key=lambda block: block.ref_cnt < holders) * self._full.block_size)

    def _waiting_siblings(self, request: Any) -> int:
        """vLLM names the samples of a request `0_ID`, `1_ID` and so on, and queues them one after the other."""
        number, _, parent = request.request_id.partition("_")
        if number != "0":
            return 0
        family = takewhile(lambda each: each.request_id.partition("_")[2] == parent, self.waiting)
        return sum(each is not request for each in family)


class AdmittingAsyncScheduler(AdmittingScheduler, AsyncScheduler):  # type: ignore[misc]
    """The same, for an engine that schedules a step while the one before it runs."""
