"""What makes a failed row of an answer that the engine gave without complaint. It is the same for every engine."""

import json
from typing import NamedTuple

from promptmill.errors import RequestError
from promptmill.protocol.bodies import Answer, Body, Completion, unpack


class AnswerRules(NamedTuple):
    """What a request asks of its answer. The worker keeps these in place of the whole request."""

    fail_on_length: bool
    is_json: bool
    choice_params: bytes | None  # the packed parameters, if they force a choice

    @classmethod
    def of(cls, body: Body) -> "AnswerRules":
        """The rules that this request has set."""
        return cls(body.fail_on_length, body.is_json, body.params if body.is_choice else None)

    def check(self, answer: Answer) -> None:
        """Raise a RequestError if any sample of the answer breaks a rule."""
        if not any(self) or answer.get("aborted"):
            return
        samples = answer.get("outputs", ())
        if answer.get("cut"):  # an OpenAI response, whose samples are not read here
            raise _cut_off(answer.get("output_tokens", 0))
        for number, sample in enumerate(samples):
            try:
                self._check_sample(sample)
            except RequestError as error:
                which = f"in sample {number + 1} of {len(samples)}, " if len(samples) > 1 else ""
                raise RequestError(which + error.message, error.code) from None

    def _check_sample(self, sample: Completion) -> None:
        if self.fail_on_length and sample["finish_reason"] == "length":
            raise _cut_off(len(sample["token_ids"]))
        if sample.get("tool_calls"):
            return
        if self.is_json:
            _check_json(sample)
        if self.choice_params:
            _check_choice(sample, _choices_in(self.choice_params))


def _check_json(sample: Completion) -> None:
    """A stop that comes after the last brace does no harm."""
    try:
        json.loads(_text(sample))
    except (ValueError, RecursionError) as error:
        if sample.get("stop_reason") is not None:
            raise RequestError("the JSON was cut off by a stop string or token", "length") from None
        cause = "it ended inside its reasoning" if sample.get("reasoning") and not _text(sample) else error
        raise RequestError(f"the answer is not JSON: {cause}", "invalid_json") from None


def _check_choice(sample: Completion, choices: list[str]) -> None:
    """A whole choice needs no token to end it, so `max_tokens` may be 1. But a "1" may be the start of a "10"."""
    if sample["finish_reason"] == "stop" and sample.get("stop_reason") is None:
        return
    text = _text(sample)
    if {choice for choice in choices if choice.startswith(text)} == {text}:
        return
    if sample["finish_reason"] == "length":
        raise _cut_off(len(sample["token_ids"]))
    if text not in choices:
        raise RequestError("the choice was cut off by a stop string or token", "length")


def _choices_in(params: bytes) -> list[str]:
    """The engine has checked that the parameters are readable, but not that they hold a choice."""
    choices = (unpack(params).get("structured_outputs") or {}).get("choice")
    return list(map(str, choices)) if isinstance(choices, list) else []


def _text(sample: Completion) -> str:
    return sample.get("content", sample["text"]) or ""


def _cut_off(tokens: int) -> RequestError:
    return RequestError(f"the answer was cut off by length, after {tokens:,} token{'s' * (tokens != 1)}", "length")
