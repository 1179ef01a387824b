"""What makes a failed row of an answer that the engine gave without complaint. It is the same for every engine."""

import contextlib
import json
from functools import lru_cache
from typing import NamedTuple

from pydantic_core import SchemaError, SchemaValidator, core_schema

from promptmill.errors import RequestError
from promptmill.protocol.bodies import Answer, Body, Completion, unpack
from promptmill.terminal_text import counted


class AnswerRules(NamedTuple):
    """What a request asks of its answer. The worker keeps these in place of the whole request."""

    fail_on_length: bool
    is_json: bool
    is_choice: bool
    constrained_params: bytes | None  # the packed parameters, if they may hold a constraint
    among: tuple[int, int] | None = None  # for a part: the number of its first sample, and the whole request's `n`

    @classmethod
    def of(cls, body: Body) -> "AnswerRules":
        """The rules that this request has set."""
        params = body.params if b"structured_outputs" in body.params else None
        return cls(body.fail_on_length, body.is_json, body.is_choice, params)

    def check(self, answer: Answer) -> None:
        """Raise a RequestError if any sample of the answer breaks a rule."""
        if not any(self) or answer.get("aborted"):
            return
        samples = answer.get("outputs", ())
        if answer.get("cut"):  # an OpenAI response, whose samples are not read here
            raise _cut_off(answer.get("output_tokens", 0))
        first, total = self.among or (0, len(samples))
        for number, sample in enumerate(samples, first):
            try:
                self._check_sample(sample)
            except RequestError as error:
                which = f"in sample {number + 1} of {total}, " if total > 1 else ""
                raise RequestError(which + error.message, error.code) from None

    def _check_sample(self, sample: Completion) -> None:
        if self.fail_on_length and sample["finish_reason"] == "length":
            raise _cut_off(sample.get("length", len(sample["token_ids"])), sample)
        if sample.get("tool_calls"):
            return
        if self.is_json:
            _check_json(sample)
        if self.constrained_params:
            self._check_constraint(sample, _constraint_in(self.constrained_params))

    def _check_constraint(self, sample: Completion, constraint: "_Constraint") -> None:
        if self.is_choice:
            _check_whole_choice(sample, constraint.choices)
        # With vLLM's `enable_in_reasoning`, the constraint is on the whole text.
        if sample["finish_reason"] != "stop" or constraint.allows(_text(sample)) or constraint.allows(sample["text"]):
            return
        if sample.get("stop_reason") is None:
            raise RequestError(f"the answer {_text(sample)!r:.80} is outside its constraint", "invalid_answer")
        if self.fail_on_length:
            raise RequestError("the answer was cut off by a stop string or token", "length")


def _check_json(sample: Completion) -> None:
    """A stop that comes after the last brace does no harm."""
    try:
        json.loads(_text(sample))
    except (ValueError, RecursionError) as error:
        if sample.get("stop_reason") is not None:
            raise RequestError("the JSON was cut off by a stop string or token", "length") from None
        raise RequestError(f"the answer is not JSON: {error}", "invalid_json") from None


def _check_whole_choice(sample: Completion, choices: list[str]) -> None:
    """A whole choice needs no token to end it, so `max_tokens` may be 1. But a "1" may be the start of a "10"."""
    text = _text(sample)
    if {choice for choice in choices if choice.startswith(text)} == {text}:
        return
    if sample["finish_reason"] == "length":
        raise _cut_off(sample.get("length", len(sample["token_ids"])), sample)
    if sample.get("stop_reason") is not None and text not in choices:
        raise RequestError("the choice was cut off by a stop string or token", "length")


class _Constraint(NamedTuple):
    """A forced choice or a regex, which can be checked from the text alone."""

    choices: list[str]
    regex: SchemaValidator | None

    def allows(self, text: str) -> bool:
        """A parser or a tokenizer may have dropped the white space at either end."""
        if self.choices:
            return text.strip() in map(str.strip, self.choices)
        # Beyond ASCII, the engine's backends disagree on what a class such as `\W` holds.
        if self.regex is None or not text.isascii():
            return True
        return self.regex.isinstance_python(text) or self.regex.isinstance_python(f" {text}")


@lru_cache(maxsize=64)
def _constraint_in(params: bytes) -> _Constraint:
    """The engine has checked that the parameters are readable, but not that they hold a constraint."""
    values = unpack(params)
    structured = values.get("structured_outputs")
    if not isinstance(structured, dict) or values.get("detokenize") is False:
        return _Constraint([], None)
    choices, regex = structured.get("choice"), None
    if structured.get("regex"):
        # Pydantic's matcher takes linear time, where Python's could hold the worker up. It lacks a few forms.
        with contextlib.suppress(SchemaError):
            regex = SchemaValidator(core_schema.str_schema(pattern=f"(?s)^(?:{structured['regex']})$"))
    return _Constraint(list(map(str, choices)) if isinstance(choices, list) else [], regex)


def _text(sample: Completion) -> str:
    return sample.get("content", sample["text"]) or ""


def _cut_off(tokens: int, sample: Completion | None = None) -> RequestError:
    where = "inside its reasoning" if sample and sample.get("reasoning") and not _text(sample) else "by length"
    return RequestError(f"the answer was cut off {where}, after {counted(tokens, 'token')}", "length")
