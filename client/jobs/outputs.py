"""What calls return: vLLM's output classes by name and shape, with `index`, `worker` and `error` added."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from promptmill.errors import RequestError
from promptmill.protocol.bodies import Answer, Completion, Logprobs, unpack

from .notes import log_note
from .scored_outputs import ChoiceOutput

if TYPE_CHECKING:
    from numpy import ndarray

T = TypeVar("T")

PROMPT_FIELDS = ("prompt", "prompt_token_ids")


@dataclass(slots=True)
class Logprob:
    """One token's log probability at one position, as in vLLM.

    `logprob` is the natural logarithm. `rank` is 1 for the likeliest token. `decoded_token` is the token's text.
    """

    logprob: float
    rank: int | None = None
    decoded_token: str | None = None


@dataclass(slots=True)
class WeightVersionSpan:
    """Says that a sample's tokens from `start` up to `end` came from this `version` of the weights."""

    version: str
    start: int
    end: int


@dataclass(slots=True)
class CompletionOutput:
    """One sample of a request, as in vLLM. A `RequestOutput` has `n` of them in its `outputs`.

    - `index` is its number among the request's samples.
    - `text` and `token_ids` are all that was generated.
    - `logprobs` has a dict from token ids to `Logprob`s for each token, and `cumulative_logprob` is the sum over the
      sampled tokens. Both are None unless the parameters ask for `logprobs`.
    - `finish_reason` is, for example, "stop", "length" or "abort", and None while it runs. `stop_reason` is the stop
      string or token id that ended it.
    - `weight_versions` lists `WeightVersionSpan`s, once it has finished.
    - `reasoning`, `tool_calls` and `content` are the parts of a chat's answer, on a pool that has a `reasoning_parser`
      or a `tool_call_parser`.
    - `parsed` is the answer as the call's `schema` read it.
    """

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None = None
    logprobs: list[dict[int, Logprob]] | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    weight_versions: list[WeightVersionSpan] | None = None
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    content: str | None = None
    parsed: Any = None

    def finished(self) -> bool:
        """Return whether this sample has ended, which is when it has a `finish_reason`."""
        return self.finish_reason is not None


class PoolingOutput:
    """The result of a pooling task, which is the `outputs` of a `PoolingRequestOutput`.

    Read `embedding` after `embed`, `probs` after `classify`, `score` after `score`, and `data` after any of them.
    """

    def __init__(self, shape: list[int], packed: bytes) -> None:
        self._shape, self._packed = shape, packed

    @property
    def data(self) -> "ndarray":
        """The result as a NumPy array of float32, in the shape that the task gives it. From `LLM`, it is a tensor."""
        return self._array()

    def _array(self) -> "ndarray":
        import numpy

        return numpy.frombuffer(self._packed, "<f4").reshape(self._shape).copy()

    @property
    def embedding(self) -> list[float]:
        """The result as a list of floats: `embedding` for a vector, and `probs` for the probability of each class."""
        return list(self._array().tolist())

    probs = embedding

    @property
    def hidden_size(self) -> int:
        """The size of the result's last dimension: `hidden_size` for a vector, and `num_classes` for a classifier."""
        return self._shape[-1]

    num_classes = hidden_size

    @property
    def score(self) -> float:
        """The result as one number, for a query and a document."""
        return float(self._array().item())

    def __repr__(self) -> str:
        return f"PoolingOutput(shape={tuple(self._shape)})"


class _Output(Generic[T]):
    _outputs: T
    _fetch_prompt: Callable[[], None] | None = None

    def __init__(self, index: int, answer: Answer, cursor: int | None = None, metadata: Any = None) -> None:
        log_note(answer)
        self.index = index
        self.request_id = str(index)
        self.worker = answer.get("worker")
        self.error = RequestError(answer["error"][1], answer["error"][0]) if "error" in answer else None
        self.prompt_token_ids = answer.get("prompt_token_ids")
        self.num_prompt_tokens = answer.get("prompt_tokens")
        self.num_cached_tokens = answer.get("cached_tokens")
        self.weight_version = None if self.error else answer.get("weights", "default")
        self.lora_version = answer.get("lora")
        self.finished = True
        self.cursor = cursor  # in a stored job: its place in the order that rows finished
        self.metadata = metadata

    @property
    def outputs(self) -> T:
        """The request's result: a list of `CompletionOutput`s, or the `PoolingOutput` of a pooling task.

        Raises a `RequestError` if the request failed, so look at `error` first.
        """
        if self.error:
            raise RequestError(f"request {self.request_id} failed: {self.error.message}", self.error.code)
        return self._outputs

    if not TYPE_CHECKING:  # so that a type checker still refuses other names

        def __getattr__(self, name):
            if name in PROMPT_FIELDS and self._fetch_prompt:
                self._fetch_prompt()
            return object.__getattribute__(self, name)

    def __getstate__(self) -> object:
        """A copy cannot fetch its prompt later."""
        if self._fetch_prompt:
            self._fetch_prompt()
        return vars(self)

    def __repr__(self) -> str:
        result = f"error={self.error!r}" if self.error else f"outputs={self._outputs!r}"
        return f"{type(self).__name__}(index={self.index}, {result})"


