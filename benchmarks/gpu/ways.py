"""The other ways in to a running pool. Each is timed from its input's first row until its last answer is at hand."""

import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest import mock

from promptmill import LLM, Client, Pool, PoolingParams

from .calls import Options, Runner, new_salt, params_of, prompt_of, sampling, time_call, timing_of
from .stopwatch import Stopwatch, Timing
from .workloads import Item

PROMPTMILL = [sys.executable, "-m", "promptmill"]
POLL_S = 0.05


@contextmanager
def ways_in(pool: Pool) -> Iterator[dict[str, Runner]]:
    with ExitStack() as stack:
        openai_client = cache(lambda: stack.enter_context(gateway(pool)))
        yield {
            "file": lambda items: time_run_command(items, "--broker", pool.address),
            "map": partial(time_map, pool),
            "drop-in": partial(time_drop_in, pool),
            "job": partial(time_stored_job, pool),
            "batch": lambda items: time_batch(openai_client(), items),
        }


def time_run_command(items: list[Item], *words: str) -> Timing:
    """`promptmill run` from start to exit."""
    first, salt, params = items[0], new_salt(), params_of(items)
    rows = [prompt_of(item, salt) for item in items]
    if first.is_embedded:
        words += ("--task=embed",)
    elif isinstance(params, dict):
        words += tuple(f"--param={name}={json.dumps(value)}" for name, value in params.items())
    else:
        rows = [row | {"sampling_params": its} for row, its in zip(rows, params, strict=True)]
    with tempfile.TemporaryDirectory() as folder:
        source, output = write_lines(Path(folder, "in.jsonl"), rows), Path(folder, "out.jsonl")
        if first.schema:
            words += (f"--json-schema={write_lines(Path(folder, 'schema.json'), [first.schema])}",)
        with Stopwatch() as watch:
            ended = subprocess.run(
                [*PROMPTMILL, "run", source, "-o", output, *words], stderr=subprocess.PIPE, text=True
            )
        print(ended.stderr)
        ended.check_returncode()
        tokens = sum(json.loads(line).get("output_tokens") or 0 for line in output.open())
    cached = re.search(r"(\d+)% of prompt tokens came from the cache", ended.stderr)
    return Timing(watch, tokens, int(cached[1]) / 100 if cached else None)


def time_map(pool: Pool, items: list[Item]) -> Timing:
    """A function that makes one call for each row, from a list to a file."""
    first, salt, outputs = items[0], new_salt(), []
    rows = [{"request": prompt_of(item, salt), "params": sampling(item)} for item in items]

    async def answer(llm: Any, row: Options) -> Options:
        if first.is_embedded:
            outputs.append(output := await llm.embed(row["request"]))
            return {"embedding": output.outputs.embedding}
        outputs.append(output := await llm.generate(row["request"], schema=first.schema, **row["params"]))
        return {"texts": [sample.text for sample in output.outputs]}

    with tempfile.TemporaryDirectory() as folder:
        with Stopwatch() as watch:
            result = pool.map(answer, rows, output=Path(folder, "out.jsonl"), use_tqdm=False)
        assert not result.failed, result.failed[0]
    return timing_of(watch, outputs)


def time_drop_in(pool: Pool, items: list[Item]) -> Timing:
    """`promptmill.LLM` would start engines of its own. Here it joins the pool's, so that no second start is needed."""
    with mock.patch("promptmill.drop_in.llm.Pool", lambda model, seed, **_: Client(pool.address, seed=seed)):
        llm = LLM(pool.model)
    with llm.pool:
        return time_call(llm, items)


def time_stored_job(pool: Pool, items: list[Item]) -> Timing:
    first, salt = items[0], new_salt()
    prompts = [prompt_of(item, salt) for item in items]
    params = PoolingParams(task="embed") if first.is_embedded else params_of(items)
    if first.schema:
        params = sampling(first) | {"structured_outputs": {"json": first.schema}}
    with Stopwatch() as watch:
        job = pool.submit(prompts, params)
        outputs = list(job.results())
    return timing_of(watch, outputs)


def time_batch(client: Any, items: list[Item]) -> Timing:
    """The upload, the batch and the download, with OpenAI's client."""
    salt = new_salt()
    lines = [{"custom_id": str(number), **_openai_request(item, salt)} for number, item in enumerate(items)]
    with tempfile.TemporaryDirectory() as folder:
        source = write_lines(Path(folder, "in.jsonl"), lines)
        with Stopwatch() as watch, source.open("rb") as file:
            uploaded = client.files.create(file=file, purpose="batch")
            batch = client.batches.create(input_file_id=uploaded.id, endpoint=lines[0]["url"], completion_window="24h")
            while batch.status in ("validating", "in_progress", "finalizing"):
                time.sleep(POLL_S)
                batch = client.batches.retrieve(batch.id)
            assert not batch.error_file_id, client.files.content(batch.error_file_id).text[:1000]
            answers = client.files.content(batch.output_file_id).content
    assert answers.count(b"\n") == len(items)
    usage = batch.usage
    return Timing(watch, usage.output_tokens, usage.input_tokens_details.cached_tokens / usage.input_tokens)


def _openai_request(item: Item, salt: str) -> Options:
    body = prompt_of(item, salt)
    if item.is_embedded:
        return {"url": "/v1/embeddings", "body": {"input": body.pop("prompt"), **body}}
    if "prompt_token_ids" in body:
        body["prompt"] = body.pop("prompt_token_ids")
    if item.schema:
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": item.schema}}
    return {"url": "/v1/chat/completions" if "messages" in body else "/v1/completions", "body": body | sampling(item)}


@contextmanager
def gateway(pool: Pool) -> Iterator[Any]:
    """A gateway in a process of its own. It yields an OpenAI client."""
    import openai

    command = [*PROMPTMILL, "gateway", "--broker", pool.address, "--http", "127.0.0.1:0"]
    with tempfile.NamedTemporaryFile("w+") as log, subprocess.Popen(command, stderr=log) as process:
        try:
            while not (url := re.search(r"(http://\S+)\n", said := Path(log.name).read_text())):
                assert process.poll() is None, said
                time.sleep(POLL_S)
            yield openai.OpenAI(base_url=f"{url[1]}/v1", api_key="none")
        finally:
            process.terminate()


def write_lines(path: Path, rows: Iterable[Options]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
