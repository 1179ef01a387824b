"""vLLM's scheduler as an engine's core would make it on an H100, and a stand-in for the model that it schedules.

The cache's groups and blocks are planned by vLLM, from the model's own layers on torch's meta device.
"""

import random
from collections import deque
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import count, takewhile
from unittest import mock

import torch
from vllm import SamplingParams
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.utils.hashing import sha256
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.utils import resolve_kv_cache_layout
from vllm.v1.core import kv_cache_planning, kv_cache_utils
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs

from tests.newest.contents import Contents
from tests.newest.starts import in_the_core, set_up

CACHE_BYTES = 50 * 2**30


class _Kernels:
    """Layers look their kernels up as they are made."""

    def __getattr__(self, name):
        return mock.Mock()


class _Stream:
    def __init__(self, *args, **kwargs):
        pass


@contextmanager
def one_rank_without_a_device():
    ranks = {"world_size": 1, "rank": 0, "rank_in_group": 0, "is_first_rank": True, "is_last_rank": True}
    group = mock.Mock(**ranks, **{"device_group.size.return_value": 1, "device_group.rank.return_value": 0})
    groups = dict.fromkeys(("_WORLD", "_TP", "_PP", "_DP", "_EP", "_DCP", "_PCP"), group)
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(parallel_state, **groups))
        stack.enter_context(
            mock.patch.multiple(torch.cuda, Stream=_Stream, Event=_Stream, current_device=lambda: "meta")
        )
        stack.enter_context(mock.patch.object(torch.ops, "_C", _Kernels()))
        stack.enter_context(torch.device("meta"))
        yield


class Plan:
    """An engine's configuration once its model is loaded, and the cache that vLLM plans for it."""

    def __init__(self, model, options={}, cache_bytes=CACHE_BYTES, **spec):  # noqa: B006
        self.config = config = in_the_core(set_up(model, options, **spec).config)
        config.compilation_config.mode = 0
        with set_current_vllm_config(config):
            with one_rank_without_a_device(), set_default_torch_dtype(config.model_config.dtype):
                initialize_model(config)
            current_platform.update_block_size_for_backend(config)
            layers = get_kv_cache_layer_configs(config)
        self.layers = config.compilation_config.static_forward_context
        resolve_kv_cache_layout(config, [["LBNHC"]], list(layers.values()))
        groups = kv_cache_planning.get_global_kv_cache_groups(config, [layers])
        self.cache, _ = kv_cache_planning.plan_kv_cache(config, [layers], [cache_bytes], groups)
        config.cache_config.num_gpu_blocks = self.cache.num_blocks
        config.validate_block_size()
        self.block_size, self.unit = kv_cache_utils.resolve_kv_cache_block_sizes(self.cache, config)


class Core:
    """It schedules each step before the last one's tokens are known, as an engine does by default."""

    def __init__(self, plan, blocks=None, *, checks_contents=True, acceptance=0.0):
        config, cache = plan.config, replace(plan.cache, num_blocks=blocks or plan.cache.num_blocks)
        grammars = StructuredOutputManager(config)
        kind = config.scheduler_config.get_scheduler_cls()
        self.scheduler = kind(config, cache, grammars, plan.block_size, plan.unit)
        kv_cache_utils.init_none_hash(sha256)
        self._hasher = kv_cache_utils.get_request_block_hasher(plan.unit, sha256, config.num_hash_lookahead_tokens)
        self._contents = Contents(self.scheduler) if checks_contents else None
        self._under_way, self._most_under_way = deque(), config.max_concurrent_batches
        self._numbers, self._random = count(), random.Random(0)
        self.acceptance = acceptance  # the chance of each draft, if those before it were accepted
        self.rows, self.steps, self.prompt_tokens = [], 0, 0

    def add(self, prompt, max_tokens=1, samples=1, cache_salt=None, priority=0, **params):
        """Returns the request of its first sample."""
        number, params = next(self._numbers), SamplingParams(max_tokens=max_tokens, ignore_eos=True, **params)
        for sample in range(samples):
            hashing = {"cache_salt": cache_salt, "block_hasher": self._hasher}
            self.rows.append(Request(f"{sample}_{number}", list(prompt), params, None, priority=priority, **hashing))
            self.scheduler.add_request(self.rows[-1])
        return self.rows[-samples]

    def abort(self, row):
        self.scheduler.finish_requests(row.request_id, RequestStatus.FINISHED_ABORTED)

    def run(self):
        """Until every row has ended."""
        while self.scheduler.has_unfinished_requests() or self._under_way:
            has_outputs = bool(self._under_way)
            assert self.step().num_scheduled_tokens or has_outputs, "no row can go on"

    def step(self):
        """Returns what vLLM has scheduled."""
        scheduled = self.scheduler.schedule()
        names = list(scheduled.num_scheduled_tokens)
        rows = [self.scheduler.requests[name] for name in names]
        drafts = scheduled.scheduled_spec_decode_tokens
        tokens = [[] if row.is_prefill_chunk else self._sample(drafts.get(row.request_id, ())) for row in rows]
        output = ModelRunnerOutput(req_ids=names, sampled_token_ids=tokens)
        if rows:
            self.steps += 1
            self._under_way.append((scheduled, output))
        for row in rows:
            start = row.num_computed_tokens - scheduled.num_scheduled_tokens[row.request_id]
            self.prompt_tokens += max(0, min(row.num_computed_tokens, row.num_prompt_tokens) - start)
        if self._contents:
            self._contents.run(scheduled, output)
        if len(self._under_way) >= (self._most_under_way if rows else 1):
            self.scheduler.update_from_output(*self._under_way.popleft())
        return scheduled

    def _sample(self, drafts):
        accepted = list(takewhile(lambda _: self._random.random() < self.acceptance, drafts))
        return [self._random.randrange(100, 49_000) for _ in range(1 + len(accepted))]

    @property
    def preemptions(self):
        return sum(row.num_preemptions for row in self.rows)
