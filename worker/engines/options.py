"""The user's options for an engine, as one value that is made once and then only passed on."""

import json
import re
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

OPTION = re.compile(r"--?[A-Za-z]")  # The start of an option's name, which a negative number or `-` is not.
_SHORT_NAMES = {"-q": "--quantization", "-ep": "--enable-expert-parallel"}


@dataclass(frozen=True)
class EngineOptions:
    """The options as they were given. The engine's own parser gives them their types, inside the worker."""

    words: tuple[str, ...] = ()  # From a command line, without its inputs.
    keywords: dict[str, Any] = field(default_factory=dict)  # From Python. They win over the words.

    def by_name(self) -> dict[str, Any]:
        """Each value in one form, whichever of vLLM's spellings it had, for a process that does not import vLLM.

        `--hf_overrides.a 1` and `--hf-overrides '{"a": 1}'` both give `{"hf-overrides": {"a": 1}}`.
        """
        whole: dict[str, Any] = {}
        dotted: dict[str, Any] = {}
        starts = [index for index, word in enumerate(self.words) if OPTION.match(word)]
        for start, end in zip(starts, [*starts[1:], None], strict=False):
            flag, *values = *self.words[start].split("=", 1), *self.words[start + 1 : end]
            name, *keys = _SHORT_NAMES.get(flag, flag).removesuffix("+").split(".")
            name, text = name.lstrip("-").replace("_", "-"), " ".join(values)
            if keys:
                leaf = text.split(",") if flag.endswith("+") else _decoded(text)
                dotted = _merged(dotted, reduce(lambda inner, key: {key: inner}, reversed([name, *keys]), leaf))
            elif values:
                whole[name] = _decoded(text) if text.lstrip().startswith("{") else text
            else:
                whole[name.removeprefix("no-")] = not name.startswith("no-")
        # In vLLM, an option's dotted keys replace the whole of its JSON.
        return whole | dotted | {name.replace("_", "-"): value for name, value in self.keywords.items()}


def _decoded(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _merged(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _merged(old.get(key), value) for key, value in new.items()}
    return old + new if isinstance(old, list) and isinstance(new, list) else new
