"""Groups of options that are frozen, typed and checked when they are made."""

import json
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from promptmill.errors import UsageError


class Resume(Enum):
    """A field that is annotated with one of these bears on the output, so a run resumes only with the same value."""

    COMPARES = auto()
    COMPARES_EXCEPT_ON_RETRY = auto()


def flag_of(name: str) -> str:
    """An option's name on the command line."""
    return f"--{name.replace('_', '-')}"


class CheckedOptions(BaseModel):
    """Making one raises a UsageError that names the first option which cannot be used."""

    model_config = ConfigDict(frozen=True, extra="forbid", arbitrary_types_allowed=True, defer_build=True)

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            first = error.errors()[0]
            if isinstance(own := first.get("ctx", {}).get("error"), UsageError):
                raise own from None
            reason = first["msg"].replace("Input should", "it should")
            raise UsageError(f"{flag_of(str(first['loc'][0]))}: {reason}") from None

    @classmethod
    def among(cls, options: Mapping[str, Any], **fixed: Any) -> Self:
        """Take this group's options out of all those of a command or a call. One that is None is not given."""
        given = {name: options[name] for name in cls.model_fields if options.get(name) is not None}
        return cls(**given | fixed)

    @classmethod
    def names_marked(cls, *marks: Resume) -> list[str]:
        """The fields that are annotated with one of these."""
        return [name for name, field in cls.model_fields.items() if any(mark in field.metadata for mark in marks)]

    def compared(self) -> dict[str, Any]:
        """The options that a resume compares and that do not have their default, by flag and as JSON holds them."""
        values = {name: getattr(self, name) for name in self.names_marked(*Resume)}
        given = {name: value for name, value in values.items() if value != type(self).model_fields[name].default}
        return {flag_of(name): json.loads(json.dumps(value)) for name, value in given.items()}
