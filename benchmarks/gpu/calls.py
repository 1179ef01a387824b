"""A workload as one call of `vllm.LLM` or of a pool, which take the same calls."""

import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from . import pipelines
from .stopwatch import Stopwatch, Timing
from .workloads import Item

Options = dict[str, Any]
Runner = Callable[[list[Item]], Timing]


def flags(options: Options) -> list[str]:
    return [f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}") for name, value in options.items()]


def new_salt() -> str:
    """With it, a case finds nothing of an earlier one in any engine's cache or drafts."""
    return uuid.uuid4().hex[:8]


def prompt_of(item: Item, salt: str) -> dict[str, Any]:
    """`LLM.chat` takes no salt, so a conversation starts with it."""
    if isinstance(item.prompt, tuple):
        return {"prompt_token_ids": list(item.prompt), "cache_salt": salt}
    if isinstance(item.prompt, str):
        return {"prompt": item.prompt, "cache_salt": salt}
    return {"messages": [{"role": "system", "content": salt}, *item.prompt]}


def sampling(item: Item) -> Options:
    """The weights may be noise, so each answer's length is fixed, unless the item has stop tokens or a schema."""
    params = {"temperature": 1.0, "ignore_eos": not item.schema, "max_tokens": item.output_tokens, "n": item.samples}
    return params | item.params


def params_of(items: list[Item]) -> Options | list[Options]:
    """One set for all rows where they are alike, as a user would give them."""
    each = [sampling(item) for item in items]
    return each[0] if each.count(each[0]) == len(each) else each


def time_call(engine: Any, items: list[Item], primers: Sequence[list[int]] = ()) -> Timing:
    """Only a pool runs a pipeline as one call. `primers` run first."""
    first, salt = items[0], new_salt()
    if first.choices:
        return time_choices(engine, items)
    if first.is_embedded:
        prompts = [prompt_of(item, salt) for item in items]
        with Stopwatch() as watch:
            outputs = engine.embed(prompts, use_tqdm=False)
        return timing_of(watch, outputs)
    prompts, params_type = [prompt_of(item, salt) for item in items], _params_type(engine)
    values = params_of(items)
    params = params_type(**values) if isinstance(values, dict) else [params_type(**each) for each in values]
    options: Options = {"use_tqdm": False}
    if first.schema and _is_vllms(engine):
        from vllm.sampling_params import StructuredOutputsParams

        params = params_type(**sampling(first), structured_outputs=StructuredOutputsParams(json=first.schema))
    elif first.schema:
        options["schema"] = first.schema
    with Stopwatch() as watch:
        if primers:
            salted = [{"prompt_token_ids": each, "cache_salt": salt} for each in primers]
            engine.generate(salted, params_type(max_tokens=1), **options)
        if first.is_pipeline and hasattr(engine, "map"):
            outputs = pipelines.by_map(engine, items)
        elif first.is_pipeline:
            outputs = pipelines.by_passes(engine, params_type, items)
        elif "messages" in prompts[0]:
            outputs = engine.chat([prompt["messages"] for prompt in prompts], params, **options)
        else:
            outputs = engine.generate(prompts, params, **options)
    return timing_of(watch, outputs)


def timing_of(watch: Stopwatch, outputs: Iterable[Any]) -> Timing:
    """Reading the `outputs` of a row that has failed raises its error."""
    made = cached = read = 0
    engines: Counter[str] = Counter()
    for output in outputs:
        if isinstance(output.outputs, list):
            made += sum(len(sample.token_ids) for sample in output.outputs)
        cached += output.num_cached_tokens or 0
        read += getattr(output, "num_prompt_tokens", None) or len(output.prompt_token_ids)
        engines[getattr(output, "worker", None) or ""] += 1
    return Timing(watch, made, cached / read, [rows for _, rows in sorted(engines.items())])


def time_choices(engine: Any, items: list[Item]) -> Timing:
    """`LLM` scores each question with each choice as a prompt, as lm-evaluation-harness has it do."""
    salt = new_salt()
    with Stopwatch() as watch:
        if hasattr(engine, "choose"):
            prompts = [prompt_of(item, salt) for item in items]
            outputs = engine.choose(prompts, [item.choices for item in items], use_tqdm=False)
            assert all(len(output.probs) == len(item.choices) for output, item in zip(outputs, items, strict=True))
        else:
            params = _params_type(engine)(temperature=0, max_tokens=1, prompt_logprobs=1, detokenize=False)
            engine.generate([item.text + choice for item in items for choice in item.choices], params, use_tqdm=False)
    return Timing(watch, 0, None)


def time_profiled(engine: Any, items: list[Item]) -> Timing:
    """vLLM writes a trace and a table of kernels to the folder in its `profiler_config`."""
    engine.start_profile()
    timing = time_call(engine, items)
    engine.stop_profile()
    return timing


def _is_vllms(engine: Any) -> bool:
    return type(engine).__module__.startswith("vllm.")


def _params_type(engine: Any) -> Any:
    if _is_vllms(engine):
        from vllm import SamplingParams
    else:
        from promptmill import SamplingParams
    return SamplingParams
