"""The parameters that a row has in its own columns."""

from collections.abc import Sequence
from typing import Any

from promptmill.data.cells import RowError, is_unset, parsed
from promptmill.data.columns import find, fold, listed, matching
from promptmill.data.prompts.prompt_options import PromptOptions
from promptmill.data.read.table import Cells
from promptmill.padding import with_whole_numbers

# Columns with these names are data unless --param-columns says otherwise, and the user is told.
_LIKE_PARAMETERS = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "n", "stop", "stop_token_ids", "min_tokens"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias", "ignore_eos"),
    *("logprobs", "prompt_logprobs", "structured_outputs"),
)


class RowParams:
    def __init__(self, options: PromptOptions, columns: Sequence[str]) -> None:
        own = ("sampling_params", "max_tokens") if options.task == "generate" and not options.has_choices else ()
        # From column to parameter. A later one wins.
        self._names = {column: name for name in own for column in matching(name, columns) or [name]}
        self._names |= {find(name, columns, "--param-columns"): fold(name) for name in options.param_columns}
        self._columns = self._names.keys()
        self._used = [column for column in columns if column in self._names]
        self._unused = [name for name in columns if fold(name) in _LIKE_PARAMETERS and name not in self._names]

    def notes(self) -> list[str]:
        used = [f"each row's own parameters come from {listed(self._used)}"] if self._used else []
        return used + [
            f"column {name!r} is kept as data; to use it as a parameter, give --param-columns {name}"
            for name in self._unused
        ]

    def of(self, cells: Cells) -> dict[str, Any]:
        if self._columns.isdisjoint(cells):
            return {}
        params: dict[str, Any] = {}
        for column, name in self._names.items():
            value = cells.get(column)
            if is_unset(value) and not (name == "stop" and isinstance(value, str) and value):
                continue
            if name != "sampling_params":
                params[name] = _typed(name, value)
            elif isinstance(value := parsed(value), dict):
                params |= {key: item for key, item in value.items() if item is not None}
            elif value is not None:
                raise RowError(f"{column} must be a JSON object")
        return params


def _typed(name: str, value: Any) -> Any:
    if isinstance(value, str) and (name != "stop" or value.startswith("[")):
        value = {"TRUE": True, "FALSE": False}.get(value, parsed(value))
    # One empty cell makes pandas write a column of whole numbers as 64.0.
    return with_whole_numbers(value) if isinstance(value, float) else value
