"""What a run's options add to each row, to make a request of it."""

import json
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from promptmill import data
from promptmill.checked_options import CheckedOptions, Resume, flag_of
from promptmill.client.jobs.encoding import Continued, ParamsLike, encode_row, failed_row, openai_row, pack_params
from promptmill.client.scoring import PARAMS as SCORING_PARAMS
from promptmill.data.cells import parsed
from promptmill.errors import RequestError
from promptmill.protocol.rows import Row

POOLED_KEYS = {"embed": "embedding", "classify": "probs", "score": "score"}
ONE_ANSWER = "a conversation goes on from one answer to each turn"
# Only the model's own end shows that an answer under one of these is whole.
_OPEN_ENDED_CONSTRAINTS = ("json", "json_object", "regex", "grammar")
# A resume compares each parameter by itself, under its name with one of these before it.
_PREFIXES = {"params": "parameter ", "overrides": "override "}


class RequestSpec(CheckedOptions):
    """A row's own parameters win over `params`, and `overrides` win over both."""

    task: str = "generate"  # that of `--task`, or "choose" for rows with choices
    params: dict[str, Any] = Field(default_factory=dict)
    overrides: dict[str, Any] = Field(default_factory=dict)
    answer_schema: Any = None  # the pydantic class or the JSON schema that `params` has as a constraint
    seed: Annotated[int | None, Resume.COMPARES_EXCEPT_ON_RETRY] = None
    fail_on: Annotated[Literal["length"] | None, Resume.COMPARES_EXCEPT_ON_RETRY] = None
    truncate_prompt_tokens: Annotated[int | None, Resume.COMPARES_EXCEPT_ON_RETRY] = None
    lora: Annotated[str | None, Resume.COMPARES] = None
    add_special_tokens: Annotated[bool | None, Resume.COMPARES] = None

    def compared(self) -> dict[str, Any]:
        """As `CheckedOptions.compared`, with the parameters."""
        compared = super().compared()
        for group, prefix in _PREFIXES.items():
            values = json.loads(json.dumps(getattr(self, group)))
            compared |= {prefix + name: value for name, value in values.items() if value is not None}
        return compared

    @classmethod
    def retry_may_change(cls, compared_name: str) -> bool:
        """Whether `--retry-failed` may give this one of the compared options another value."""
        flags = map(flag_of, cls.names_marked(Resume.COMPARES_EXCEPT_ON_RETRY))
        return compared_name in flags or compared_name.startswith(tuple(_PREFIXES.values()))

    def as_stored(self, compared: Mapping[str, Any]) -> Self:
        """This spec, with the values that `compared` has for whatever a retry may change."""
        values = {name: compared.get(flag_of(name)) for name in self.names_marked(Resume.COMPARES_EXCEPT_ON_RETRY)}
        for group, prefix in _PREFIXES.items():
            unset = {name: None for name, value in getattr(self, group).items() if value is None}
            stored = {name.removeprefix(prefix): value for name, value in compared.items() if name.startswith(prefix)}
            values[group] = unset | stored
        if compared.get("parameter structured_outputs") != self.params.get("structured_outputs"):
            values["answer_schema"] = None
        return self.among(dict(self) | values)

    @cached_property
    def tokenization(self) -> dict[str, Any]:
        """The options for the tokenizer that were given."""
        options = {"truncate_prompt_tokens": self.truncate_prompt_tokens, "add_special_tokens": self.add_special_tokens}
        return {name: value for name, value in options.items() if value is not None}

    @property
    def adapter(self) -> tuple[str, str] | None:
        """The adapter's name and path."""
        return (self.lora.rstrip("/").rpartition("/")[2], self.lora) if self.lora else None

    @property
    def cut_answers_fail(self) -> bool:
        """Whether a part of an answer is no answer, as where the whole must have a certain form."""
        return bool(self.fail_on) or _has_constraint(self.params_of(None), "choice", *_OPEN_ENDED_CONSTRAINTS)

    def params_of(self, row: data.InputRow | None) -> dict[str, Any]:
        """The parameters of this row, or of one that has none of its own."""
        return self.params | (row.params if row else {}) | self.overrides

    def schema_fields(self) -> tuple[str, ...]:
        """The fields of the object that the answer must be. There are none if it may be anything else."""
        params = self.params_of(None)
        schema = parsed(params["structured_outputs"].get("json")) if _wants_json(params) else None
        if isinstance(schema, dict):
            # For a class that refers to itself, pydantic writes only a reference to its definition.
            name = str(schema.get("$ref")).removeprefix("#/$defs/")
            if name in schema.get("$defs", ()):
                schema = schema["$defs"][name]
        fields = schema.get("properties") if isinstance(schema, dict) else None
        return tuple(fields) if isinstance(fields, dict) else ()

    def output_keys(self, params: dict[str, Any], source: data.Input) -> list[str]:
        """The flags of a `Layout` that a row with these parameters calls for."""
        if source.is_openai_batch:
            return ["openai_batch"]
        if self.task == "choose":
            return ["choice", "probs", "coverage"]
        if source.has_document_lists:
            return ["scores", "ranks"]
        if self.task in POOLED_KEYS:
            return [POOLED_KEYS[self.task]]
        wanted = {
            "parsed": _wants_json(params),
            "logprobs": params.get("logprobs") is not None,
            "prompt_logprobs": params.get("prompt_logprobs") is not None,
            "completions": params.get("n", 1) != 1,
        }
        return [key for key, is_wanted in wanted.items() if is_wanted]

    def encode(self, row: data.InputRow, source: data.Input) -> Row:
        """The row's request, which has no seed yet. Its bytes make its answer's key, so their order must not change."""
        if row.prompt is None:
            return failed_row("invalid_request", (row.error or "").removeprefix(f"{row.where}: "), None)
        if row.later_turns and self.params_of(row).get("n") not in (None, 1):
            return failed_row("invalid_request", f"n: {ONE_ANSWER}", None)
        params, fields = self._params_and_fields(row) if row.params else self._usual_params_and_fields
        if source.is_openai_batch:
            fields = fields | {"token_details": False, "fit_to_context": True}
            return openai_row(row.prompt["url"], self.openai_body(row.prompt["body"]), fields)
        if self.task != "generate":
            fields = fields | {"task": self.task}
        if self.task == "choose":
            prompt = {name: value for name, value in row.prompt.items() if name != "choices"}
            return encode_row(Continued(prompt, row.prompt["choices"]), SCORING_PARAMS, fields)
        return encode_row(row.prompt, params, fields)

    @cached_property
    def _usual_params_and_fields(self) -> tuple[ParamsLike, dict[str, Any]]:
        """Most rows have no parameters of their own, so theirs are packed once."""
        params, fields = self._params_and_fields(None)
        try:
            return pack_params(params), fields
        except RequestError:
            return params, fields  # Each row then fails with the cause.

    def _params_and_fields(self, row: data.InputRow | None) -> tuple[ParamsLike, dict[str, Any]]:
        params = self.params_of(row)
        fields = {
            "fail_on_length": bool(self.fail_on) or _has_constraint(params, *_OPEN_ENDED_CONSTRAINTS),
            "is_json": _wants_json(params),
            "is_choice": _has_constraint(params, "choice"),
            "tokenization": self.tokenization,
            "lora": self.adapter,
        }
        return params, {"echo": False} | {name: value for name, value in fields.items() if value}

    def openai_body(self, body: dict[str, Any]) -> dict[str, Any]:
        """An OpenAI request with these parameters. Its own limit wins over ours, under whichever of its names."""
        params = self.params | self.tokenization
        if "max_completion_tokens" in body or "max_output_tokens" in body:
            params.pop("max_tokens", None)
        merged = params | body | self.overrides
        if "max_tokens" in self.overrides:
            merged.pop("max_completion_tokens", None)
        if "input" in body and "max_tokens" in merged:
            merged["max_output_tokens"] = merged.pop("max_tokens")
        return merged


def is_same_option(name: str, before: Any, now: Any) -> bool:
    """For two values of a compared option. The model writes a schema's fields, and reads a tool, in their order."""
    if before != now:
        return False
    if name == "--tools":
        return json.dumps(before) == json.dumps(now)
    return not name.endswith(" structured_outputs") or _orders_of_fields(before) == _orders_of_fields(now)


def _orders_of_fields(schema: Any) -> list[list[str]]:
    if isinstance(schema, list):
        return [order for item in schema for order in _orders_of_fields(item)]
    if not isinstance(schema, dict):
        return []
    own = [list(schema["properties"])] if isinstance(schema.get("properties"), dict) else []
    return own + _orders_of_fields([schema[key] for key in sorted(schema)])


def _wants_json(params: dict[str, Any]) -> bool:
    return _has_constraint(params, "json", "json_object")


def _has_constraint(params: dict[str, Any], *kinds: str) -> bool:
    structured = params.get("structured_outputs")
    return isinstance(structured, dict) and any(map(structured.get, kinds))
