"""A schema that an answer must follow: a pydantic class, or a JSON schema."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, TypeAlias

from pydantic import BaseModel, PydanticUserError, ValidationError

from promptmill.errors import RequestError, UsageError
from promptmill.protocol.codec import explain

from .jobs.outputs import RequestOutput, answer_text

Schema: TypeAlias = type[BaseModel] | Mapping[str, Any]

# With these, the worker fails an answer that is cut off or is no JSON.
JSON_CHECKS = {"fail_on_length": True, "is_json": True}
_KEYWORDS = {"type", "properties", "items", "enum", "const", "pattern", "anyOf", "oneOf", "allOf", "$ref"}


def json_schema_of(schema: Schema, name: str = "schema") -> dict[str, Any]:
    """The JSON schema that the engine is given. `name` is the argument's, for an error."""
    if isinstance(schema, type) and issubclass(schema, BaseModel):
        try:
            return _schema_of_class(schema)
        except PydanticUserError as error:
            raise UsageError(f"{name}: {schema.__name__} has no JSON schema: {error.message}") from None
    if not isinstance(schema, Mapping):
        raise UsageError(f"{name}: give a pydantic class, or a JSON schema as a dict")
    if schema.get("type") == "json_schema":
        raise UsageError(f"{name} is OpenAI's response_format; give only its json_schema.schema")
    if not _KEYWORDS & schema.keys():
        raise UsageError(f'{name} is no JSON Schema: it has no "type" or the like')
    return dict(schema)


def parse(text: str, schema: Schema) -> Any:
    """An instance of the class, or plain data. Raises a RequestError if the text does not follow the schema."""
    try:
        return json.loads(text) if isinstance(schema, Mapping) else schema.model_validate_json(text)
    except ValidationError as error:
        raise RequestError(f"the answer is no {error.title}: {explain(error)}", "invalid_json") from None
    except (ValueError, RecursionError) as error:
        raise RequestError(f"the answer is not JSON: {error}", "invalid_json") from None


def parse_samples(output: RequestOutput, schema: Schema) -> RequestOutput:
    """Set each sample's `parsed`, or else the output's `error`. A sample that calls a tool has nothing to parse."""
    try:
        for sample in () if output.error else output.outputs:
            if not sample.tool_calls:
                sample.parsed = parse(answer_text(sample), schema)
    except RequestError as error:
        output.error = error
    return output


@lru_cache(maxsize=256)
def _schema_of_class(kind: type[BaseModel]) -> dict[str, Any]:
    return kind.model_json_schema()
