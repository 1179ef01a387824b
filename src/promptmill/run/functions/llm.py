"""What a pipeline's function calls the model with."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

from promptmill.client import schemas, scoring
from promptmill.client.cache.keys import content_of
from promptmill.client.call_options import CHAT_OPTIONS, RowOptions, body_fields, check_text
from promptmill.client.jobs.encoding import Continued, Prompt, encode_row, openai_row, pack_params
from promptmill.client.jobs.outputs import PoolingRequestOutput, RequestOutput
from promptmill.client.jobs.scored_outputs import ChoiceOutput
from promptmill.client.lora import check_lora
from promptmill.data.storage import require
from promptmill.errors import RequestError, UsageError
from promptmill.protocol.bodies import Answer, unpack
from promptmill.protocol.params import Params, PoolingParams, SamplingParams, checked
from promptmill.protocol.rows import Row

from ..pipeline_spec import PipelineSpec
from ..request_spec import RequestSpec
from . import openai_bodies
from .call_ids import CallIds
from .calls import Calls, Question
from .row_state import RowState
from .steps import Steps

if TYPE_CHECKING:
    from openai import AsyncOpenAI

Check = Callable[[RequestOutput], Any]

# The options that are no parameters of the engine: those of every call, and those of a call that generates.
_COMMON = frozenset({"model", "key", "cache", "echo", *RowOptions.__optional_keys__})
_GENERATING = frozenset({"schema", "check", "retries", "system", "fail_on", *CHAT_OPTIONS})


class _Default:
    """Stands for an option that was not given, so that the one which `map` was given applies."""

    def __repr__(self) -> str:
        return "default"


_DEFAULT: Any = _Default()

# The `llm` of the row whose function is running, also in the tasks that the function has started.
_OF_THE_CALLER: ContextVar["PipelineLLM"] = ContextVar("llm")


class PipelineLLM:
    """The `llm` that a pipeline's function gets from `map` or `promptmill run --fn`, to call the model with.

    Each call is one request, and raises a `RequestError` if it fails. Calls that are awaited together run together. An
    option that a call leaves out has the value that `map` was given, where that applies. Every call to the model also
    takes these:

    - `model` names another of the pool's models. An unknown name ends the whole run.
    - `key` is a name that tells equal requests of a row apart, in place of the order in which the row makes them.
    - `cache=False` lets the answer be reused only to resume a run that was cut short.
    - `echo=False` leaves the prompt and its token ids out of the output.
    - `lora_request`, `truncate_prompt_tokens` and `tokenization_kwargs` are as in `Client.generate`.
    """

    __slots__ = ("_calls", "_ids", "_pipeline", "_row", "_steps")

    def __init__(self, pipeline: PipelineSpec, calls: Calls, steps: Steps, row: RowState) -> None:
        self._pipeline, self._calls, self._steps, self._row = pipeline, calls, steps, row
        self._ids = CallIds(row.row, calls.drawn, pipeline.earlier_maps)
        _OF_THE_CALLER.set(self)

    async def chat(
        self,
        text_or_messages: str | Sequence[Mapping[str, Any]],
        *,
        system: str | None = _DEFAULT,
        schema: schemas.Schema | None = _DEFAULT,
        check: Check | None = _DEFAULT,
        retries: int = _DEFAULT,
        model: str | None = _DEFAULT,
        **params: Any,
    ) -> RequestOutput:
        """Answer a user's turn or a list of messages, and return the `RequestOutput`.

        - `system` is a system message, for a chat that has none.
        - `schema` is a pydantic class or a JSON schema that the answer must follow. The output then has `parsed`.
        - `check` is a function, plain or async, that takes the output and says whether it is good.
        - `retries` is how many more draws may follow one that does not pass. It is refused at temperature 0.
        - `params` are the fields of `SamplingParams`, and the chat options of `Client.chat`, such as `tools`.

        With a `schema`, a `check` or `retries`, an answer that is cut off does not pass. If no draw passes, this raises
        a `RequestError` with the code "check_failed".
        """
        options = self._options(params, system=system, schema=schema, check=check, retries=retries, model=model)
        if isinstance(text_or_messages, str):
            messages: list[Any] = [{"role": "user", "content": text_or_messages}]
        elif isinstance(text_or_messages, Sequence) and all(isinstance(turn, Mapping) for turn in text_or_messages):
            messages = list(text_or_messages)
        else:
            raise RequestError(f"chat: give text or a list of messages, not {_kind_of(text_or_messages)}")
        return await self._generate({"messages": _with_system(messages, options)}, options)

    async def generate(
        self,
        prompt: Prompt,
        *,
        schema: schemas.Schema | None = _DEFAULT,
        check: Check | None = _DEFAULT,
        retries: int = _DEFAULT,
        model: str | None = _DEFAULT,
        **params: Any,
    ) -> RequestOutput:
        """Complete one prompt of raw text or token ids, and return the `RequestOutput`.

        `schema`, `check` and `retries` are as in `chat`, and `params` are the fields of `SamplingParams`.
        """
        if "system" in params:
            raise UsageError("system: raw text has no system message; call `chat`")
        options = self._options(params, schema=schema, check=check, retries=retries, model=model)
        for name in () if isinstance(prompt, Mapping) else CHAT_OPTIONS - params.keys():
            options.pop(name, None)
        return await self._generate(prompt, options)

    async def choose(self, prompt: scoring.Context, choices: Sequence[str], **options: Any) -> ChoiceOutput:
        """Find the likeliest of `choices` as the start of the answer to one prompt, and return a `ChoiceOutput`.

        The prompt is raw text, token ids or a list of messages. For messages, the `options` include `system` and the
        chat options of `Client.chat`.
        """
        answer = await self._score("choose", scoring.with_choices(prompt, choices), options)
        output = ChoiceOutput(self._row.row.index, answer)
        if output.error:
            raise output.error
        return output

    async def loglikelihood(
        self,
        context: scoring.Context,
        continuations: scoring.Continuation | Sequence[scoring.Continuation],
        **options: Any,
    ) -> Any:
        """Score a continuation after one context, and return a `LikelihoodOutput`, or a list of them for a list.

        The context is raw text, token ids or a list of messages, and a continuation is text or token ids. The `options`
        are as in `choose`.
        """
        answer = await self._score("loglikelihood", scoring.with_continuations(context, continuations), options)
        outputs = scoring.likelihoods_of(self._row.row.index, answer, continuations)
        for output in outputs if isinstance(outputs, list) else [outputs]:
            if output.error:
                raise output.error
        return outputs

    async def embed(self, prompt: Prompt, **params: Any) -> PoolingRequestOutput:
        """Embed one prompt, and return a `PoolingRequestOutput` with the vector in `outputs.embedding`.

        `params` are the fields of `PoolingParams`.
        """
        return await self._pool("embed", prompt, params)

    async def classify(self, prompt: Prompt, **params: Any) -> PoolingRequestOutput:
        """Run a classifier on one prompt, and return a `PoolingRequestOutput` with `outputs.probs` for its classes.

        `params` are the fields of `PoolingParams`.
        """
        return await self._pool("classify", prompt, params)

    async def score(self, query: str, document: str, **params: Any) -> PoolingRequestOutput:
        """Score one document against a query, and return a `PoolingRequestOutput` with `outputs.score`.

        `params` are the fields of `PoolingParams`.
        """
        return await self._pool("score", {"query": query, "document": document}, params)

    async def tokenize(self, text: str, add_special_tokens: bool = True, *, model: str | None = _DEFAULT) -> list[int]:
        """Return the token ids of a text of any length, as `Client.tokenize` does.

        They come from a worker and are not kept, so a function that calls this needs the model on every run.
        """
        name = self._options({}, model=model).get("model")
        return await self._calls.tokenizing.ask(
            self._row, name, lambda controls: controls.tokenize(text, add_special_tokens, model=name)
        )

    async def detokenize(self, token_ids: Sequence[int], *, model: str | None = _DEFAULT) -> str:
        """Return the text of these token ids, from a worker's tokenizer."""
        name = self._options({}, model=model).get("model")
        return await self._calls.tokenizing.ask(
            self._row, name, lambda controls: controls.detokenize(token_ids, model=name)
        )

    def openai(self) -> "AsyncOpenAI":
        """Return an `openai.AsyncOpenAI` for an agent library. It needs no server, and needs the `api` extra.

        Its chat completions, completions and embeddings are this row's calls, so they are kept, seeded and scheduled
        like the others. A request's `model` is one of the pool's, or "default" for the one that `map` uses. What it
        leaves out comes from `map`'s sampling parameters, `system`, `chat_template_kwargs` and `lora_request`.

        A stream comes all at once. A call that fails raises OpenAI's `APIStatusError`.
        """
        require("openai", "api", "llm.openai()")
        from .openai_client import client_for  # only now, since the package is optional and slow to import

        return client_for(self._post_for_the_caller)

    async def step(
        self,
        function: Callable[..., Any],
        *args: Any,
        version: Any = None,
        timeout: float | None = None,
        thread: bool = False,
    ) -> Any:
        """Return `function(*args)` and keep the result like an answer, so that a rerun does not repeat slow work.

        A function that is not async runs in another process, on its main thread. Its arguments and its result must be
        plain data. Tuples come back as lists, and models as dicts. After a kill, a step may run twice.

        There is a process for each core, and up to 64 while steps wait, as for a server.

        A step is known by its arguments and by all that it can reach: its code as it was imported, its defaults, the
        values that it names or has captured, and in the same way your own functions and classes that it uses. An
        installed package counts by its version, and a connection, a lock or a client by its type. Whatever else cannot
        be hashed, such as a generator or a call of `import_module`, is refused unless the step has a `version`.

        A text for `eval` or `exec` sees what the file imports from packages. For your own functions and values, give
        it a namespace, as in `eval(text, {"lookup": lookup})`.

        - `version` stands for what lies outside the program, such as a file that the step reads.
        - `timeout` is the seconds after which the step is killed, with all that it has started. It then raises a
          `TimeoutError`, which is also a `RequestError` with the code "timeout". Waiting for a process does not count.
          `row_timeout` and the run's end kill it too.
        - `thread=True` runs it on a thread of this process, where it can use a connection or change a global. A thread
          cannot be killed, so after a `timeout` it is left behind.
        """
        return await self._steps.run(self._row, function, args, version, timeout=timeout, thread=thread)

    def _options(self, params: dict[str, Any], **named: Any) -> dict[str, Any]:
        given = {name: value for name, value in named.items() if value is not _DEFAULT}
        return {**self._pipeline.defaults, **given, **params, **self._pipeline.overrides}

    async def _generate(self, prompt: Any, options: dict[str, Any]) -> RequestOutput:
        schema, check, retries = options.get("schema"), options.get("check"), options.get("retries") or 0
        params = generating_params(options)
        fields = schemas.JSON_CHECKS if schema is not None else {"fail_on_length": options.get("fail_on") == "length"}
        question = self._question(prompt, params, SamplingParams, options | fields, params.get("n", 1), retries)
        is_checked = schema is not None or check is not None or retries > 0
        output: RequestOutput | None = None

        async def accept(answer: Answer) -> bool:
            nonlocal output
            output = RequestOutput(self._row.row.index, answer)
            await self._add_prompt(output, prompt, question, options)
            if answer.get("aborted"):
                output.error = RequestError("the request was aborted", "aborted")
            elif is_checked and "outputs" in answer:
                fault = await _fault_of(output, schema, check)
                output.error = RequestError(fault, "check_failed") if fault else None
            return not output.error

        await self._calls.answer(self._row, question, accept)
        assert output
        if output.error and output.error.code == "check_failed":
            draws = f"none of {retries + 1} draws passed; in the last, " if retries else ""
            raise RequestError(draws + output.error.message, "check_failed")
        if output.error:
            raise output.error
        return output

    async def _score(self, task: str, prompt: Continued, given: dict[str, Any]) -> Answer:
        """Of the defaults, those about sampling do not apply, and those about chats apply to a chat."""
        if unknown := given.keys() - _COMMON - CHAT_OPTIONS - {"system"}:
            raise UsageError(f"{min(unknown)}: {task} has no such option")
        is_chat = isinstance(prompt.prompt, Mapping) and isinstance(prompt.prompt.get("messages"), list | tuple)
        if "system" in given and not is_chat:
            raise UsageError("system: raw text has no system message; give a list of messages")
        names = _COMMON | {"system", *CHAT_OPTIONS} if is_chat else _COMMON
        options = {name: value for name, value in self._pipeline.defaults.items() if name in names} | given
        if is_chat:
            prompt.prompt = {**prompt.prompt, "messages": _with_system(list(prompt.prompt["messages"]), options)}
        question = self._question(prompt, scoring.PARAMS, SamplingParams, options | {"task": task}, 1, 0)
        return await self._calls.answer(self._row, question, _has_no_error)

    async def _pool(self, task: str, prompt: Any, params: dict[str, Any]) -> PoolingRequestOutput:
        """Of the defaults, only those apply that are not about generating."""
        options = {name: value for name, value in self._pipeline.defaults.items() if name in _COMMON} | params
        own = {name: value for name, value in params.items() if name not in _COMMON}
        question = self._question(prompt, own, PoolingParams, options | {"task": task}, 1, 0)
        answer = await self._calls.answer(self._row, question, _has_no_error)
        output = PoolingRequestOutput(self._row.row.index, answer)
        if output.error:
            raise output.error
        await self._add_prompt(output, prompt, question, options)
        return output

    async def _post_for_the_caller(self, route: str, body: openai_bodies.Json) -> tuple[int, str]:
        """A library may keep one row's client as its default. Each call still belongs to the row that makes it."""
        for llm in (_OF_THE_CALLER.get(self), self):
            if not llm._row.is_over:  # noqa: SLF001
                return await llm._post(route, body)  # noqa: SLF001
        raise UsageError("this client's row has ended; call llm.openai() within each row's function")

    async def _post(self, route: str, body: openai_bodies.Json) -> tuple[int, str]:
        defaults, asked = self._pipeline.defaults, openai_bodies.what_is_asked(body)
        model = defaults.get("model") if body.get("model") in (None, "", "default") else body["model"]
        fields = {"fit_to_context": True, **_adapter_field(defaults)}
        if route != openai_bodies.EMBEDDINGS:
            asked = _with_defaults(asked, self._pipeline)
            fields["fail_on_length"] = defaults.get("fail_on") == "length"
        samples = asked["n"] if isinstance(asked.get("n"), int) else 1
        prompt = asked.get("messages") or asked.get("prompt")
        question = self._question_of(openai_row(route, asked, fields), prompt, {"model": model}, samples, 0)
        answer = await self._calls.answer(self._row, question, _has_no_error)
        return openai_bodies.response_of(answer, question.answer_id.content.digest)

    async def _add_prompt(
        self, output: RequestOutput | PoolingRequestOutput, prompt: Any, question: Question, options: dict[str, Any]
    ) -> None:
        if output.prompt_token_ids is None and options.get("echo", True) and not output.error:
            await self._calls.reused_prompts.add_to(output, self._row, question.model, question.request, prompt)

    def _question(
        self,
        prompt: Any,
        params: dict[str, Any],
        kind: type[Params],
        options: dict[str, Any],
        samples: int,
        retries: int,
    ) -> Question:
        packed = pack_params(params)
        _check_params(kind, packed.params)
        fields = body_fields(options) | _adapter_field(options)
        if not options.get("echo", True):
            fields["echo"] = False
        return self._question_of(encode_row(prompt, packed, fields), prompt, options, samples, retries)

    def _question_of(self, request: Row, prompt: Any, options: dict[str, Any], samples: int, retries: int) -> Question:
        model, key = options.get("model"), options.get("key")
        check_text("model", model)
        if request.outcome is not None:
            code, message = unpack(request.body)["error"]
            raise RequestError(message, code)
        content = content_of(request)
        if not options.get("cache", True):
            content = content._replace(is_volatile=True)
        answer_id = self._ids.next_id(model, request, content, prompt, "" if key is None else str(key))
        is_in_a_branch = answer_id.branch and key is None
        without_branch = partial(self._ids.without_branch, model, answer_id) if is_in_a_branch else None
        return Question(model, request, answer_id, samples, retries, without_branch)


