"""What is inside a request and an output. Clients and workers read these; the broker only passes them on."""

from collections.abc import Callable, Hashable
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import msgpack
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from promptmill.errors import RequestError
from promptmill.packing import Packer

from . import limits
from .choices import check_count, checked_choices
from .codec import explain
from .kept_samples import KeptSamples
from .rows import ABORTED, FAILED, Output

SCORING_TASKS = ("loglikelihood", "choose")
PROMPT_ONLY = "prompt"  # the `task` of the answer to a request that has `prompt_only`


class Body(BaseModel):
    """A request, as a worker reads it."""

    model_config = ConfigDict(strict=True, extra="forbid", defer_build=True)

    task: str = "generate"  # or "score", "http", "encode", one of `SCORING_TASKS`, or one of vLLM's pooling tasks
    prompt: str | None = None
    prompt_token_ids: Annotated[list[Annotated[int, Field(ge=0)]], Field(fail_fast=True)] | None = None
    messages: Annotated[list[dict[str, Any]], Field(fail_fast=True)] | None = None
    continuations: Annotated[list[str | list[int]], Field(fail_fast=True)] | None = None  # or the choices
    query: str | None = None
    document: str | None = None
    documents: Annotated[list[Annotated[str, Field(min_length=1)]], Field(fail_fast=True)] | None = None
    url: str | None = None  # with `http_body`, a request to OpenAI's API
    http_body: str | None = None
    multi_modal_data: dict[str, Any] | None = None
    lora: Annotated[tuple[str, str], Field(strict=False)] | None = None  # a name and a path
    trace_headers: dict[str, str] | None = None
    chat: dict[str, Any] | None = None  # the options of `LLM.chat`
    tokenization: dict[str, Any] | None = None
    cache_salt: str | None = None
    # Packed by itself, so that a worker parses a job's parameters once and not for each request.
    params: bytes
    model_defaults: bool = False  # unset parameters come from the generation config
    seed: Annotated[int, Field(ge=0, lt=2**63)] | None = None  # for parameters that have none
    echo: bool = True  # return the prompt and its token ids
    prompt_only: bool = False  # return those and run nothing, since the answer was kept without them
    token_details: bool = True  # keep `prompt_tokens_details` in an OpenAI response
    fit_to_context: bool = False  # lower an OpenAI body's limit on tokens where the server would refuse it
    fail_on_length: bool = False
    is_json: bool = False  # an answer that does not parse fails
    is_choice: bool = False  # an answer that is only the start of a forced choice fails
    stream: bool = False
    kept: KeptSamples | None = None  # these need not be drawn again


Logprobs = list[dict[int, tuple[float, int | None, str | None]] | None]  # logprob, rank, token
Note = Literal["limit_lowered", "second_bos"]


class Completion(TypedDict):
    text: str
    token_ids: list[int]
    finish_reason: str | None
    stop_reason: NotRequired[int | str | None]
    cumulative_logprob: NotRequired[float | None]
    logprobs: NotRequired[Logprobs]
    length: NotRequired[int]  # in a part that a reader gets: the tokens of the whole sample so far
    index: NotRequired[int]  # in a delta, which holds only the samples that moved
    # Where the engine has a parser for them. `content` is the text without the other two.
    reasoning: NotRequired[str | None]
    tool_calls: NotRequired[list[dict[str, Any]]]
    content: NotRequired[str | None]


class Likelihood(TypedDict, total=False):
    """Of one continuation. It has `error`, or else the other three."""

    error: tuple[str, str]
    logprob: float
    is_greedy: bool
    num_tokens: int


class Answer(TypedDict, total=False):
    """An output's body. It has `error`, as a code and a message, or else the result of its task.

    That is `outputs`, `data`, `likelihoods`, `probs` or `response`. A request that failed only once it had been
    answered, say by being cut off, has both.
    """

    error: tuple[str, str]
    outputs: list[Completion]
    data: tuple[list[int], bytes]  # a shape, and little-endian float32
    likelihoods: list[Likelihood]
    probs: dict[str, float]  # by choice
    coverage: float
    task: str  # unless it is to generate; "scores" for a list of documents
    response: tuple[int, str]  # an HTTP status and body; in a delta, the next part of a streamed one
    output_tokens: int  # of a response
    cut: bool  # a response was cut off by length
    aborted: bool
    note: Note  # something that the user should know, though the request was answered
    weights: str  # their version, unless it is the default
    earlier_weights: list[tuple[str, dict[int, int]]]  # a version, and each sample's length when it was replaced
    lora: str  # the adapter's name and version
    made_by: str  # the model's fingerprint; no other run reuses an answer without one
    accepted_drafts: int  # of its samples' tokens, those that took no step of their own
    kept_tokens: int  # of those of its samples that came with the request, if any did
    cannot_continue: bool  # so those that came with the request were drawn again
    attempt: str  # of a streamed request
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: Logprobs
    prompt_token_id_logprobs: list[list[float]]
    prompt_tokens: int
    cached_tokens: int
    worker: str
    columns: dict[str, Any]  # in place of all the others, in an answer that was taken over from an output file


