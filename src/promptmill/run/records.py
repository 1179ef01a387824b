"""From stored outputs to the records of an output file."""

import contextlib
import json
from collections.abc import Iterable
from dataclasses import fields, replace
from typing import Any

from promptmill.client.outputs import PoolingOutput
from promptmill.files import Layout
from promptmill.protocol.bodies import Answer, Completion, Logprobs, unpack

from .requests import Origin, Recipe, wants_json

Record = dict[str, Any]
_POOLED = {"embed": "embedding", "classify": "probs", "score": "score"}
_OPTIONAL_KEYS = frozenset(each.name for each in fields(Layout))


def first_layout(recipe: Recipe, *, several_files: bool, openai_batch: bool) -> Layout:
    """The keys that the command line calls for. Rows may call for more."""
    params = recipe.params | recipe.overrides
    return Layout(
        source=several_files,
        openai_batch=openai_batch,
        **{key: recipe.task == task for task, key in _POOLED.items()},
        parsed=wants_json(params),
        logprobs=params.get("logprobs") is not None,
        prompt_logprobs=params.get("prompt_logprobs") is not None,
        completions=params.get("n", 1) != 1,
    )


def widened(layout: Layout, records: Iterable[Record]) -> Layout:
    keys = {key for record in records for key in record} & _OPTIONAL_KEYS
    return replace(layout, **dict.fromkeys(keys, True))


def to_record(index: int, body: bytes, metadata: bytes, *, from_file: bool) -> Record:
    answer: Answer = unpack(body)
    extra: Any = unpack(metadata) if metadata else None
    if from_file:
        origin = Origin(*extra)
        if origin.openai_batch:
            return _batch_line(origin, answer)
        record = {"index": origin.row, "output_file": origin.output_file, "input": json.loads(origin.input)}
        if origin.source:
            record["source"] = origin.source
        where, parse = f"{origin.where}: ", origin.parse
    else:
        given = {"prompt": answer.get("prompt"), "metadata": json.loads(json.dumps(extra, default=repr))}
        record = {"index": index, "input": {name: value for name, value in given.items() if value is not None}}
        where, parse = "", False
    if "error" in answer:
        code, message = answer["error"]
        return record | {"error": {"code": code, "message": where + message}}
    if "response" in answer:  # a row of an HTTP batch
        return record | {"text": answer["response"][1], "prompt_tokens": answer.get("prompt_tokens")}
    if "data" in answer:
        key = _POOLED.get(answer["task"], "embedding")
        return record | {key: getattr(PoolingOutput(*answer["data"]), key), "prompt_tokens": answer["prompt_tokens"]}
    samples = [_sample(completion, parse) for completion in answer["outputs"]]
    record |= samples[0]
    record["prompt_tokens"] = answer["prompt_tokens"]
    if len(samples) > 1:
        record |= {"completions": samples, "output_tokens": sum(sample["output_tokens"] for sample in samples)}
    if "prompt_logprobs" in answer:
        record["prompt_logprobs"] = _logprobs(answer["prompt_logprobs"], None)
    return record


def _batch_line(origin: Origin, answer: Answer) -> Record:
    """A request that the server refused has a response. Any other failure has an error."""
    custom_id = json.loads(origin.input).get("custom_id")
    line = {
        "id": f"batch_req_{origin.row}",
        "custom_id": custom_id,
        "output_file": origin.output_file,
        "openai_batch": True,
    }
    if "error" in answer:
        return line | {"error": {"code": answer["error"][0], "message": f"{origin.where}: {answer['error'][1]}"}}
    status, text = answer["response"]
    return line | {"response": {"status_code": status, "request_id": f"req_{origin.row}", "body": json.loads(text)}}


def _sample(completion: Completion, parse: bool) -> Record:
    sample: Record = {
        "text": completion["text"],
        "finish_reason": completion["finish_reason"],
        "output_tokens": len(completion["token_ids"]),
    }
    if "content" in completion:
        sample["text"] = completion["content"]
        sample |= {key: value for key, value in completion.items() if key in ("reasoning", "tool_calls")}
    if parse:
        sample["parsed"] = None
        with contextlib.suppress(ValueError, RecursionError):  # a stop string may have cut it
            sample["parsed"] = json.loads(sample["text"] or "")
    if "logprobs" in completion:
        sample["logprobs"] = _logprobs(completion["logprobs"], completion["token_ids"])
    return sample


def _logprobs(positions: Logprobs, chosen: list[int] | None) -> list[Record | None]:
    """For each position, the token that stands there, and under `top` every token that was reported."""
    entries: list[Record | None] = []
    for position, top in enumerate(positions):
        if not top:
            entries.append(None)
            continue
        listed = {t: {"token_id": t, "token": text, "logprob": p, "rank": rank} for t, (p, rank, text) in top.items()}
        own = listed[chosen[position]] if chosen else next(iter(listed.values()))
        entries.append(own | {"top": list(listed.values())})
    return entries
