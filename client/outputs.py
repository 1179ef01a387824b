"""What calls return: vLLM's output classes by name and shape, with `index`, `worker` and `error` added."""

from dataclasses import dataclass
from typing import Any

from promptmill.errors import RequestError
from promptmill.protocol.bodies import Answer, Completion, Logprobs, unpack


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int | None = None
    decoded_token: str | None = None


@dataclass(slots=True)
class CompletionOutput:
    """One sample of a request."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None = None
    logprobs: list[dict[int, Logprob]] | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None

    def finished(self) -> bool:
        return self.finish_reason is not None


class RequestOutput:
    """The answer to one request. If it failed, `error` is set, and reading `outputs` raises that error."""

    def __init__(self, index: int, answer: Answer, cursor: int | None = None, metadata: Any = None) -> None:
        self.index = index
        self.request_id = str(index)
        self.worker = answer.get("worker")
        self.error = RequestError(answer["error"][1], answer["error"][0]) if "error" in answer else None
        self.prompt = answer.get("prompt")
        self.prompt_token_ids = answer.get("prompt_token_ids")
        self.prompt_logprobs = _logprobs(answer.get("prompt_logprobs"))
        self.num_prompt_tokens = answer.get("prompt_tokens")
        self.num_cached_tokens = answer.get("cached_tokens")
        self.finished = True
        self.cursor = cursor  # in a stored job: its place in the order that rows finished
        self.metadata = metadata
        self._outputs = [_completion(n, sample) for n, sample in enumerate(answer.get("outputs", ()))]

    @property
    def outputs(self) -> list[CompletionOutput]:
        if self.error:
            raise RequestError(f"request {self.index} failed: {self.error.message}", self.error.code)
        return self._outputs

    def __repr__(self) -> str:
        result = f"error={self.error!r}" if self.error else f"outputs={self._outputs!r}"
        return f"RequestOutput(index={self.index}, {result})"


def read_output(index: int, body: bytes, cursor: int | None = None, metadata: bytes = b"") -> RequestOutput:
    return RequestOutput(index, unpack(body), cursor, unpack(metadata) if metadata else None)


def _completion(index: int, sample: Completion) -> CompletionOutput:
    return CompletionOutput(
        index,
        sample["text"],
        sample["token_ids"],
        sample.get("cumulative_logprob"),
        _logprobs(sample.get("logprobs")),
        sample["finish_reason"],
        sample.get("stop_reason"),
    )


def _logprobs(positions: Logprobs | None) -> list[Any] | None:
    """A prompt's first token has None, since nothing predicts it."""
    if positions is None:
        return None
    return [None if top is None else {token: Logprob(*p) for token, p in top.items()} for top in positions]
