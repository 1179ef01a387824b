"""vLLM behind the `Engine` protocol, through `AsyncLLM`, whose core runs the step loop in its own process."""

import asyncio
import traceback
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any, NoReturn

from vllm.v1.engine import exceptions
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.metrics.loggers import StatLoggerBase

from promptmill.errors import PoolError, PromptmillError, RequestError
from promptmill.protocol.bodies import Answer, Body

from .. import EngineDeadError, EngineInfo, EngineSpec, Listener, Load
from . import memory, options
from .answers import to_answer
from .causes import Log, in_brief
from .intake import Intake, Prepared, as_request_error

_INTAKE_ROWS = 64  # prepared together; few enough that the engine soon has the first
_WATCH_S = 0.1


class VllmEngine:
    def __init__(self, spec: EngineSpec) -> None:
        self._spec = spec
        self._log = Log(spec.log)
        self._unprepared: dict[int, Body] = {}
        self._has_input = asyncio.Event()
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._steps = self._running = 0
        self._cache_usage = 0.0
        self._listener: Listener | None = None

    def load(self) -> EngineInfo:
        try:
            config = options.engine_config(options.engine_arguments(self._spec))
            sides, side_cache_bytes = memory.fit(config, self._spec.placement)
            self._llm = self._start(config)
            self._intake = Intake(self._llm)
        except PromptmillError:
            raise
        except Exception as error:
            in_core = "initialization failed" in str(error)
            cause = (in_core and self._log.last_exception()) or in_brief(error)
            traceback.print_exc()
            raise PoolError(cause) from None
        self._log.skip_to_end()
        seats = config.scheduler_config.max_num_seqs
        return EngineInfo(
            max_model_len=config.model_config.max_model_len,
            max_num_seqs=min(seats, memory.SIDE_SEQUENCES) if self._spec.placement.side_cache_bytes else seats,
            max_num_batched_tokens=config.scheduler_config.max_num_batched_tokens,
            has_chat_template=self._intake.has_chat_template(),
            default_sampling_params=self._intake.default_params,
            cache_blocks=config.cache_config.num_gpu_blocks,
            sides=sides,
            side_cache_bytes=side_cache_bytes,
        )

    def _start(self, config: Any) -> Any:
        on_step = self._on_step

        class StepLogger(StatLoggerBase):  # type: ignore[misc]
            def __init__(self, *_: Any, **__: Any) -> None:
                pass

            def record(self, scheduler_stats: Any, *_: Any, **__: Any) -> None:
                if scheduler_stats is not None:
                    on_step(scheduler_stats)

            def log_engine_initialized(self) -> None:
                pass

        llm = AsyncLLM.from_vllm_config(
            config, usage_context=options.USAGE_CONTEXT, stat_loggers=[StepLogger], disable_log_stats=True
        )
        # The core goes on reporting each step. This only stops the bookkeeping for each token.
        llm.log_stats = llm.output_processor.log_stats = False
        return llm

    async def run(self, listener: Listener) -> NoReturn:
        self._listener = listener
        feeding = asyncio.create_task(self._feed(listener))
        while not (self._llm.errored or feeding.done()):
            await asyncio.sleep(_WATCH_S)
        if feeding.done():
            feeding.result()
        raise EngineDeadError(self._log.last_exception() or "the engine's core process died")

    def add(self, requests: Sequence[tuple[int, Body]]) -> None:
        self._unprepared.update(requests)
        self._has_input.set()

    def drop(self, request_ids: Sequence[int]) -> None:
        for request_id in request_ids:
            self._unprepared.pop(request_id, None)
            if task := self._tasks.pop(request_id, None):
                task.cancel()

    def current_load(self) -> Load:
        sequences = max(len(self._tasks), self._llm.output_processor.get_num_unfinished_requests())
        return Load(self._steps, sequences + len(self._unprepared), min(self._running, sequences), self._cache_usage)

    def generated(self) -> dict[int, int]:
        tokens: dict[int, int] = {}
        for state in self._llm.output_processor.request_states.values():
            if state.detokenizer and state.external_req_id.isdigit():
                request_id = int(state.external_req_id)
                tokens[request_id] = tokens.get(request_id, 0) + state.detokenizer.num_output_tokens()
        return tokens

    def _on_step(self, stats: Any) -> None:
        self._steps += 1
        self._running, self._cache_usage = stats.num_running_reqs, stats.kv_cache_usage
        if self._listener:
            self._listener.stepped()

    async def _feed(self, listener: Listener) -> None:
        loop, thread = asyncio.get_running_loop(), ThreadPoolExecutor(1, "intake")
        while await self._has_input.wait():
            batch = dict(islice(self._unprepared.items(), _INTAKE_ROWS))
            if not batch:
                self._has_input.clear()
                continue
            results = await loop.run_in_executor(thread, self._intake.prepare, list(batch.values()))
            for request_id, prepared in zip(batch, results, strict=True):
                if (body := self._unprepared.pop(request_id, None)) is None:
                    continue  # dropped meanwhile
                if isinstance(prepared, RequestError):
                    listener.finished(request_id, Answer(error=(prepared.code, prepared.message)))
                else:
                    self._tasks[request_id] = loop.create_task(self._generate(request_id, body, prepared, listener))

    async def _generate(self, request_id: int, body: Body, prepared: Prepared, listener: Listener) -> None:
        try:
            async for output in self._llm.generate(prepared.prompt, prepared.params, str(request_id)):
                answer = to_answer(output, echo=body.echo)
        except Exception as error:
            if self._llm.errored or isinstance(error, exceptions.EngineDeadError):
                return  # `run` is about to report it
            refusal = as_request_error(error)
            answer = Answer(error=(refusal.code, refusal.message))
        del self._tasks[request_id]
        listener.finished(request_id, answer)
