"""vLLM's `LLM` and promptmill as systems under test. Each yields its ways to run a workload, by their names."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from .calls import Options, Runner, flags, time_call, time_profiled
from .stopwatch import Timing
from .workloads import Item, in_best_order, primers_of


@contextmanager
def llm(model: str, options: Options) -> Iterator[dict[str, Runner]]:
    from vllm import LLM

    engine = LLM(model, **options)
    yield {
        "": partial(time_call, engine),
        "sorted": lambda items: time_call(engine, sorted(items, key=lambda item: item.text)),
        "profiled": partial(time_profiled, engine),
    }


@contextmanager
def expert(model: str, options: Options) -> Iterator[dict[str, Runner]]:
    """`LLM` with the best options that we know, and sorted rows."""
    from vllm import LLM

    engine = LLM(model, **experts_options(model) | options)
    yield {
        "": lambda items: time_call(engine, in_best_order(items)),
        "primed": lambda items: time_call(engine, in_best_order(items), primers_of(items)),
    }


def experts_options(model: str) -> Options:
    """Graphs for full batches. A hybrid model also shares parts of its blocks, and writes its states less often."""
    from vllm import EngineArgs
    from vllm.platforms import current_platform

    config, options = EngineArgs(model=model).create_model_config(), {}
    if config.is_hybrid:
        options |= {"prefix_match_unit": 64, "enable_mamba_shared_prefix_checkpoint": True}
    if current_platform.is_cuda():
        options["use_replayssm"] = config.supports_replayssm
        options["compilation_config"] = {"max_decode_cudagraph_capture_requests": 1024}
    return options


@contextmanager
def state_folder() -> Iterator[Path]:
    """A pool's logs are printed at the end, so that they stand beside those of the other systems."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            yield Path(folder)
        finally:
            for log in sorted(Path(folder).glob("logs/*")):
                print(f"--- {log.name}", log.read_text(errors="replace"), sep="\n")


@contextmanager
def pool(model: str, options: Options) -> Iterator[dict[str, Runner]]:
    from promptmill import Pool

    from .ways import ways_in

    options = dict(options)
    if acceptance := options.pop("acceptance", None):
        options["worker_extension_cls"] = f"{__package__}.stated_acceptance.StatedAcceptance"
    with state_folder() as state, Pool(model, state, **options) as engine, ways_in(engine) as others:
        if acceptance:
            engine.collective_rpc("accept_by_chance", args=(acceptance,))
        print("Drafts:", engine.model_info()["speculation"] or engine.model_info()["speculation_reason"])
        print("Shared attention:", engine.model_info()["shared_attention_reason"] or "on")
        [first] = [worker["pid"] for worker in engine.status()["workers"] if worker["rank"] == 0]

        def run_when_settled(run: Runner, items: list[Item]) -> Timing:
            """No job waits for side workers, but a figure for warm engines does."""
            while len(items) > 10 and engine._launch.supervisor.is_starting:
                time.sleep(0.1)
            engine.reset_prefix_cache()  # The rows of a file take no salt.
            timing = run(items)
            if first not in [worker["pid"] for worker in engine.status()["workers"]]:
                raise SystemExit("the engine was restarted, so its time means nothing")
            return timing

        def with_every_draft_rejected(items: list[Item]) -> Timing:
            engine.collective_rpc("accept_by_chance", args=([0.0] * len(acceptance),))
            timing = time_call(engine, items)
            engine.collective_rpc("accept_by_chance", args=(acceptance,))
            return timing

        runners = {"": partial(time_call, engine), "profiled": partial(time_profiled, engine), **others}
        runners |= {"rejected": with_every_draft_rejected} if acceptance else {}
        yield {way: partial(run_when_settled, run) for way, run in runners.items()}


@contextmanager
def run(model: str, options: Options) -> Iterator[dict[str, Runner]]:
    """`promptmill run` with engines of its own."""
    from .ways import time_run_command

    with state_folder() as state:
        yield {"first": lambda items: time_run_command(items, "--model", model, "--state", str(state), *flags(options))}
