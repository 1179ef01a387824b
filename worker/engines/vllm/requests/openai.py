"""OpenAI request bodies, answered by vLLM's own server application with no socket in between."""

import asyncio
import json
import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from promptmill.errors import RequestError
from promptmill.protocol.bodies import Answer, Body
from promptmill.protocol.params import SamplingParams

from ... import openai_shapes, request_checks
from ..adapters import Adapters
from ..options import Options
from ..versions import server_builders
from . import output_limits
from .prompts import Prompts

_TOKEN_DETAILS = re.compile(r'([{,]"prompt_tokens_details":)\{(?:[^{}]|\{[^{}]*\})*\}')


class OpenAIApp:
    def __init__(self, llm: Any, options: Options, adapters: Adapters, prompts: Prompts) -> None:
        self._llm, self._options, self._adapters, self._prompts = llm, options, adapters, prompts
        self._app: Any = None
        self._building = asyncio.Lock()
        self._calls: set[asyncio.Task[None]] = set()

    async def answer(self, body: Body, lora: Any, on_delta: Callable[[Answer], None]) -> Answer:
        app = await self._built()
        request = openai_shapes.read_request(body)
        self._check(request)
        note = openai_shapes.fit_to_context(request, body, self._llm.model_config.max_model_len)
        output_limits.may_lower.set(body.fit_to_context)
        name = request.get("model")
        if lora is None and isinstance(name, str) and name in self._adapters.paths:
            lora = await self._adapters.get(name, self._adapters.paths[name])
        request["model"] = lora.lora_name if lora else self._options.server.served_model_name[0]
        if lora:
            app.state.openai_serving_models.lora_requests[lora.lora_name] = lora
        status, text = await self._post(
            app, body.url or "", json.dumps(request).encode(), on_delta if body.stream else None
        )
        if status == 404 and "error" not in text:
            raise RequestError(f"this model does not serve {body.url}", "unsupported")
        answer = openai_shapes.to_answer(status, text) | note
        if self._prompts.gets_second_bos(request.get("prompt"), request):
            answer["note"] = "second_bos"
        # They have been counted. A file's lines have them only on request, as in `vllm run-batch`.
        if not (body.token_details or self._options.details_were_asked_for):
            answer["response"] = status, _TOKEN_DETAILS.sub(r"\1null", text)
        return answer

    def _check(self, request: dict[str, Any]) -> None:
        """The faults that vLLM's server lets through to the core."""
        vocab_size = self._llm.model_config.get_vocab_size()
        risky = {name: request[name] for name in ("n", "logit_bias", "stop_token_ids", "seed") if request.get(name)}
        request_checks.check_params(risky, vocab_size, (), SamplingParams)
        for name in ("prompt", "input"):
            value = request.get(name)
            for ids in [value, *value] if isinstance(value, list) else ():
                if isinstance(ids, list) and all(isinstance(token, int) for token in ids):
                    request_checks.check_token_ids(name, ids, vocab_size)

    async def _post(
        self, app: Any, path: str, body: bytes, on_delta: Callable[[Answer], None] | None
    ) -> tuple[int, str]:
        inbox: asyncio.Queue[dict[str, Any]] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body})
        status, parts = 500, []

        async def send(message: dict[str, Any]) -> None:
            nonlocal status
            status = message.get("status", status)
            if part := message.get("body"):
                parts.append(part.decode())
                # The last line comes with the output. A caller hangs up on it, and would cancel a finished request.
                if on_delta and status == 200 and parts[-1] != openai_shapes.DONE:
                    on_delta(Answer(response=(status, parts[-1])))

        async def call() -> None:
            headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
            scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": headers}
            try:
                await app(scope | {"http_version": "1.1", "scheme": "http", "root_path": ""}, inbox.get, send)
            except Exception:
                if not parts:  # or else it has answered, and raises only for a server's log
                    raise

        self._calls.add(task := asyncio.create_task(call()))
        task.add_done_callback(self._calls.discard)
        try:
            await asyncio.shield(task)
        finally:
            # Cancelling the task would leave the request running.
            inbox.put_nowait({"type": "http.disconnect"})
        return status, "".join(parts)

    async def _built(self) -> Any:
        """At first use, since it takes seconds and most jobs never need it."""
        async with self._building:
            if self._app is None:
                build_app, init_app_state = await asyncio.to_thread(server_builders)
                output_limits.install()
                arguments = await asyncio.to_thread(lambda: self._options.server)
                # vLLM fills this in as it makes the engine's configuration, with the reasoning parser for one.
                arguments.structured_outputs_config = self._llm.vllm_config.structured_outputs_config
                tasks = await self._llm.get_supported_tasks()
                app = await asyncio.to_thread(build_app, arguments, tasks, self._llm.model_config)
                await init_app_state(self._llm, app.state, arguments, tasks)
                app.state.server = SimpleNamespace(should_exit=False)  # its error handler reads this
                self._app = app
        return self._app