def generating_params(options: Mapping[str, Any]) -> dict[str, Any]:
    """The engine's parameters among the options of a call that generates. Refuses options that cannot work."""
    params = {name: value for name, value in options.items() if name not in _COMMON and name not in _GENERATING}
    if options.get("schema") is not None:
        params["structured_outputs"] = {"json": schemas.json_schema_of(options["schema"])}
    retries = options.get("retries") or 0
    if not (isinstance(retries, int) and retries >= 0):
        raise UsageError("retries: give a whole number from 0")
    if retries and params.get("temperature") == 0:
        raise UsageError("retries: at temperature 0 every draw is the same; raise the temperature, or leave them out")
    if options.get("check") is not None and not callable(options["check"]):
        raise UsageError("check: give a function that takes the output, and returns whether it is good")
    return params


def _with_defaults(body: openai_bodies.Json, pipeline: PipelineSpec) -> openai_bodies.Json:
    """For an OpenAI request that generates. Its library has its own ways with schemas, tools and retries."""
    defaults = pipeline.defaults
    params = unpack(pack_params(generating_params(defaults | {"schema": None})).params)
    params.pop("logprobs", None)  # OpenAI's has another meaning.
    if isinstance(messages := body.get("messages"), list) and all(isinstance(turn, dict) for turn in messages):
        body = body | {"messages": _with_system(messages, defaults)}
        params["chat_template_kwargs"] = defaults.get("chat_template_kwargs")
    given = {name: value for name, value in params.items() if value is not None}
    return RequestSpec(params=given, overrides=pipeline.overrides).openai_body(body)


