"""An engine with no model: a token is a word, and the answer is the prompt's own words."""

import argparse
import asyncio
import struct
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from promptmill.errors import PoolError, RequestError, UsageError
from promptmill.fingerprint import REUSE, UNSET, select
from promptmill.protocol.bodies import PROMPT_ONLY, SCORING_TASKS, Answer, Body, Completion, aborted_answer
from promptmill.protocol.codec import explain
from promptmill.protocol.params import PoolingParams

from .. import EngineDeadError, EngineInfo, EngineSpec, Listener, Load, openai_shapes, request_checks
from ..adapter_files import adapter_version
from ..model_files import KnownFiles, ModelFiles, changed_at, digest_of_files, find_weights
from ..sampled_digest import sampled_digest
from ..top_ups import TopUp
from . import batching, openai, toy_model
from .toy_model import VOCAB_SIZE

_TASKS = ("generate", "embed")
_FINGERPRINT_OPTIONS = ("dtype", "kv-cache-dtype", "chat-template-content-format", "mm-processor-kwargs")


class SimOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")

    step_ms: float | None = Field(None, ge=0)
    load_ms: float = Field(0, ge=0, le=1e9)
    max_num_seqs: int = Field(1024, ge=1)
    max_num_batched_tokens: int = Field(16_384, ge=1)
    max_model_len: int = Field(131_072, ge=2)
    kv_tokens: int = Field(360_000, ge=2 * batching.BLOCK_TOKENS)
    crash_on: str | None = None
    hang_on: str | None = None
    # These change only its fingerprint.
    dtype: str = "auto"
    kv_cache_dtype: str = "auto"
    chat_template: str | None = None
    chat_template_content_format: str = "auto"
    mm_processor_kwargs: str | dict[str, Any] | None = None


def read_options(spec: EngineSpec) -> SimOptions:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for name in SimOptions.model_fields:
        parser.add_argument(f"--{name.replace('_', '-')}", f"--{name}", default=argparse.SUPPRESS)
    try:
        parsed, unknown = parser.parse_known_args(spec.options.words)
        if unknown := unknown or sorted(spec.options.keywords.keys() - SimOptions.model_fields.keys()):
            raise UsageError(f"the simulated engine has no option {unknown[0]}")
        return SimOptions(**vars(parsed) | spec.options.keywords)
    except argparse.ArgumentError as error:
        raise UsageError(str(error)) from None
    except ValidationError as error:
        raise UsageError(explain(error)) from None


@dataclass(slots=True)
class _Request:
    answer: Answer
    text: str
    stream: bool
    parts: Sequence[str] = ()  # of a streamed HTTP response
    samples: int = 1  # that are unfinished
    has_ended_sample: bool = False


