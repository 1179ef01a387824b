"""From answers to the rows of an output file, for a run and for a stored job alike."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from promptmill.client import schemas
from promptmill.client.blocking_core import BlockingJob
from promptmill.client.jobs.notes import log_note
from promptmill.client.jobs.outputs import PoolingOutput, RequestOutput
from promptmill.client.jobs.scored_outputs import ChoiceOutput
from promptmill.client.jobs.stored import Order
from promptmill.client.jobs.stored_result import FinishedRow
from promptmill.protocol.bodies import Answer, Completion, Logprobs, unpack_value
from promptmill.protocol.openai import output_line

from .request_spec import POOLED_KEYS

OutputRow = dict[str, Any]


def stored_pages(job: BlockingJob, order: Order, *, partial: bool = False) -> Iterator[list[OutputRow]]:
    """A stored job's rows, as a `Writer` takes them."""
    return ([to_output_row(row) for row in page] for page in job.pages(order, partial=partial))


def to_output_row(finished: FinishedRow) -> OutputRow:
    """The output row of one row of a stored job."""
    answer = finished.answer()
    if row := finished.file_row():
        start = {"index": row.row, "input": json.loads(row.input), "output_file": row.output_file}
        return output_row(answer, start | ({"source": row.source} if row.source else {}), row.where, row.keys)
    metadata = unpack_value(finished.metadata, str) if finished.metadata else None
    given = {"prompt": answer.get("prompt"), "metadata": json.loads(json.dumps(metadata, default=repr))}
    start = {"index": finished.position, "input": {name: value for name, value in given.items() if value is not None}}
    return output_row(answer, start, "", [])


def output_row(answer: Answer, start: OutputRow, where: str, keys: list[str]) -> OutputRow:
    """`start` with the answer's columns, and with each of `keys`. `where` goes before the message of an error."""
    log_note(answer)
    record = dict.fromkeys(keys) | start
    if "openai_batch" in keys:
        custom_id = start["input"].get("custom_id")
        if "columns" in answer:
            return record | {"id": f"batch_req_{start['index']}", "custom_id": custom_id} | answer["columns"]
        return record | output_line(start["index"], custom_id, where, answer)
    return record | (answer.get("columns") or _answer_columns(answer, where, parse="parsed" in keys))


def validated(answer: Answer, schema: Any) -> Answer:
    """Give the answer an error if it fails the validators of a pydantic class, which the engine does not know."""
    if isinstance(schema, type) and "outputs" in answer:
        try:
            if error := schemas.parse_samples(RequestOutput(0, answer), schema).error:
                answer["error"] = error.code, error.message
        except Exception as raised:
            answer["error"] = "function_error", f"a validator of {schema.__name__} raised {raised!r}"[:2000]
    return answer


def _answer_columns(answer: Answer, where: str, *, parse: bool) -> OutputRow:
    record: OutputRow = {}
    if "error" in answer:
        code, message = answer["error"]
        record["error"] = {"code": code, "message": f"{where}: {message}" if where else message}
        if "outputs" not in answer:
            return record
    if "probs" in answer:
        chosen = ChoiceOutput(0, answer)
        return {key: getattr(chosen, key) for key in ("choice", "probs", "coverage")} | _prompt_tokens(answer)
    if answer.get("task") == "scores":
        scores = PoolingOutput(*answer["data"]).data.tolist()
        return {"scores": scores, "ranks": _ranks(scores)} | _prompt_tokens(answer)
    if "data" in answer:
        key = POOLED_KEYS.get(answer["task"], "embedding")
        return record | {key: getattr(PoolingOutput(*answer["data"]), key)} | _prompt_tokens(answer)
    samples = [_sample(completion, parse) for completion in answer["outputs"]]
    record |= samples[0]
    record["prompt_tokens"] = answer["prompt_tokens"]
    if len(samples) > 1:
        record |= {"completions": samples, "output_tokens": sum(sample["output_tokens"] for sample in samples)}
    if "prompt_logprobs" in answer:
        record["prompt_logprobs"] = _logprobs(answer["prompt_logprobs"], None)
    return record


def _prompt_tokens(answer: Answer) -> OutputRow:
    return {"prompt_tokens": answer["prompt_tokens"]}


def _ranks(scores: list[float]) -> list[int]:
    """For each score. The highest has 1, and of equal ones the earlier has the better rank."""
    best_first = sorted(range(len(scores)), key=lambda place: -scores[place])
    ranks = {place: rank for rank, place in enumerate(best_first, 1)}
    return [ranks[place] for place in range(len(scores))]


def _sample(completion: Completion, parse: bool) -> OutputRow:
    sample: OutputRow = {
        "text": completion["text"],
        "finish_reason": completion["finish_reason"],
        "output_tokens": completion.get("length", len(completion["token_ids"])),
    }
    if "content" in completion:
        sample["text"] = completion["content"]
        sample |= {key: value for key, value in completion.items() if key in ("reasoning", "tool_calls")}
    if parse:
        sample["parsed"] = None
        with contextlib.suppress(ValueError, RecursionError):  # its row has failed, or it called a tool
            sample["parsed"] = json.loads(sample["text"] or "")
    if "logprobs" in completion:
        sample["logprobs"] = _logprobs(completion["logprobs"], completion["token_ids"])
    return sample


def _logprobs(positions: Logprobs, chosen: list[int] | None) -> list[OutputRow | None]:
    """For each position, the token that stands there, and under `top` every token that was reported."""
    entries: list[OutputRow | None] = []
    for position, top in enumerate(positions):
        if not top:
            entries.append(None)
            continue
        listed = {t: {"token_id": t, "token": text, "logprob": p, "rank": rank} for t, (p, rank, text) in top.items()}
        own = listed[chosen[position]] if chosen else next(iter(listed.values()))
        entries.append(own | {"top": list(listed.values())})
    return entries
