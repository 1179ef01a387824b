"""Three ways to admit rows to the cache, in vLLM's real scheduler with a simulated GPU.

A step costs what it does in the simulated engine, with shared blocks read once. It needs vLLM, and no GPU.
"""

import argparse
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from vllm import SamplingParams
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig, KVCacheGroupSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from promptmill.worker.engines.sim.batching import BLOCK_TOKENS, CACHE_READ_S, STEP_S, TOKEN_S
from promptmill.worker.engines.vllm.scheduling.admission import AdmittingScheduler

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # only its configuration is read
CONTEXT, CACHE_TOKENS, STOP = 8192, 417_904, 0
POLICIES = {"vLLM's": (Scheduler, 0.0), "Watermark of 0.05": (Scheduler, 0.05), "Forecast": (AdmittingScheduler, 0.0)}


class Workload(NamedTuple):
    requests: int
    shared_tokens: int
    own_tokens: int
    samples: int
    max_tokens: int | None
    length: Callable[[random.Random], float]  # after which a sample stops by itself


WORKLOADS = {
    "judge": Workload(2000, 2000, 300, 1, 200, lambda rng: CONTEXT),
    "samples": Workload(64, 0, 4000, 16, 400, lambda rng: CONTEXT),
    "samples-uneven": Workload(128, 0, 4000, 16, 2000, lambda rng: rng.lognormvariate(5.9, 0.5)),
    "uncapped": Workload(400, 0, 500, 4, None, lambda rng: rng.expovariate(1 / 400)),
    "uncapped-long": Workload(150, 0, 100, 8, None, lambda rng: rng.lognormvariate(7.4, 0.6)),
    "short-under-a-high-cap": Workload(4000, 0, 400, 1, 4000, lambda rng: rng.lognormvariate(4, 0.5)),
    "chat": Workload(1000, 0, 1000, 1, 1000, lambda rng: rng.lognormvariate(5.2, 0.7)),
}


def make_scheduler(kind: type, watermark: float, cache_tokens: int) -> Any:
    limits = {"max_model_len": CONTEXT, "max_num_seqs": 1024, "max_num_batched_tokens": 16_384}
    config = EngineArgs(MODEL, watermark=watermark, async_scheduling=False, **limits).create_engine_config()
    config.cache_config.block_size, config.cache_config.num_gpu_blocks = BLOCK_TOKENS, cache_tokens // BLOCK_TOKENS
    spec = FullAttentionSpec(block_size=BLOCK_TOKENS, num_kv_heads=1, head_size=1, dtype=torch.float32)
    cache = KVCacheConfig(cache_tokens // BLOCK_TOKENS, [], [KVCacheGroupSpec(["layer"], spec)])
    return kind(config, cache, StructuredOutputManager(config), BLOCK_TOKENS)


def simulate(scheduler: Any, workload: Workload) -> tuple[float, int]:
    """The seconds that the workload takes, and how often a row is preempted."""
    rng, lengths, rows = random.Random(0), {}, []
    init_none_hash(sha256)
    hasher = get_request_block_hasher(BLOCK_TOKENS, sha256)
    for number in range(workload.requests):
        own_tokens = round(workload.own_tokens * rng.uniform(0.7, 1.3))
        prompt = [1] * workload.shared_tokens + [2 + number] * own_tokens
        params = SamplingParams(max_tokens=workload.max_tokens or CONTEXT - len(prompt), stop_token_ids=[STOP])
        for sample in range(workload.samples):
            rows.append(Request(f"{sample}_{number}", prompt, params, None, block_hasher=hasher))
            lengths[rows[-1].request_id] = workload.length(rng)
            scheduler.add_request(rows[-1])

    def next_token(row: Any) -> list[int]:
        if row.num_computed_tokens < row.num_tokens:
            return []
        return [STOP if row.num_output_tokens >= lengths[row.request_id] else rng.randrange(1, 50_000)]

    seconds, cache = 0.0, scheduler.kv_cache_manager
    while scheduler.has_unfinished_requests():
        step = scheduler.schedule()
        read_tokens = cache.usage * scheduler.kv_cache_config.num_blocks * BLOCK_TOKENS
        seconds += STEP_S + step.total_num_scheduled_tokens * TOKEN_S + read_tokens * CACHE_READ_S
        ids = list(step.num_scheduled_tokens)
        tokens = [next_token(scheduler.requests[each]) for each in ids]
        scheduler.update_from_output(step, ModelRunnerOutput(ids, {each: n for n, each in enumerate(ids)}, tokens))
    return seconds, sum(row.num_preemptions for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=f"among {', '.join(WORKLOADS)}")
    names = parser.parse_args().workloads
    print(f"| Workload | {' | '.join(POLICIES)} |\n|---{'|---' * len(POLICIES)}|")
    for name in names:
        results = (simulate(make_scheduler(*policy, CACHE_TOKENS), WORKLOADS[name]) for policy in POLICIES.values())
        print(f"| `{name}` |", *(f"{seconds:.1f} s ({preempted:,}) |" for seconds, preempted in results), flush=True)


if __name__ == "__main__":
    main()
