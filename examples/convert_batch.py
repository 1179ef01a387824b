"""Turns a batch file of Anthropic, Gemini or Bedrock into OpenAI batch lines, which `promptmill run` reads.

    python examples/convert_batch.py theirs.jsonl > batch.jsonl

The file has a request on each line, or is one object with a list of `requests`, as Anthropic's API takes it.
The script carries over ids, text chats and documents, system prompts, sampling parameters and Anthropic's JSON schema.
Whatever else a request has is named on standard error, and the exit status is then 3. The model's name is left out, so
that the pool's model answers.
"""

import contextlib
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

SAME = ("max_tokens", "temperature", "top_p", "top_k", "seed", "stop", "presence_penalty", "frequency_penalty")
PARAMETERS = {name: name for name in SAME} | {"stop_sequences": "stop", "candidate_count": "n"}
PARAMETERS |= {"max_output_tokens": "max_tokens", "max_new_tokens": "max_tokens"}
GROUPS = ("generation_config", "inference_config", "additional_model_request_fields", "output_config")
NO_BEARING = ("model", "anthropic_version", "schema_version", "cache_control", "metadata")


def fields(given: dict[str, Any]) -> dict[str, Any]:
    """With every name in snake case, since Gemini takes both spellings, and with the groups of parameters opened."""
    flat = {}
    for key, value in given.items():
        name = re.sub("(?<=[a-z])[A-Z]", r"_\g<0>", key).lower()
        if value is not None:
            flat |= fields(value) if name in GROUPS else {name: value}
    return flat


def as_list(value: Any) -> list[Any]:
    """Text or one object often stands for a list of one."""
    return value if isinstance(value, list) else [value]


def text_of(content: Any, lost: list[str]) -> str:
    """The text among a message's parts. The kinds of the others are added to `lost`."""
    texts = []
    for part in as_list(content.get("parts", content) if isinstance(content, dict) else content):
        if isinstance(part, str) or (isinstance(part.get("text"), str) and not part.get("thought")):
            texts.append(part if isinstance(part, str) else part["text"])
        elif part.get("type") == "document" and part.get("source", {}).get("type") in ("text", "content"):
            source = part["source"]
            body = text_of(source.get("data", source.get("content")), lost)
            texts += filter(None, [part.get("title"), part.get("context"), body])
            if (part.get("citations") or {}).get("enabled"):
                lost.append("citations")
        else:
            lost.append(f"a part of the kind {part.get('type') or '+'.join(fields(part))}")
    return "\n\n".join(texts)


def convert(line: dict[str, Any], place: str, lost: list[str]) -> dict[str, Any]:
    """The OpenAI line. Bedrock and Gemini need no id, so the line's place stands in for a missing one."""
    line = fields(line)
    custom_id = line.pop("custom_id", line.pop("key", line.pop("record_id", place.replace(" ", "-"))))
    wrapper = next((name for name in ("params", "request", "model_input") if name in line), None)
    request = fields(line.pop(wrapper)) | line if wrapper else line
    if not (turns := request.pop("messages", None) or request.pop("contents", None)):
        raise ValueError("it has no messages or contents")
    system = request.pop("system", None) or request.pop("system_instruction", None)
    messages = [{"role": "system", "content": text_of(system, lost)}] if system else []
    for turn in as_list(turns):
        role = (turn.get("role") or "user").lower().replace("model", "assistant")
        text = text_of(turn.get("content", turn), lost)
        if messages and messages[-1]["role"] == role:  # Anthropic joins such turns, and many templates refuse them.
            messages[-1]["content"] += f"\n\n{text}"
        else:
            messages.append({"role": role, "content": text})
    body = {"messages": messages} | {PARAMETERS[name]: value for name, value in request.items() if name in PARAMETERS}
    if messages[-1]["role"] == "assistant":  # It is the start of the answer, which the model goes on with.
        body |= {"continue_final_message": True, "add_generation_prompt": False}
    if request.get("format", {}).get("type") == "json_schema":
        schema = {"name": "answer", "schema": request.pop("format").get("schema"), "strict": True}
        body["response_format"] = {"type": "json_schema", "json_schema": schema}
    lost += [name for name in request if name not in PARAMETERS and name not in NO_BEARING]
    return {"custom_id": str(custom_id), "method": "POST", "url": "/v1/chat/completions", "body": body}


def requests_in(path: Path) -> Iterator[tuple[str, str | bytes]]:
    """Each request as JSON, with its place in the file."""
    with path.open("rb") as file:
        # Only a file that may be one object is read whole.
        if b'"requests"' in file.read(4096):
            with contextlib.suppress(ValueError, KeyError, TypeError):
                requests = json.loads(path.read_bytes())["requests"]
                yield from ((f"request {number}", json.dumps(each)) for number, each in enumerate(requests, 1))
                return
        file.seek(0)
        yield from ((f"line {number}", data) for number, data in enumerate(file, 1) if data.strip())


def main(path: Path) -> int:
    """Returns the exit status."""
    status = 0
    for place, data in requests_in(path):
        lost: list[str] = []
        try:
            print(json.dumps(convert(json.loads(data), place, lost)))
        except (ValueError, AttributeError) as error:
            lost = [f"the whole {place.split()[0]}, which is no chat request ({error})"]
        if lost:
            status = 3
            print(f"{place}: left out {', '.join(dict.fromkeys(lost))}", file=sys.stderr)
    return status


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])) if len(sys.argv) == 2 and Path(sys.argv[1]).exists() else __doc__)