class RequestOutput(_Output[list[CompletionOutput]]):
    """The answer to one request that generates, with the attributes of vLLM's class.

    If the request failed, `error` is a `RequestError`, and reading `outputs`, `text` or `parsed` raises it. Otherwise
    `error` is None.

    - `index` is the prompt's position in its call or job. `request_id` is that as text, except from `LLM` and
      `AsyncClient.generate`.
    - `prompt`, `prompt_token_ids`, `prompt_logprobs`, `num_cached_tokens` and `finished` are as in vLLM.
      `prompt_token_id_logprobs` is a list of lists.
    - `num_prompt_tokens` is the prompt's length.
    - `worker` is the id of the worker that ran it.
    - `weight_version` and `lora_version` say which weights and which adapter answered.
    - In a stored job, `metadata` is what was stored with the prompt, and `cursor` is its place in the order that rows
      finished.
    """

    def __init__(self, index: int, answer: Answer, cursor: int | None = None, metadata: Any = None) -> None:
        super().__init__(index, answer, cursor, metadata)
        self.prompt = answer.get("prompt")
        self.prompt_logprobs = _logprobs(answer.get("prompt_logprobs"))
        self.prompt_token_id_logprobs = answer.get("prompt_token_id_logprobs")
        self._outputs = [_completion(n, sample, answer) for n, sample in enumerate(answer.get("outputs", ()))]

    @property
    def text(self) -> str:
        """The first sample's text, without the reasoning and the tool calls that a parser has taken out of it."""
        return answer_text(self.outputs[0])

    @property
    def parsed(self) -> Any:
        """The first sample, as the call's `schema` read it. None for a call that had none."""
        return self.outputs[0].parsed


class PoolingRequestOutput(_Output[PoolingOutput]):
    """The answer to one request of `embed`, `classify`, `score` or `encode`.

    If the request failed, `error` is a `RequestError`, and reading `outputs` raises it. It also has `index`,
    `request_id`, `prompt_token_ids`, `num_prompt_tokens`, `num_cached_tokens`, `finished`, `worker`, `weight_version`,
    `lora_version`, `metadata` and `cursor`, as a `RequestOutput` does.
    """

    def __init__(self, index: int, answer: Answer, cursor: int | None = None, metadata: Any = None) -> None:
        super().__init__(index, answer, cursor, metadata)
        if "data" in answer:
            self._outputs = PoolingOutput(*answer["data"])
        elif not self.error:
            self.error = RequestError("the request was aborted", "aborted")


def defer_prompt(output: _Output[Any], fetch: Callable[[], None]) -> None:
    """For a reused answer, which was kept without its prompt. Reading that calls `fetch`, which calls `fill_prompt`."""
    output._fetch_prompt = fetch  # noqa: SLF001, since a method would be public
    for name in PROMPT_FIELDS:
        vars(output).pop(name, None)


def fill_prompt(output: _Output[Any], prompt: Answer) -> None:
    """Give the output the prompt that a worker has made again."""
    output._fetch_prompt, output.prompt_token_ids = None, prompt.get("prompt_token_ids")  # noqa: SLF001
    if isinstance(output, RequestOutput):
        output.prompt = prompt.get("prompt")


def answer_text(sample: CompletionOutput) -> str:
    """What the sample says to the user."""
    was_parsed = sample.content is not None or sample.reasoning is not None or sample.tool_calls
    return sample.content or "" if was_parsed else sample.text


def read_output(index: int, body: bytes, cursor: int | None = None, metadata: Any = None) -> Any:
    """Of the class that its content calls for."""
    answer: Answer = unpack(body)
    if "probs" in answer:  # of a job from `promptmill submit --choices`
        return ChoiceOutput(index, answer, cursor, metadata)
    kind = PoolingRequestOutput if "data" in answer else RequestOutput
    return kind(index, answer, cursor, metadata)


def _completion(index: int, sample: Completion, answer: Answer) -> CompletionOutput:
    return CompletionOutput(
        index,
        sample["text"],
        sample["token_ids"],
        sample.get("cumulative_logprob"),
        _logprobs(sample.get("logprobs")),
        sample["finish_reason"],
        sample.get("stop_reason"),
        _spans(index, sample.get("length", len(sample["token_ids"])), answer) if sample["finish_reason"] else None,
        sample.get("reasoning"),
        sample.get("tool_calls"),
        sample.get("content"),
    )


def _spans(index: int, length: int, answer: Answer) -> list[WeightVersionSpan]:
    ends = [
        (version, min(length, lengths.get(index, length))) for version, lengths in answer.get("earlier_weights", ())
    ]
    spans, start = [], 0
    for version, end in [*ends, (answer.get("weights", "default"), length)]:
        if end > start:
            spans.append(WeightVersionSpan(version, start, end))
            start = end
    return spans


def _logprobs(positions: Logprobs | None) -> list[Any] | None:
    """A prompt's first token has None, since nothing predicts it."""
    if positions is None:
        return None
    return [None if top is None else {token: Logprob(*p) for token, p in top.items()} for top in positions]
