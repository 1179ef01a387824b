"""The simulated engine's side of OpenAI's API: it reads a request, and writes the whole reply in advance."""

import base64
import json
import struct
import time
import uuid
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any

from promptmill.errors import RequestError
from promptmill.protocol.bodies import Completion
from promptmill.protocol.params import SamplingParams

from .. import openai_shapes, request_checks
from . import toy_model
from .toy_model import Prompt

Json = dict[str, Any]
_PARAMS = ("n", "stop", "ignore_eos", "temperature", "top_p", "seed", "logit_bias")


@dataclass
class Script:
    prompts: list[Prompt]
    steps: int
    text: str = ""
    parts: list[str] = field(default_factory=list)  # of a stream: what each step but the last sends


def refusal(error: RequestError) -> str:
    return json.dumps({"error": {"message": error.message, "type": "BadRequestError", "param": None, "code": 400}})


def write_script(url: str, request: Json, model: str, max_model_len: int) -> Script:
    reply = _Reply(request, model, max_model_len)
    routes = {
        "/v1/chat/completions": reply.chat,
        "/v1/completions": reply.completions,
        "/v1/responses": reply.responses,
        "/v1/embeddings": reply.embeddings,
        "/v1/score": reply.score,
        "/v1/rerank": reply.rerank,
        "/tokenize": reply.tokenize,
    }
    return routes[url]()


