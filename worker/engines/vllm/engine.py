"""vLLM behind the `Engine` protocol, through `AsyncLLM`, whose core runs the step loop in its own process.

`LLMEngine.step()` would be simpler, but it hangs when the core dies, cannot pause, and loses the tokens of an aborted
request.
"""

import asyncio
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import asdict
from functools import partial
from itertools import islice
from typing import Any, NoReturn

from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.metrics.loggers import StatLoggerBase

from promptmill.errors import PoolError, PromptmillError, RequestError
from promptmill.protocol.bodies import Answer, Body, aborted_answer
from promptmill.protocol.deltas import extend

from .. import CANNOT_START, EngineDeadError, EngineInfo, EngineSpec, Listener, Load
from . import options, versions
from .adapters import Adapters
from .controls import Controls
from .failure_causes import Log, in_brief, is_refusal
from .fingerprint import Fingerprinter
from .requests import downloads, media_cache, parsers
from .requests.answers import to_answer
from .requests.openai import OpenAIApp
from .requests.prompt_only import prompt_only_answer
from .requests.request_preparer import Prepared, Ready, RequestPreparer, Unrendered, as_request_error
from .requests.scoring import Scored
from .requests.top_ups import TopUps
from .scheduling.cache_layout import Layout
from .scheduling.urgent_rows import URGENT
from .startup import advice, attention_choice, configuration, core_start, memory, tokenizer_copies
from .startup.follower import follow
from .steps import Steps

_PREPARE_ROWS = 64  # prepared together; few enough that the engine soon has the first
_WATCH_S = 0.1
_SLOW_DOWNLOAD_S = 1.0
# The ids that vLLM's server has given to the requests of the OpenAI body which this task serves.
_server_ids: ContextVar[list[str]] = ContextVar("server_ids")
_is_urgent = ContextVar("is_urgent", default=False)  # of the request which this task serves


class _Llm(AsyncLLM):  # type: ignore[misc]
    async def add_request(self, request_id: str, *args: Any, **kwargs: Any) -> Any:
        _server_ids.get([]).append(request_id)
        if _is_urgent.get():
            kwargs["priority"] = URGENT
        return await super().add_request(request_id, *args, **kwargs)


