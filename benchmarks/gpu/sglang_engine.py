"""SGLang's offline engine as a system under test. It is written for SGLang 0.5.23."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from .calls import Options, Runner, sampling
from .stopwatch import Stopwatch, Timing
from .workloads import Item, in_best_order, primers_of

TUNED = {
    # With over 128 rows waiting, SGLang takes them in the order that they came in, so they are sorted too.
    "schedule_policy": "lpm",
    "cuda_graph_max_bs_decode": 1024,  # as for `expert`
    "mem_fraction_static": 0.85,  # For those graphs, its own estimate would take too much from the cache.
}
# SGLang's share leaves out the activations and the graphs, which vLLM's includes. So its cache is a little larger.
VLLMS_NAMES = {"max_model_len": "context_length", "gpu_memory_utilization": "mem_fraction_static"}
ONLY_IN_VLLM = ("gdn_prefill_backend",)
FLUSH_TRIES = 100


@contextmanager
def sglang(model: str, options: Options) -> Iterator[dict[str, Runner]]:
    from sglang import Engine

    with Engine(**server_arguments(model, options)) as engine:
        yield {
            "": lambda items: time_generate(engine, in_best_order(items)),
            "primed": lambda items: time_generate(engine, in_best_order(items), primers_of(items)),
        }


def server_arguments(model: str, options: Options) -> Options:
    """`options` may have vLLM's names, so that one command can give them to every system."""
    given = {VLLMS_NAMES.get(name, name): value for name, value in options.items() if name not in ONLY_IN_VLLM}
    return {"model_path": model, "log_level": "info", **TUNED, **given}


def time_generate(engine: Any, items: list[Item], primers: Sequence[list[int]] = ()) -> Timing:
    request = request_of(items)
    flush(engine)
    with Stopwatch() as watch:
        if primers:
            engine.generate(input_ids=list(primers), sampling_params={"max_new_tokens": 1})
        outputs = engine.generate(**request)
    made, cached, read = (
        sum(output["meta_info"][name] for output in outputs)
        for name in ("completion_tokens", "cached_tokens", "prompt_tokens")
    )
    return Timing(watch, made, cached / read)


def request_of(items: list[Item]) -> Options:
    """The arguments of `generate`. Each sample is a row, since with `n` SGLang computes the prompts one by one."""
    first = items[0]
    if isinstance(first.prompt, list) or first.params or first.is_pipeline or first.choices or first.is_embedded:
        raise SystemExit("sglang takes only the workloads that generate from plain text or token ids")
    items = [item._replace(samples=1) for item in items for _ in range(item.samples)]
    params = [sampling(item) for item in items]
    for each in params:
        each["max_new_tokens"] = each.pop("max_tokens")
    if isinstance(first.prompt, str):
        return {"prompt": [item.prompt for item in items], "sampling_params": params}
    return {"input_ids": [list(item.prompt) for item in items], "sampling_params": params}


def flush(engine: Any) -> None:
    """SGLang refuses until its scheduler is idle, which may be a step after the last answer."""
    for _ in range(FLUSH_TRIES):
        if engine.flush_cache().success:
            return
        time.sleep(0.05)
    raise SystemExit("SGLang did not empty its cache")