class _Reply:
    def __init__(self, request: Json, model: str, max_model_len: int) -> None:
        self._request, self._max_model_len = request, max_model_len
        self._head = {"id": f"sim-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}

    def chat(self) -> Script:
        prompts = [_conversation("messages", self._request.get("messages"))]
        samples = self._generate(prompts)
        if self._request.get("stream"):
            return self._chunks("chat.completion.chunk", prompts, samples)
        contents = [{"message": {"role": "assistant", "content": sample["text"]}} for sample in samples]
        return self._choices("chat.completion", prompts, samples, contents)

    def completions(self) -> Script:
        prompts = self._prompts("prompt")
        samples = self._generate(prompts)
        if self._request.get("stream"):
            return self._chunks("text_completion", prompts, samples)
        return self._choices("text_completion", prompts, samples, [{"text": sample["text"]} for sample in samples])

    def responses(self) -> Script:
        given = self._request.get("input")
        prompts = [toy_model.from_turns([given]) if isinstance(given, str) else _conversation("input", given)]
        sample = self._generate(prompts)[0]
        read, written, text = len(prompts[0].ids), len(sample["token_ids"]), sample["text"]
        part = {"type": "output_text", "text": text, "annotations": []}
        item = {"id": "msg-0", "type": "message", "role": "assistant", "status": "completed", "content": [part]}
        begun = {
            **self._head,
            "object": "response",
            "created_at": self._head["created"],
            "status": "in_progress",
            "output": [],
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
        }
        usage = {
            "input_tokens": read,
            "output_tokens": written,
            "total_tokens": read + written,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        }
        status = "completed" if sample["finish_reason"] == "stop" else "incomplete"
        whole = begun | {"status": status, "output": [item], "usage": usage}
        if not self._request.get("stream"):
            return Script(prompts, written, json.dumps(whole))
        place = {"item_id": item["id"], "output_index": 0, "content_index": 0}
        events: list[tuple[str, Json]] = [
            ("created", {"response": begun}),
            ("output_item.added", {"output_index": 0, "item": item | {"status": "in_progress", "content": []}}),
            ("content_part.added", place | {"part": part | {"text": ""}}),
            *(("output_text.delta", place | {"delta": word, "logprobs": []}) for word in _words(text)),
            ("output_text.done", place | {"text": text, "logprobs": []}),
            ("content_part.done", place | {"part": part}),
            ("output_item.done", {"output_index": 0, "item": item}),
            ("completed", {"response": whole}),
        ]
        parts = [
            f"event: response.{kind}\n" + _event({"type": f"response.{kind}", "sequence_number": number} | event)
            for number, (kind, event) in enumerate(events)
        ]
        return Script(prompts, written, "".join(parts), ["".join(parts[:4]), *parts[4:-4]])

    def embeddings(self) -> Script:
        prompts = self._prompts("input")
        dimensions = self._whole_number("dimensions", toy_model.DIMENSIONS)
        vectors: list[Any] = [toy_model.embed(prompt, self._max_model_len, dimensions) for prompt in prompts]
        if self._request.get("encoding_format") == "base64":
            vectors = [base64.b64encode(struct.pack(f"<{dimensions}f", *vector)).decode() for vector in vectors]
        data = [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(vectors)]
        return self._pooled(prompts, {"object": "list", "data": data})

    def score(self) -> Script:
        queries = self._prompts("text_1" if "text_1" in self._request else "queries")
        documents = self._prompts("text_2" if "text_2" in self._request else "documents")
        scores = self._scores(queries, documents)
        data = [{"object": "score", "index": index, "score": score} for index, score in enumerate(scores)]
        return self._pooled(queries + documents, {"object": "list", "data": data})

    def rerank(self) -> Script:
        queries, documents = self._prompts("query"), self._prompts("documents")
        ranked = sorted(enumerate(self._scores(queries, documents)), key=lambda pair: -pair[1])
        results = [
            {"index": index, "document": {"text": documents[index].text}, "relevance_score": score}
            for index, score in ranked[: self._whole_number("top_n", len(ranked))]
        ]
        return self._pooled(queries + documents, {"results": results})

    def tokenize(self) -> Script:
        prompt = _conversation("messages", self._request.get("messages"))
        tokens = {"count": len(prompt.ids), "max_model_len": self._max_model_len, "tokens": prompt.ids}
        return Script([toy_model.from_turns(["a"])], 1, json.dumps(tokens))  # it need not fit the context

    def _prompts(self, name: str) -> list[Prompt]:
        match self._request.get(name):
            case str(text):
                return [toy_model.from_turns([text])]
            case [_, *_] as texts if all(isinstance(text, str) for text in texts):
                return [toy_model.from_turns([text]) for text in texts]
            case ids if _is_ids(ids):
                return [toy_model.from_ids(name, ids or [])]
            case [_, *_] as lists if all(map(_is_ids, lists)):
                return [toy_model.from_ids(name, ids) for ids in lists]
        raise RequestError(f"{name}: give text, token ids, or a list of either")

    def _whole_number(self, name: str, default: int) -> int:
        value = self._request.get(name) or default
        if not isinstance(value, int) or not 0 < value <= max(default, 8192):
            raise RequestError(f"{name}: give a whole number from 1 to {max(default, 8192)}")
        return value

    def _generate(self, prompts: list[Prompt]) -> list[Completion]:
        """It also truncates `prompts`, in place, where the request says so."""
        given = {name: value for name, value in self._request.items() if value is not None}
        values = {name: given[name] for name in _PARAMS if name in given}
        values["max_tokens"] = next((given[name] for name in openai_shapes.LIMIT_NAMES if name in given), None)
        params = request_checks.check_params(values, toy_model.VOCAB_SIZE, (), SamplingParams)
        asked = given.get("truncate_prompt_tokens")
        prompts[:] = [toy_model.truncated(each, asked, params["max_tokens"], self._max_model_len) for each in prompts]
        completions = [toy_model.complete(prompt, params, self._max_model_len) for prompt in prompts]
        return [completion for completion in completions for _ in range(params.get("n", 1))]

    def _scores(self, queries: list[Prompt], documents: list[Prompt]) -> list[float]:
        if len(queries) not in (1, len(documents)):
            raise RequestError("give one query, or one for each document")
        return [toy_model.similarity(*pair, self._max_model_len) for pair in zip(cycle(queries), documents)]

    def _pooled(self, prompts: list[Prompt], content: Json) -> Script:
        return Script(prompts, 1, json.dumps(self._head | content | {"usage": _usage(prompts, [])}))

    def _choices(self, kind: str, prompts: list[Prompt], samples: list[Completion], contents: list[Json]) -> Script:
        choices = [
            {"index": index, **content, "logprobs": None, "finish_reason": samples[index]["finish_reason"]}
            for index, content in enumerate(contents)
        ]
        whole = self._head | {"object": kind, "choices": choices, "usage": _usage(prompts, samples)}
        return Script(prompts, _longest(samples), json.dumps(whole))

    def _chunks(self, kind: str, prompts: list[Prompt], samples: list[Completion]) -> Script:
        head = self._head | {"object": kind}
        words = [_words(sample["text"]) for sample in samples]
        parts = [""] * max(map(len, words))
        for index, sample in enumerate(samples):
            for step, word in enumerate(words[index]):
                delta = {"content": word} if step else {"role": "assistant", "content": word}
                content: Json = {"text": word} if kind == "text_completion" else {"delta": delta}
                reason = sample["finish_reason"] if step + 1 == len(words[index]) else None
                parts[step] += _event(head | {"choices": [{"index": index, **content, "finish_reason": reason}]})
        options = self._request.get("stream_options")
        wants_usage = isinstance(options, dict) and options.get("include_usage")
        usage = _event(head | {"choices": [], "usage": _usage(prompts, samples)}) if wants_usage else ""
        return Script(prompts, _longest(samples), "".join(parts) + usage + "data: [DONE]\n\n", parts)


def _conversation(name: str, messages: Any) -> Prompt:
    if not (isinstance(messages, list) and messages and all(isinstance(message, dict) for message in messages)):
        raise RequestError(f"{name}: give a list of messages")
    return toy_model.from_turns([toy_model.text_of(message) for message in messages])


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(token, int) for token in value)


def _words(text: str) -> list[str]:
    first, *others = text.split(" ")
    return [first, *(" " + word for word in others)]


def _longest(samples: list[Completion]) -> int:
    return max(len(sample["token_ids"]) for sample in samples)


def _usage(prompts: list[Prompt], samples: list[Completion]) -> Json:
    read, written = sum(len(prompt.ids) for prompt in prompts), sum(len(sample["token_ids"]) for sample in samples)
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def _event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"
