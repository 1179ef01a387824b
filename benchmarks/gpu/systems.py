"""The systems under test. Each runs in a process of its own, and times the workloads that it is given."""

import json
import subprocess
import sys
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from . import pipelines
from .stopwatch import Stopwatch
from .workloads import Item

Options = dict[str, Any]


class Timing(NamedTuple):
    watch: Stopwatch
    output_tokens: int
    cached_share: float | None
    rows_by_engine: list[int] | None = None


Runner = Callable[[list[Item]], Timing]


def sampling(item: Item) -> dict[str, Any]:
    """The weights may be noise, so each answer's length is fixed, unless the item has stop tokens."""
    return {"temperature": 1.0, "ignore_eos": True, "max_tokens": item.output_tokens, "n": item.samples, **item.params}


def flags(options: Options) -> list[str]:
    return [f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}") for name, value in options.items()]


def time_call(engine: Any, params_type: Any, items: list[Item], primers: Sequence[list[int]] = ()) -> Timing:
    """`vllm.LLM` and `Pool` take the same calls, but only a pool runs a pipeline as one. `primers` run first."""
    if items[0].choices:
        return time_choices(engine, params_type, items)
    params = [params_type(**sampling(item)) for item in items]
    # A fresh start for each prompt's cache, on any number of engines.
    salt = uuid.uuid4().hex[:8]
    if isinstance(items[0].prompt, tuple):
        call, prompts = engine.generate, [{"prompt_token_ids": list(item.prompt), "cache_salt": salt} for item in items]
    elif isinstance(items[0].prompt, str):
        call, prompts = engine.generate, [{"prompt": item.prompt, "cache_salt": salt} for item in items]
    else:
        call, prompts = engine.chat, [[{"role": "system", "content": salt}, *item.prompt] for item in items]
    with Stopwatch() as watch:
        if primers:
            call(
                [{"prompt_token_ids": each, "cache_salt": salt} for each in primers],
                params_type(max_tokens=1),
                use_tqdm=False,
            )
        if not (items[0].later_turns or items[0].rubric):
            outputs = call(prompts, params, use_tqdm=False)
        elif hasattr(engine, "map"):
            outputs = pipelines.by_map(engine, items)
        else:
            outputs = pipelines.by_passes(engine, params_type, items)
    cached = sum(output.num_cached_tokens for output in outputs) / sum(len(o.prompt_token_ids) for o in outputs)
    tokens = sum(len(sample.token_ids) for output in outputs for sample in output.outputs)
    engines = Counter(getattr(output, "worker", "") for output in outputs)
    return Timing(watch, tokens, cached, [rows for _, rows in sorted(engines.items())])


def time_choices(engine: Any, params_type: Any, items: list[Item]) -> Timing:
    """`LLM` scores each question with each choice as a prompt, as lm-evaluation-harness has it do."""
    salt = uuid.uuid4().hex[:8]
    with Stopwatch() as watch:
        if hasattr(engine, "choose"):
            prompts = [{"prompt": item.prompt, "cache_salt": salt} for item in items]
            outputs = engine.choose(prompts, [item.choices for item in items], use_tqdm=False)
            assert all(len(output.probs) == len(item.choices) for output, item in zip(outputs, items, strict=True))
        else:
            params = params_type(temperature=0, max_tokens=1, prompt_logprobs=1, detokenize=False)
            engine.generate([item.text + choice for item in items for choice in item.choices], params, use_tqdm=False)
    return Timing(watch, 0, None)


def time_profiled(engine: Any, params_type: Any, items: list[Item]) -> Timing:
    """vLLM writes a trace and a table of kernels to the folder in its `profiler_config`."""
    engine.start_profile()
    timing = time_call(engine, params_type, items)
    engine.stop_profile()
    return timing


@contextmanager
def llm(model: str, options: Options) -> Iterator[dict[str, Runner]]:
    from vllm import LLM, SamplingParams

    engine = LLM(model, **options)
    yield {
        "": lambda items: time_call(engine, SamplingParams, items),
        "sorted": lambda items: time_call(engine, SamplingParams, sorted(items, key=lambda item: item.text)),
        "profiled": lambda items: time_profiled(engine, SamplingParams, items),
    }


@contextmanager
def expert(model: str, options: Options) -> Iterator[dict[str, Runner]]:
    """`LLM` with graphs for full batches and a hybrid's best options, rows that are sorted, and prefixes run first."""
    from vllm import LLM, EngineArgs, SamplingParams

    tuned: Options = {"compilation_config": {"max_decode_cudagraph_capture_requests": 1024}}
    if EngineArgs(model).create_model_config().is_hybrid:
        tuned |= {"prefix_match_unit": 64, "use_replayssm": True}
    engine = LLM(model, **tuned | options)

    def run(items: list[Item]) -> Timing:
        if not isinstance(items[0].prompt, tuple):
            return time_call(engine, SamplingParams, sorted(items, key=lambda item: item.text))
        items = sorted(items, key=lambda item: (item.prompt[: item.shared_tokens], -(item.output_tokens or 0)))
        prefixes = {item.prompt[: item.shared_tokens] for item in items if item.shared_tokens}
        return time_call(engine, SamplingParams, items, [[*prefix, 7] for prefix in prefixes])

    yield {"": run}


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
    from promptmill import Pool, SamplingParams

    options = dict(options)
    if acceptance := options.pop("acceptance", None):
        options["worker_extension_cls"] = f"{__package__}.stated_acceptance.StatedAcceptance"
    with state_folder() as state, Pool(model, state, **options) as engine:
        if acceptance:
            engine.collective_rpc("accept_by_chance", args=(acceptance,))
        print("Drafts:", engine.model_info()["speculation"] or engine.model_info()["speculation_reason"])
        print("Shared attention:", engine.model_info()["shared_attention_reason"] or "on")
        [first] = [worker["pid"] for worker in engine.status()["workers"] if worker["rank"] == 0]

        def settled(run: Runner) -> Runner:
            """No job waits for side workers, but a figure for warm engines does."""

            def run_when_settled(items: list[Item]) -> Timing:
                while len(items) > 10 and engine._launch.supervisor.is_starting:
                    time.sleep(0.1)
                timing = run(items)
                if first not in [worker["pid"] for worker in engine.status()["workers"]]:
                    raise SystemExit("the engine was restarted, so its time means nothing")
                return timing

            return run_when_settled

        yield {
            "": settled(lambda items: time_call(engine, SamplingParams, items)),
            "file": settled(lambda items: time_run_command(items, "--broker", engine.address)),
            "seeded": settled(lambda items: time_run_command(items, "--broker", engine.address, "--seed", "1")),
            "profiled": settled(lambda items: time_profiled(engine, SamplingParams, items)),
        }


@contextmanager
def run(model: str, options: Options) -> Iterator[dict[str, Runner]]:
    """`promptmill run` with engines of its own."""
    with state_folder() as state:
        yield {"first": lambda items: time_run_command(items, "--model", model, "--state", str(state), *flags(options))}


def time_run_command(items: list[Item], *words: str) -> Timing:
    """`promptmill run` from start to exit."""
    salt = uuid.uuid4().hex[:8]
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        rows = ({"prompt": f"{salt} {item.prompt}", "sampling_params": sampling(item)} for item in items)
        source.write_text("".join(json.dumps(row) + "\n" for row in rows))
        command = [sys.executable, "-m", "promptmill", "run", source, "-o", output, *words]
        with Stopwatch() as watch:
            subprocess.run(command, check=True)
        return Timing(watch, sum(json.loads(line)["output_tokens"] for line in output.open()), None)
