"""An engine with no model: a token is a word, and the answer is the prompt's own words."""

import argparse
import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NoReturn
from zlib import crc32

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from promptmill.errors import PoolError, RequestError, UsageError
from promptmill.protocol.bodies import Answer, Body, Completion
from promptmill.protocol.codec import explain

from . import EngineDeadError, EngineInfo, EngineSpec, Listener, Load, checks, sim_core
from .checks import adapter_version

VOCAB_SIZE = 2**20


class SimOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")

    step_ms: float | None = Field(None, ge=0)
    max_num_seqs: int = Field(1024, ge=1)
    max_num_batched_tokens: int = Field(16_384, ge=1)
    max_model_len: int = Field(131_072, ge=2)
    kv_tokens: int = Field(360_000, ge=2 * sim_core.BLOCK_TOKENS)
    crash_on: str | None = None
    hang_on: str | None = None


def read_options(spec: EngineSpec) -> SimOptions:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for name in SimOptions.model_fields:
        parser.add_argument(f"--{name.replace('_', '-')}", f"--{name}", default=argparse.SUPPRESS)
    try:
        parsed, unknown = parser.parse_known_args(spec.arguments)
        if unknown := unknown or sorted(spec.options.keys() - SimOptions.model_fields.keys()):
            raise UsageError(f"the simulated engine has no option {unknown[0]}")
        return SimOptions(**vars(parsed) | spec.options)
    except argparse.ArgumentError as error:
        raise UsageError(str(error)) from None
    except ValidationError as error:
        raise UsageError(explain(error)) from None


@dataclass(slots=True)
class _Request:
    answer: Answer
    text: str
    stream: bool


class SimEngine:
    def __init__(self, spec: EngineSpec) -> None:
        self._options = options = read_options(spec)
        self._max_model_len = min(options.max_model_len, options.kv_tokens - sim_core.BLOCK_TOKENS)
        self._core = sim_core.SimCore(options.max_num_seqs, options.max_num_batched_tokens, options.kv_tokens)
        self._requests: dict[int, _Request] = {}
        self._ended: dict[int, Answer] = {}
        self._has_work = asyncio.Event()
        self._steps = 0
        self._is_paused = False

    def load(self) -> EngineInfo:
        options = self._options
        return EngineInfo(self._max_model_len, options.max_num_seqs, options.max_num_batched_tokens, False, {})

    async def run(self, listener: Listener) -> NoReturn:
        while True:
            await self._has_work.wait()
            while self._ended:
                listener.finished(*self._ended.popitem())
            if not self._requests or self._is_paused:
                self._has_work.clear()
                continue
            cost_s = self.begin_step()
            await self._misbehave()
            await asyncio.sleep(cost_s if self._options.step_ms is None else self._options.step_ms / 1000)
            if not self._is_paused:
                self.end_step(listener)

    def begin_step(self) -> float:
        """Returns what the step costs, in seconds. With `end_step`, this drives the engine in virtual time."""
        return self._core.begin_step()

    def end_step(self, listener: Listener) -> None:
        self._steps += 1
        for sequence in self._core.running:
            if self._requests[sequence.id].stream and sequence.generated + 1 < sequence.length:
                listener.progressed(sequence.id, self._part(sequence.id, sequence.generated, sequence.generated + 1))
        for sequence in self._core.end_step():
            answer = self._requests.pop(sequence.id).answer
            answer["cached_tokens"] = sequence.cached_tokens
            listener.finished(sequence.id, answer)
        listener.stepped()

    def add(self, requests: Sequence[tuple[int, Body]]) -> None:
        for request_id, body in requests:
            try:
                self._add(request_id, body)
            except RequestError as error:
                self._ended[request_id] = Answer(error=(error.code, error.message))
        self._has_work.set()

    def drop(self, request_ids: Sequence[int]) -> None:
        for request_id in request_ids:
            self._requests.pop(request_id, None)
            self._ended.pop(request_id, None)
        self._core.drop(set(request_ids))

    def abort(self, request_ids: Sequence[int]) -> None:
        generated = self.generated()
        answers = {each: self._part(each, 0, generated.get(each, 0)) for each in request_ids if each in self._requests}
        self.drop(list(answers))
        for answer in answers.values():
            answer["aborted"] = True
            for sample in answer["outputs"]:
                sample["finish_reason"] = "abort"
        self._ended |= answers
        self._has_work.set()

    def current_load(self) -> Load:
        cache = self._core.cache
        return Load(self._steps, len(self._requests), len(self._core.running), cache.in_use / cache.capacity)

    def generated(self) -> dict[int, int]:
        return {sequence.id: sequence.generated for sequence in self._core.running}

    def sample_lengths(self) -> dict[int, dict[int, int]]:
        return {
            request_id: dict.fromkeys(range(len(self._requests[request_id].answer["outputs"])), tokens)
            for request_id, tokens in self.generated().items()
        }

    async def pause(self, *, clear_cache: bool) -> None:
        self._is_paused = True
        if clear_cache:
            self._core.cache.clear()

    async def resume(self) -> None:
        self._is_paused = False
        self._has_work.set()

    async def sleep(self, level: int) -> None:
        self._core.cache.clear()

    async def wake(self, tags: list[str]) -> None:
        """It has no memory to take back."""

    async def check_weights(self, path: str) -> None:
        if not Path(path).exists():
            raise PoolError(f"there are no weights at {path}")

    async def load_weights(self, path: str | None) -> None:
        self._core.cache.clear()

    async def add_adapter(self, name: str, path: str) -> None:
        adapter_version(name, path)

    async def remove_adapter(self, name: str) -> None:
        """An adapter changes nothing but the cache's keys."""

    async def ask(self, method: str, arguments: dict[str, Any]) -> Any:
        match method:
            case "tokenize":
                return token_ids(arguments["text"].split())
            case "detokenize":
                return " ".join(map(str, arguments["token_ids"]))
            case "get_supported_tasks":
                return ["generate"]
            case "reset_prefix_cache":
                self._core.cache.clear()
                return not self._core.running
            case "collective_rpc":
                raise PoolError(f"the simulated engine has no method {arguments['method']!r}")
        return None

    def _part(self, request_id: int, start: int, end: int) -> Answer:
        """The answer with only these of its words."""
        answer = self._requests[request_id].answer.copy()
        whole = answer["outputs"][0]
        text = " " * bool(start) + " ".join(whole["text"].split(" ")[start:end])
        part = Completion(text=text, token_ids=whole["token_ids"][start:end], finish_reason=None)
        if "logprobs" in whole:
            part["logprobs"] = whole["logprobs"][start:end]
        answer["outputs"] = [part | {"index": index} for index in range(len(answer["outputs"]))]
        if start:
            answer = Answer(outputs=answer["outputs"])
        return answer

    def _add(self, request_id: int, body: Body) -> None:
        if body.task != "generate":
            raise RequestError(f"the simulated engine only generates, and has no task {body.task!r}", "unsupported")
        params = _read_params(body.params)
        if body.prompt_token_ids is not None:
            checks.check_token_ids("prompt_token_ids", body.prompt_token_ids, VOCAB_SIZE)
            text, prompt = None, body.prompt_token_ids
            said, said_ids = [str(token) for token in prompt], prompt
        else:
            turns = [_text_of(message) for message in body.messages] if body.messages else [body.prompt or ""]
            text, said = "\n".join(turns), turns[-1].split()
            prompt = token_ids(text.split())
            said_ids = prompt[len(prompt) - len(said) :]
        room = checks.room_after(len(prompt), self._max_model_len)
        completion = _complete(said, said_ids, min(params.get("max_tokens") or room, room), params)
        answer = Answer(outputs=[completion] * params.get("n", 1), prompt_tokens=len(prompt))
        if body.lora:
            answer["lora"] = adapter_version(*body.lora)
        if body.echo:
            answer["prompt"], answer["prompt_token_ids"] = text, prompt
        self._requests[request_id] = _Request(answer, text or "", body.stream)
        salt = (body.cache_salt or "") + answer.get("lora", "")
        self._core.add(sim_core.Sequence(request_id, prompt, len(completion["token_ids"]), salt))

    async def _misbehave(self) -> None:
        if self._is_running(self._options.crash_on):
            raise EngineDeadError(f"the simulated engine crashed on {self._options.crash_on!r}")
        if self._is_running(self._options.hang_on):
            await asyncio.Event().wait()

    def _is_running(self, text: str | None) -> bool:
        return text is not None and any(text in self._requests[each.id].text for each in self._core.running)