def _adapter_field(options: Mapping[str, Any]) -> dict[str, Any]:
    return {"lora": check_lora(options["lora_request"])} if options.get("lora_request") else {}


def _with_system(messages: list[Any], options: Mapping[str, Any]) -> list[Any]:
    """A conversation's own system message wins."""
    if options.get("system") and messages and messages[0].get("role") not in ("system", "developer"):
        return [{"role": "system", "content": options["system"]}, *messages]
    return messages


@lru_cache(maxsize=1024)
def _check_params(kind: type[Params], packed: bytes) -> None:
    checked(kind, unpack(packed))


async def _fault_of(output: RequestOutput, schema: schemas.Schema | None, check: Check | None) -> str | None:
    if schema is not None:
        schemas.parse_samples(output, schema)
    if output.error:
        return output.error.message
    if any(sample.finish_reason == "length" for sample in output.outputs):
        return "the answer was cut off by length"
    verdict = check(output) if check else True
    passes = await verdict if inspect.isawaitable(verdict) else verdict
    return None if passes else f"`check` refused the answer {output.text[:200]!r}"


async def _has_no_error(answer: Answer) -> bool:
    return "error" not in answer


def _kind_of(value: object) -> str:
    return f"a list of {type(value[0]).__name__}" if isinstance(value, list) and value else type(value).__name__
