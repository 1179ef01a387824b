"""From stored outputs to the rows of an output file."""

import contextlib
import json
from typing import Any

from promptmill.client.jobs.outputs import PoolingOutput
from promptmill.protocol.bodies import Answer, Completion, Logprobs, unpack, unpack_value
from promptmill.protocol.openai import output_line
from promptmill.protocol.origins import FROM_FILES, FileRow, Origin

from .requests import POOLED_KEYS

OutputRow = dict[str, Any]


def to_output_row(index: int, body: bytes, metadata: bytes, origin: Origin) -> OutputRow:
    answer: Answer = unpack(body)
    extra: Any = unpack_value(metadata, str) if metadata else None
    if origin == "http":
        return output_line(index, extra["custom_id"], f"line {extra['line']}", answer) | {"openai_batch": True}
    if origin in FROM_FILES:
        row = FileRow(*extra)
        given, record = json.loads(row.input), dict.fromkeys(row.keys) | {"output_file": row.output_file}
        if "openai_batch" in row.keys:
            return record | output_line(row.row, given.get("custom_id"), row.where, answer)
        record |= {"index": row.row, "input": given} | ({"source": row.source} if row.source else {})
        where, parse = f"{row.where}: ", "parsed" in row.keys
    else:
        given = {"prompt": answer.get("prompt"), "metadata": json.loads(json.dumps(extra, default=repr))}
        record = {"index": index, "input": {name: value for name, value in given.items() if value is not None}}
        where, parse = "", False
    if "error" in answer:
        code, message = answer["error"]
        return record | {"error": {"code": code, "message": where + message}}
    if "data" in answer:
        key = POOLED_KEYS.get(answer["task"], "embedding")
        return record | {key: getattr(PoolingOutput(*answer["data"]), key), "prompt_tokens": answer["prompt_tokens"]}
    samples = [_sample(completion, parse) for completion in answer["outputs"]]
    record |= samples[0]
    record["prompt_tokens"] = answer["prompt_tokens"]
    if len(samples) > 1:
        record |= {"completions": samples, "output_tokens": sum(sample["output_tokens"] for sample in samples)}
    if "prompt_logprobs" in answer:
        record["prompt_logprobs"] = _logprobs(answer["prompt_logprobs"], None)
    return record


def _sample(completion: Completion, parse: bool) -> OutputRow:
    sample: OutputRow = {
        "text": completion["text"],
        "finish_reason": completion["finish_reason"],
        "output_tokens": len(completion["token_ids"]),
    }
    if "content" in completion:
        sample["text"] = completion["content"]
        sample |= {key: value for key, value in completion.items() if key in ("reasoning", "tool_calls")}
    if parse:
        sample["parsed"] = None
        with contextlib.suppress(ValueError, RecursionError):  # it may have called a tool instead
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