_PACKER = Packer()


def pack(value: object) -> bytes:
    return _PACKER.pack(value)


def unpack(packed: bytes) -> Any:
    return msgpack.unpackb(packed, strict_map_key=False)


def _hashable(key: Any) -> Hashable:
    if isinstance(key, dict):
        return _hashable(list(key.items()))
    return tuple(map(_hashable, key)) if isinstance(key, list | tuple) else key


def unpack_value(packed: bytes, as_key: Callable[[Any], Hashable] = _hashable) -> Any:
    """For a user's own data, where a key may have been a tuple."""
    return msgpack.unpackb(
        packed, strict_map_key=False, object_pairs_hook=lambda pairs: {as_key(key): value for key, value in pairs}
    )


def read_body(packed: bytes) -> Body:
    try:
        body = Body.model_validate(unpack(packed))
    except ValidationError as error:
        raise RequestError(explain(error)) from None
    except (ValueError, TypeError):
        raise RequestError("the request is not readable") from None
    if (body.task == "http") != (body.http_body is not None):
        raise RequestError("an OpenAI body goes with the task http, and with no other")
    if (body.task in SCORING_TASKS) != (body.continuations is not None):
        raise RequestError("continuations go with the tasks loglikelihood and choose, and with no other")
    if body.kept and (body.task != "generate" or body.stream):
        raise RequestError("kept samples go with the task generate, and with no stream")
    if body.continuations is not None:
        (checked_choices if body.task == "choose" else check_count)(body.continuations)
    if body.documents is not None and (body.task != "score" or len(body.documents) > limits.DOCUMENTS):
        raise RequestError(f"documents: give at most {limits.DOCUMENTS:,}, and only to score them")
    pair = body.query and (body.document if body.documents is None else body.documents)
    prompts = (body.http_body, pair, body.prompt_token_ids, body.messages, body.prompt)
    given = [value for value in prompts if value is not None]
    if not given:
        raise RequestError("the request needs a prompt, messages or prompt_token_ids")
    if not given[0]:
        raise RequestError("the prompt is empty")
    check_nesting([body.messages, body.chat, body.multi_modal_data])
    return body


def check_nesting(values: list[Any]) -> None:
    for _ in range(limits.NESTING + 1):
        containers = [value for value in values if isinstance(value, list | tuple | dict)]
        if not containers:
            return
        values = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
    raise RequestError(f"the request is nested more than {limits.NESTING} levels deep")


def has_failed(answer: Answer) -> bool:
    """An OpenAI body that the server refused has a response, and no `error`."""
    return "error" in answer or answer.get("response", (200,))[0] >= 400


def is_cut(answer: Answer) -> bool:
    """Whether any of its samples was cut off by length."""
    return answer.get("cut") or any(sample["finish_reason"] == "length" for sample in answer.get("outputs", ()))


def error_body(code: str, message: str, worker: str | None = None) -> bytes:
    # The message may quote a user's text, of any length and with lone surrogates.
    answer = Answer(error=(code, message[:2000].encode(errors="backslashreplace").decode()))
    if worker:
        answer["worker"] = worker
    return pack(answer)


def aborted_answer() -> Answer:
    """For a request that has no tokens yet."""
    return Answer(outputs=[Completion(text="", token_ids=[], finish_reason="abort")], aborted=True)


def aborted_output(ticket: int) -> Output:
    return Output(ticket, ABORTED, 0, 0, 0, pack(aborted_answer()))


def error_output(ticket: int, code: str, message: str, worker: str | None = None) -> Output:
    return Output(ticket, FAILED, 0, 0, 0, error_body(code, message, worker))