class VllmEngine(Controls):
    def __init__(self, spec: EngineSpec) -> None:
        super().__init__(spec)
        self._log = Log(spec.log)
        self._unprepared: dict[int, Body] = {}
        self._urgent: set[int] = set()  # among those
        self._has_input = asyncio.Event()
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._server_ids: dict[int, list[str]] = {}
        self._aborting: set[asyncio.Task[None]] = set()
        self._downloads = downloads.Downloads()
        self._ranks = spec.parallel_sizes.get("data_parallel_size", 1)
        self._steps = Steps(self._ranks)
        self._listener: Listener | None = None
        self._slot: AbstractAsyncContextManager[None] = nullcontext()

    def load(self) -> EngineInfo:
        own_config = None
        try:
            given = options.Options(self._spec)
            parsers.import_plugins(given)
            fingerprinter = None if self._spec.is_follower else Fingerprinter(given)
            own_config = configuration.vllms_own(given)
            setup = configuration.set_up(self._spec, given, own_config)
            config = setup.config
            if fingerprinter is None:
                follow(config, self._log)
            self._llm = core_start.watched(lambda: self._start(config), self._log)
            media_cache.keep_in_renderer(self._llm.renderer)
            self._preparer = RequestPreparer(self._llm, given)
            self._top_ups = TopUps(self._llm)
            self._adapters = Adapters(self._llm)
            self._openai = OpenAIApp(self._llm, given, self._adapters, self._preparer.prompts)
            fingerprint = fingerprinter.finish(self._llm)
            self._note_tensors()
        except PromptmillError:
            raise
        except Exception as error:
            raise self._failed_start(error, may_be_ours=own_config is not None) from None
        slots = memory.slots(config, self._spec.placement, given=given.engine.max_num_seqs is not None)
        if slots < memory.full_batch(config):
            # Kept here, since a `max_num_seqs` of its own would make this engine compile the model again.
            self._slot = asyncio.Semaphore(slots)
        self._info = EngineInfo(
            max_model_len=config.model_config.max_model_len,
            max_num_seqs=slots,
            max_num_batched_tokens=config.scheduler_config.max_num_batched_tokens * self._ranks,
            has_chat_template=self._preparer.prompts.has_chat_template(),
            default_sampling_params=self._preparer.default_params,
            is_pooling=config.model_config.runner_type == "pooling",
            tokenizer=config.model_config.tokenizer,
            tokenizer_revision=versions.commit_of(config.model_config.tokenizer_revision),
            cache_blocks=memory.cache_blocks(config),
            fewer_cache_blocks=memory.fewer_cache_blocks(config),
            side_workers=setup.side_workers,
            side_cache_bytes=setup.side_cache_bytes,
            fingerprint=fingerprint.fields,
            old_fingerprint=fingerprint.old_fields,
            files_changed_at=fingerprint.files_changed_at,
            shared_attention_reason=setup.shared_attention_reason,
            speculation=setup.speculation,
            speculation_reason=setup.speculation_reason,
            is_quick_start=setup.is_quick_start,
            is_seeded=given.has_seed,
        )
        return self._info

    def _failed_start(self, error: Exception, *, may_be_ours: bool) -> PoolError:
        """The error for the user. Of the causes that we give advice on, only a lack of cache can be our speed-ups'."""
        traceback.print_exc()
        in_core = "initialization failed" in str(error)
        cause = (in_core and self._log.last_exception()) or in_brief(error)
        given = self._spec.options.by_name()
        token_is_given = isinstance(given.get("hf-token"), str)
        if sentence := advice.for_failed_start(error, cause, self._spec.model, token_is_given=token_is_given):
            may_be_ours = advice.is_narrow_lack_of_cache(cause, size_is_given="kv-cache-memory-bytes" in given)
        return PoolError(sentence or cause, None if may_be_ours else CANNOT_START)

    def _start(self, config: Any) -> Any:
        on_step = self._on_step

        class StepLogger(StatLoggerBase):  # type: ignore[misc]
            def __init__(self, *_: Any, **__: Any) -> None:
                pass

            def record(self, scheduler_stats: Any, *_: Any, engine_idx: int = 0, **__: Any) -> None:
                if scheduler_stats is not None:
                    on_step(engine_idx, scheduler_stats)

            def log_engine_initialized(self) -> None:
                pass

        with tokenizer_copies.made_when_needed():
            llm = _Llm.from_vllm_config(
                config, usage_context=options.USAGE_CONTEXT, stat_loggers=[StepLogger], disable_log_stats=True
            )
        versions.stop_token_statistics(llm)
        return llm

    async def run(self, listener: Listener) -> NoReturn:
        self._listener = listener
        self._downloads.watch()
        self._preparer.know_tasks(await core_start.first_answer(self._llm.get_supported_tasks(), self._llm, self._log))
        self._log.skip_to_end()
        await attention_choice.confirm(self._llm, self._info)
        await self._count_cache()
        feeding = asyncio.create_task(self._feed(listener))
        while not (self._llm.errored or feeding.done()):
            await asyncio.sleep(_WATCH_S)
        if feeding.done():
            feeding.result()
        raise EngineDeadError(self._log.last_exception() or "the engine's core process died")

    async def _count_cache(self) -> None:
        """Only the core knows how the layers were grouped, and it cannot be asked before the loop runs."""
        groups = await self._llm.engine_core.call_utility_async("get_kv_cache_group_metadata")
        layout = Layout.as_described(groups)
        info, blocks = self._info, self._llm.vllm_config.cache_config.num_gpu_blocks or 0
        info.cache_tokens, info.cache_costs = layout.cache_tokens(blocks), asdict(layout.costs())
        if layout.has_states:
            info.max_num_seqs = min(info.max_num_seqs, layout.most_rows(blocks))

    def add(self, requests: Sequence[tuple[int, Body]]) -> None:
        self._unprepared.update(requests)
        self._has_input.set()

    def hurry(self, request_ids: Sequence[int]) -> None:
        self._urgent.update(request_ids)
        self._unprepared = {each: self._unprepared[each] for each in sorted(self._urgent)} | self._unprepared

    def drop(self, request_ids: Sequence[int]) -> None:
        self._urgent.difference_update(request_ids)
        for request_id in request_ids:
            self._unprepared.pop(request_id, None)
            if task := self._tasks.pop(request_id, None):
                task.cancel()

    def abort(self, request_ids: Sequence[int]) -> None:
        """vLLM ends those that it is generating for. The others have no tokens to give."""
        generating = self.sample_lengths().keys() & request_ids
        others = [
            each for each in request_ids if each not in generating and (each in self._tasks or each in self._unprepared)
        ]
        self.drop(others)
        assert self._listener
        for request_id in others:
            self._listener.finished(request_id, aborted_answer())
        task = asyncio.create_task(self._llm.abort([str(request_id) for request_id in generating]))
        self._aborting.add(task)
        task.add_done_callback(self._aborting.discard)

    def current_load(self) -> Load:
        downloading = self._downloads.waiting_requests()
        sequences = max(len(self._tasks) - downloading, self._llm.output_processor.get_num_unfinished_requests())
        return Load(
            self._steps.count,
            sequences + len(self._unprepared),
            min(self._steps.running, sequences),
            self._steps.cache_usage,
            downloading,
            self._downloads.waiting_requests(_SLOW_DOWNLOAD_S),
        )

    def started(self) -> set[int]:
        """Samples start in order. If a request's first one is not among the unfinished, it has finished."""
        partly_done = {request_id for request_id, lengths in self.sample_lengths().items() if 0 not in lengths}
        return partly_done | {request_id for request_id, tokens in self.generated().items() if tokens}

    def generated(self) -> dict[int, int]:
        owners = {server_id: request_id for request_id, its in self._server_ids.items() for server_id in its}
        tokens = Counter({request_id: sum(lengths.values()) for request_id, lengths in self.sample_lengths().items()})
        for state in self._llm.output_processor.request_states.values() if owners else ():
            if state.detokenizer and state.external_req_id in owners:
                tokens[owners[state.external_req_id]] += state.detokenizer.num_output_tokens()
        return tokens

    def sample_lengths(self) -> dict[int, dict[int, int]]:
        lengths: dict[int, dict[int, int]] = {}
        for state in self._llm.output_processor.request_states.values():
            if state.detokenizer and state.external_req_id.isdigit():
                its = lengths.setdefault(int(state.external_req_id), {})
                its[state.request_index] = state.detokenizer.num_output_tokens()
        return lengths

    def _on_step(self, rank: int, stats: Any) -> None:
        self._steps.note(rank, stats)
        if self._listener:
            self._listener.stepped()

    async def _feed(self, listener: Listener) -> None:
        loop, thread = asyncio.get_running_loop(), ThreadPoolExecutor(1, "prepare")
        while await self._has_input.wait():
            batch = dict(islice(self._unprepared.items(), _PREPARE_ROWS))
            if not batch:
                self._has_input.clear()
                continue
            results = await loop.run_in_executor(thread, self._preparer.prepare, list(batch.values()))
            await self.is_running.wait()  # some versions of vLLM refuse requests during a pause
            for request_id, prepared in zip(batch, results, strict=True):
                if (body := self._unprepared.pop(request_id, None)) is not None:  # unless it was dropped meanwhile
                    _is_urgent.set(request_id in self._urgent)  # The task starts with a copy of it.
                    self._urgent.discard(request_id)
                    self._tasks[request_id] = loop.create_task(self._serve(request_id, body, prepared, listener))

    async def _serve(
        self,
        request_id: int,
        body: Body,
        prepared: Ready | RequestError | None,
        listener: Listener,
    ) -> None:
        def on_delta(delta: Answer) -> None:
            listener.progressed(request_id, delta)

        downloads.owner.set(request_id)
        try:
            if isinstance(prepared, RequestError):
                raise prepared
            if isinstance(prepared, Unrendered):
                prepared = await self._preparer.render(body, prepared)
            lora = await self._adapters.get(*body.lora) if body.lora else None
            async with nullcontext() if _is_urgent.get() else self._slot:
                await self.is_running.wait()  # a pause may have begun while it waited
                if body.prompt_only:
                    answer = prompt_only_answer(prepared)
                elif isinstance(prepared, Prepared):
                    generate = partial(self._generate, request_id, body, lora=lora, on_delta=on_delta)
                    answer = await (
                        self._top_ups.run(body.kept, prepared, generate) if body.kept else generate(prepared)
                    )
                elif isinstance(prepared, Scored):
                    answer = await prepared.run(self._llm, f"scored-{request_id}", lora)
                elif prepared:
                    answer = await prepared.run(self._llm, f"pooled-{request_id}", lora, echo=body.echo)
                else:
                    answer = await self._answer_openai_body(request_id, body, lora, on_delta)
            if self._preparer.prompts.gets_second_bos(body.prompt, body.tokenization):
                answer["note"] = "second_bos"
            if lora:
                answer["lora"] = lora.lora_name
        except Exception as error:
            refusal = as_request_error(error)
            if not (is_refusal(error) or self._llm.errored):
                traceback.print_exc()
                refusal.code = "engine_error"
            answer = Answer(error=(refusal.code, refusal.message))
        # If the engine has died, this request is not at fault yet, and `run` is about to report it.
        if not self._llm.errored and request_id in self._tasks:
            del self._tasks[request_id]
            listener.finished(request_id, answer)

    async def _answer_openai_body(
        self, request_id: int, body: Body, lora: Any, on_delta: Callable[[Answer], None]
    ) -> Answer:
        _server_ids.set(self._server_ids.setdefault(request_id, []))
        try:
            return await self._openai.answer(body, lora, on_delta)
        finally:
            del self._server_ids[request_id]

    async def _generate(
        self, request_id: int, body: Body, prepared: Prepared, lora: Any, on_delta: Callable[[Answer], None]
    ) -> Answer:
        answer = Answer()
        async for output in self._llm.generate(
            prepared.prompt,
            prepared.params,
            str(request_id),
            lora_request=lora,
            trace_headers=body.trace_headers,
            **prepared.parser_arguments,
        ):
            if not body.stream:
                answer = to_answer(output, echo=body.echo)
                continue
            delta = to_answer(output, echo=body.echo and not answer)
            extend(answer, delta)
            if not output.finished:
                on_delta(delta)
        if prepared.parser:
            for completion in answer.get("outputs", ()):
                prepared.parser.parse(completion)
        return answer
