"""From a file's rows to requests. Each carries its input along, to be written beside its output."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from promptmill import data
from promptmill.client.jobs.encoding import Continued, encode_row, failed_row, openai_row, row_seed
from promptmill.client.scoring import PARAMS as SCORING_PARAMS
from promptmill.data.cells import parsed
from promptmill.data.strict_json import as_text
from promptmill.protocol import limits
from promptmill.protocol.job_creator import FileRow
from promptmill.protocol.rows import Row

POOLED_KEYS = {"embed": "embedding", "classify": "probs", "score": "score"}
ONE_ANSWER = "a conversation goes on from one answer to each turn"
# Only the model's own end shows that an answer under one of these is whole.
_OPEN_ENDED_CONSTRAINTS = ("json", "json_object", "regex", "grammar")
_MOST_INPUT_BYTES = limits.REQUEST_BYTES - limits.MIB  # the rest of a row's metadata is small


@dataclass(frozen=True)
class Recipe:
    """What the command line adds to each row."""

    task: str = "generate"  # that of `--task`, or "choose" for rows with choices
    params: dict[str, Any] = field(default_factory=dict)
    overrides: dict[str, Any] = field(default_factory=dict)
    schema: Any = None  # the pydantic class or the JSON schema that `params` has as a constraint
    seed: int | None = None
    fail_on_length: bool = False
    truncate_prompt_tokens: int | None = None
    lora: str | None = None
    add_special_tokens: bool | None = None

    @cached_property
    def tokenization(self) -> dict[str, Any]:
        """The options for the tokenizer that were given."""
        options = {"truncate_prompt_tokens": self.truncate_prompt_tokens, "add_special_tokens": self.add_special_tokens}
        return {name: value for name, value in options.items() if value is not None}

    @property
    def adapter(self) -> tuple[str, str] | None:
        """Its name and its path."""
        return (self.lora.rstrip("/").rpartition("/")[2], self.lora) if self.lora else None

    def params_of(self, row: data.InputRow) -> dict[str, Any]:
        return self.params | row.params | self.overrides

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
            "parsed": wants_json(params),
            "logprobs": params.get("logprobs") is not None,
            "prompt_logprobs": params.get("prompt_logprobs") is not None,
            "completions": params.get("n", 1) != 1,
        }
        return [key for key, is_wanted in wanted.items() if is_wanted]

    def request(self, row: data.InputRow, source: data.Input, output_file: str = "", retries: int = 0) -> Row:
        """The row as a stored job takes it."""
        # A file's name need not be valid UTF-8.
        name = as_text(row.source) if len(source.files) > 1 and not output_file else None
        keys = self.output_keys(self.params_of(row), source)
        if "score" in keys and "documents" in (row.prompt or ()):  # a first list, far down the file
            keys = ["scores", "ranks"]
        origin = FileRow(row.index, name, output_file, as_text(row.where), json.dumps(row.input), keys)
        if len(origin.input) > _MOST_INPUT_BYTES:
            reason = f"its columns take over {_MOST_INPUT_BYTES:,} bytes as JSON; leave some out with --keep-columns"
            return failed_row("too_large", reason, origin._replace(input="{}"))
        parts = (self.seed, row.index, retries) if retries else (self.seed, row.index)
        return self.encode(row, source, None if self.seed is None else row_seed(*parts), origin)

    def encode(self, row: data.InputRow, source: data.Input, seed: int | None, origin: FileRow | None) -> Row:
        """The row's request, with this seed and this metadata."""
        if row.prompt is None:
            return failed_row("invalid_request", (row.error or "").removeprefix(f"{row.where}: "), origin)
        params = self.params_of(row)
        if row.later_turns and params.get("n") not in (None, 1):
            return failed_row("invalid_request", f"n: {ONE_ANSWER}", origin)
        fields: dict[str, Any] = {"echo": False}
        if seed is not None:
            fields["seed"] = seed
        if self.fail_on_length or _has_constraint(params, *_OPEN_ENDED_CONSTRAINTS):
            fields["fail_on_length"] = True
        if wants_json(params):
            fields["is_json"] = True
        if _has_constraint(params, "choice"):
            fields["is_choice"] = True
        if self.tokenization:
            fields["tokenization"] = self.tokenization
        if self.adapter:
            fields["lora"] = self.adapter
        if source.is_openai_batch:
            fields |= {"token_details": False, "fit_to_context": True}
            return openai_row(row.prompt["url"], self._batch_body(row.prompt["body"]), fields, origin)
        if self.task != "generate":
            fields["task"] = self.task
        if self.task == "choose":
            prompt = {name: value for name, value in row.prompt.items() if name != "choices"}
            return encode_row(Continued(prompt, row.prompt["choices"]), SCORING_PARAMS, fields, origin)
        return encode_row(row.prompt, params, fields, origin)

    def _batch_body(self, body: dict[str, Any]) -> dict[str, Any]:
        """A line's own limit wins over ours, under whichever of its names."""
        params = self.params | self.tokenization
        if "max_completion_tokens" in body or "max_output_tokens" in body:
            params.pop("max_tokens", None)
        merged = params | body | self.overrides
        if "max_tokens" in self.overrides:
            merged.pop("max_completion_tokens", None)
        if "input" in body and "max_tokens" in merged:
            merged["max_output_tokens"] = merged.pop("max_tokens")
        return merged


def schema_fields(params: dict[str, Any]) -> tuple[str, ...]:
    """The fields of the object that the answer must be. There are none if it may be anything else."""
    schema = parsed(params["structured_outputs"].get("json")) if wants_json(params) else None
    if isinstance(schema, dict):
        # For a class that refers to itself, pydantic writes only a reference to its definition.
        name = str(schema.get("$ref")).removeprefix("#/$defs/")
        if name in schema.get("$defs", ()):
            schema = schema["$defs"][name]
    fields = schema.get("properties") if isinstance(schema, dict) else None
    return tuple(fields) if isinstance(fields, dict) else ()


def wants_json(params: dict[str, Any]) -> bool:
    """Whether the answer must be JSON."""
    return _has_constraint(params, "json", "json_object")


def is_constrained(params: dict[str, Any]) -> bool:
    """Whether the whole answer must have a certain form, so that a part of it is no answer."""
    return _has_constraint(params, "choice", *_OPEN_ENDED_CONSTRAINTS)


def _has_constraint(params: dict[str, Any], *kinds: str) -> bool:
    structured = params.get("structured_outputs")
    return isinstance(structured, dict) and any(map(structured.get, kinds))
