"""What `llm.openai()` does to a request and its response, so that a rerun makes the same requests again."""

import json
from typing import Any

from promptmill.errors import RequestError
from promptmill.protocol.bodies import Answer
from promptmill.repeats import digest_of

Json = dict[str, Any]

CHAT, COMPLETIONS, EMBEDDINGS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"

# These do not shape the answer, and a library may give them another value on each run. The model is in the fingerprint.
_NOT_ASKED = frozenset(
    {"model", "stream", "stream_options", "user", "metadata", "store", "prompt_cache_key", "safety_identifier"}
)
_ID_CHARS = 9  # Mistral's chat templates refuse a tool call's id of any other length.


def what_is_asked(body: Json) -> Json:
    """A null counts as left out, so that a default of the run applies to it."""
    return {name: value for name, value in body.items() if value is not None and name not in _NOT_ASKED}


def response_of(answer: Answer, request_digest: bytes) -> tuple[int, str]:
    """Its status and its text. Raises if the pool failed the request, where a refusal by the engine is a response."""
    if "error" in answer:
        raise RequestError(answer["error"][1], answer["error"][0])
    if answer.get("aborted"):
        raise RequestError("the request was aborted", "aborted")
    status, text = answer["response"]
    return status, _with_lasting_ids(text, request_digest) if status == 200 else text


def _with_lasting_ids(text: str, request_digest: bytes) -> str:
    """The response, with ids that follow from the request and the answer in place of the server's random ones.

    An agent quotes a tool call's id in its next request, whose key and seed would otherwise differ on each run.
    """
    response = json.loads(text)
    if "choices" not in response:
        return text
    for choice in response["choices"]:
        for number, call in enumerate(choice.get("message", {}).get("tool_calls") or ()):
            # Kimi's models write ids of this form themselves, and expect to read them again.
            if not str(call.get("id")).startswith("functions."):
                call["id"] = _id_of(request_digest, choice["index"], number, call.get("function"))[:_ID_CHARS]
    prefix = "cmpl" if response.get("object") == "text_completion" else "chatcmpl"
    response["id"] = f"{prefix}-{_id_of(request_digest, response['choices'])}"
    return json.dumps(response)


def as_events(response: Json, *, with_usage: bool) -> str:
    """A whole response as a stream. An answer is kept before its caller sees any of it, so it comes all at once."""
    head = {name: value for name, value in response.items() if name not in ("choices", "usage")}
    if response.get("object") == "text_completion":
        parts = response["choices"]
    else:
        head["object"] = "chat.completion.chunk"
        parts = [part for choice in response["choices"] for part in _deltas_of(choice)]
    chunks = [head | {"choices": [part]} for part in parts]
    if with_usage:
        chunks.append(head | {"choices": [], "usage": response.get("usage")})
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"


def _deltas_of(choice: Json) -> list[Json]:
    """As on a server, the first names the role, and the last has the reason why the answer ended."""
    said = {name: value for name, value in choice["message"].items() if value and name != "role"}
    if "tool_calls" in said:
        said["tool_calls"] = [{"index": number, **call} for number, call in enumerate(said["tool_calls"])]
    going_on = {"index": choice["index"], "finish_reason": None}
    return [
        going_on | {"delta": {"role": "assistant", "content": ""}},
        going_on | {"delta": said, "logprobs": choice.get("logprobs")},
        going_on | {"delta": {}, "finish_reason": choice["finish_reason"]},
    ]


def _id_of(*parts: object) -> str:
    return digest_of(repr(parts).encode()).hex()