class SimEngine:
    def __init__(self, spec: EngineSpec) -> None:
        self._model, self._is_follower = spec.model, spec.is_follower
        self._given = spec.options.by_name()
        self._options = options = read_options(spec)
        self._max_model_len = min(options.max_model_len, options.kv_tokens - batching.BLOCK_TOKENS)
        self._core = batching.SimCore(options.max_num_seqs, options.max_num_batched_tokens, options.kv_tokens)
        self._requests: dict[int, _Request] = {}
        self._ended: dict[int, Answer] = {}
        self._has_work = asyncio.Event()
        self._steps = 0
        self._is_paused = False

    def load(self) -> EngineInfo:
        options = self._options
        files = ModelFiles(self._model, self._given, "sim")
        with ThreadPoolExecutor(1) as thread:
            hashing = thread.submit(files.digests)
            time.sleep(options.load_ms / 1000)
        if self._is_follower:
            threading.Event().wait()
        name, given = Path(self._model).name, select(REUSE, self._given)
        fingerprint = {field: str(given[field] or UNSET) for field in _FINGERPRINT_OPTIONS}
        fingerprint |= {"engine": "sim", "weights": name, "max-model-len": str(options.max_model_len)}
        limits = self._max_model_len, options.max_num_seqs, options.max_num_batched_tokens
        return EngineInfo(
            *limits,
            has_chat_template=False,
            default_sampling_params={},
            cache_tokens=options.kv_tokens,
            fingerprint=fingerprint | hashing.result(),
            old_fingerprint={"weights": name},
            files_changed_at=files.changed_at,
        )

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
            request, step = self._requests[sequence.id], sequence.generated
            # A request's samples are all alike, so the first speaks for them all.
            if request.stream and step + 1 < sequence.length and not sequence.sample:
                said = Answer(response=(200, "".join(request.parts[step : step + 1]))) if request.parts else None
                listener.progressed(sequence.id, said or self._part(sequence.id, step, step + 1))
        for sequence in self._core.end_step():
            request = self._requests[sequence.id]
            request.samples -= 1
            if not request.has_ended_sample:
                request.has_ended_sample, request.answer["cached_tokens"] = True, sequence.cached_tokens
            if not request.samples:
                listener.finished(sequence.id, self._requests.pop(sequence.id).answer)
        listener.stepped()

    def add(self, requests: Sequence[tuple[int, Body]]) -> None:
        for request_id, body in requests:
            try:
                self._add(request_id, body)
            except RequestError as error:
                self._ended[request_id] = Answer(error=(error.code, error.message))
        self._has_work.set()

    def hurry(self, request_ids: Sequence[int]) -> None:
        self._core.hurry(set(request_ids))

    def drop(self, request_ids: Sequence[int]) -> None:
        for request_id in request_ids:
            self._requests.pop(request_id, None)
            self._ended.pop(request_id, None)
        self._core.drop(set(request_ids))

    def abort(self, request_ids: Sequence[int]) -> None:
        lengths = {request_id: max(its.values()) for request_id, its in self.sample_lengths().items()}
        answers = {each: self._part(each, 0, lengths.get(each, 0)) for each in request_ids if each in self._requests}
        self.drop(list(answers))
        for answer in answers.values():
            answer["aborted"] = True
            for sample in answer["outputs"]:
                sample["finish_reason"] = "abort"
        self._ended |= answers
        self._has_work.set()

    def current_load(self) -> Load:
        cache, running = self._core.cache, len(self._core.running)
        return Load(self._steps, running + len(self._core.waiting), running, cache.in_use / cache.capacity)

    def started(self) -> set[int]:
        partly_done = {request_id for request_id, request in self._requests.items() if request.has_ended_sample}
        return partly_done | self.sample_lengths().keys()

    def generated(self) -> dict[int, int]:
        return {request_id: sum(lengths.values()) for request_id, lengths in self.sample_lengths().items()}

    def sample_lengths(self) -> dict[int, dict[int, int]]:
        lengths: dict[int, dict[int, int]] = {}
        preempted = [sequence for sequence in self._core.waiting if sequence.generated]
        for sequence in self._core.running + preempted:
            lengths.setdefault(sequence.id, {})[sequence.sample] = sequence.generated
        return lengths

    async def pause(self, *, clear_cache: bool) -> None:
        self._is_paused = True
        if clear_cache:
            self._core.cache.clear()

    async def resume(self) -> None:
        self._is_paused = False
        self._has_work.set()

    def check_can_sleep(self) -> None:
        """It always can."""

    async def sleep(self, level: int) -> None:
        self._core.cache.clear()

    async def wake(self, tags: list[str]) -> None:
        """It has no memory to take back."""

    async def check_weights(self, path: str) -> None:
        if not Path(path).exists():
            raise PoolError(f"there are no weights at {path}")

    async def load_weights(self, path: str | None) -> KnownFiles:
        self._core.cache.clear()
        name = Path(self._model).name
        files = find_weights(path, {}) if path else ModelFiles(self._model, {}, "sim").weights
        digest = await asyncio.to_thread(digest_of_files, files) if files or path else name
        old_digest = sampled_digest(file for file in files if file.suffix == ".safetensors") if path else name
        return KnownFiles(digest, old_digest, changed_at(files))

    async def add_adapter(self, name: str, path: str) -> None:
        adapter_version(name, path)

    async def remove_adapter(self, name: str) -> None:
        """An adapter changes nothing but the cache's keys."""

    async def ask(self, method: str, arguments: dict[str, Any]) -> Any:
        match method:
            case "tokenize":
                return toy_model.token_ids(arguments["text"].split())
            case "detokenize":
                return " ".join(map(str, arguments["token_ids"]))
            case "get_supported_tasks":
                return list(_TASKS)
            case "reset_prefix_cache":
                self._core.cache.clear()
                return not self._core.running
            case "collective_rpc":
                raise PoolError(f"the simulated engine has no method {arguments['method']!r}")
        return None

    def _part(self, request_id: int, start: int, end: int) -> Answer:
        """The answer with only these of its words."""
        answer = self._requests[request_id].answer.copy()
        if "outputs" not in answer:
            return aborted_answer()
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
        if body.task == "http":
            self._add_http(request_id, body)
            return
        task = body.task
        if task == "encode":
            task = request_checks.read_params(body.params, VOCAB_SIZE, kind=PoolingParams).get("task") or "embed"
        if task not in (*_TASKS, *SCORING_TASKS, "score"):
            raise RequestError(f"the simulated engine has no task {task!r}", "unsupported")
        if body.prompt_token_ids is not None:
            prompt = toy_model.from_ids("prompt_token_ids", body.prompt_token_ids)
        else:
            prompt = toy_model.from_turns(
                [toy_model.text_of(turn) for turn in body.messages or ()]
                or [body.prompt or body.document or body.query or ""]
            )
        params = _read_params(body.params) if task == "generate" else {"max_tokens": 1}
        if asked := (body.tokenization or {}).get("truncate_prompt_tokens"):
            prompt = toy_model.truncated(prompt, asked, params.get("max_tokens"), self._max_model_len)
        if body.prompt_only:
            self._ended[request_id] = Answer(task=PROMPT_ONLY, prompt=prompt.text, prompt_token_ids=prompt.ids)
            return
        answer, steps = Answer(prompt_tokens=len(prompt.ids)), 1
        if task in SCORING_TASKS:
            answer = toy_model.score(body, prompt, self._max_model_len)
        elif body.documents:
            query, most = toy_model.from_turns([body.query or ""]), self._max_model_len
            scores = [toy_model.similarity(query, toy_model.from_turns([each]), most) for each in body.documents]
            answer["task"], answer["data"] = "scores", ([len(scores)], struct.pack(f"<{len(scores)}f", *scores))
        elif task != "generate":
            vector = toy_model.embed(prompt, self._max_model_len)
            if task == "score":
                vector = [toy_model.similarity(toy_model.from_turns([body.query or ""]), prompt, self._max_model_len)]
            answer["task"], answer["data"] = task, ([len(vector)], struct.pack(f"<{len(vector)}f", *vector))
        else:
            completion = toy_model.complete(prompt, params, self._max_model_len)
            answer["outputs"], steps = [completion] * params.get("n", 1), len(completion["token_ids"])
            if body.kept:
                can_continue = body.kept.prompt_tokens == len(prompt.ids) and not params.get("structured_outputs")
                top_up = TopUp(body.kept, params.get("n", 1), can_continue=can_continue)
                answer = top_up.answer([answer | {"outputs": [completion] * (len(top_up.cut) + len(top_up.new))}])
            if params.get("prompt_logprobs") is not None:
                answer["prompt_logprobs"] = toy_model.prompt_logprobs(prompt)
        if body.echo:
            answer["prompt"], answer["prompt_token_ids"] = prompt.text, prompt.ids
        request = _Request(answer, prompt.text or "", body.stream, samples=params.get("n", 1))
        self._start(request_id, body, request, prompt.ids, steps)

    def _add_http(self, request_id: int, body: Body) -> None:
        try:
            given = openai_shapes.read_request(body)
            note = openai_shapes.fit_to_context(given, body, self._max_model_len)
            script = openai.write_script(body.url or "", given, self._model, self._max_model_len)
        except RequestError as error:
            self._ended[request_id] = Answer(response=(400, openai.refusal(error)))
            return
        text = "\n".join(prompt.text or "" for prompt in script.prompts)
        request = _Request(openai_shapes.to_answer(200, script.text) | note, text, bool(script.parts), script.parts)
        # The longest prompt stands for them all in the cache and in the costs.
        self._start(request_id, body, request, max((prompt.ids for prompt in script.prompts), key=len), script.steps)

    def _start(self, request_id: int, body: Body, request: _Request, prompt: list[int], steps: int) -> None:
        if body.lora:
            request.answer["lora"] = adapter_version(*body.lora)
        self._requests[request_id] = request
        salt = (body.cache_salt or "") + request.answer.get("lora", "")
        length = min(steps, self._max_model_len - len(prompt))
        self._core.add(batching.Sequence(request_id, prompt, length, salt), request.samples)

    async def _misbehave(self) -> None:
        if self._is_running(self._options.crash_on):
            raise EngineDeadError(f"the simulated engine crashed on {self._options.crash_on!r}")
        if self._is_running(self._options.hang_on):
            await asyncio.Event().wait()

    def _is_running(self, text: str | None) -> bool:
        return text is not None and any(text in self._requests[each.id].text for each in self._core.running)


@lru_cache(maxsize=256)
def _read_params(packed: bytes) -> dict[str, Any]:
    return request_checks.read_params(packed, VOCAB_SIZE)