def token_ids(words: list[str]) -> list[int]:
    return [crc32(word.encode()) % VOCAB_SIZE for word in words]


@lru_cache(maxsize=256)
def _read_params(packed: bytes) -> dict[str, Any]:
    return checks.read_params(packed, VOCAB_SIZE)


def _text_of(message: dict[str, Any]) -> str:
    match message.get("content"):
        case _ if not isinstance(message.get("role"), str):
            raise RequestError("messages: each message needs a role")
        case str(text):
            return text
        case list(parts):
            return " ".join(str(part.get("text", "")) for part in parts if isinstance(part, dict))
        case None:
            return ""
    raise RequestError("messages: content should be text or a list of parts")


def _complete(words: list[str], ids: list[int], limit: int, params: dict[str, Any]) -> Completion:
    endless = bool(words) and params.get("ignore_eos", False)
    reason = "length" if endless or limit < len(words) else "stop"
    if endless:
        words, ids = list(islice(cycle(words), limit)), list(islice(cycle(ids), limit))
    completion = Completion(text=" ".join(words[:limit]), token_ids=ids[:limit], finish_reason=reason)
    stops = params.get("stop") or []
    for stop in [stops] if isinstance(stops, str) else stops:
        before, found, _ = completion["text"].partition(stop)
        if found:
            ids = ids[: len((before + found).split())]
            completion = Completion(text=before, token_ids=ids, finish_reason="stop", stop_reason=stop)
    if params.get("logprobs") is not None:
        completion["cumulative_logprob"] = 0.0
        completion["logprobs"] = [{t: (0.0, 1, w)} for t, w in zip(completion["token_ids"], words, strict=False)]
    return completion
