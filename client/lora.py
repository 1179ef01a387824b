"""Naming an adapter."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from promptmill.errors import UsageError
from promptmill.protocol import limits

from .call_options import check_text


@dataclass(frozen=True)
class LoRARequest:
    """Names a LoRA adapter, for the `lora_request` of a call or for `add_lora`. vLLM's own class is taken as well.

    - `lora_name` and the adapter's files identify it, so two clients may use the same `lora_int_id`.
    - `lora_int_id` is a whole number from 1, which `list_loras` returns and `remove_lora` takes.
    - `lora_path` is a folder that the workers can read, or a name on the Hub.
    - `base_model_name` and `load_inplace` have no effect. Changed files are always loaded again.
    """

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]
    base_model_name: str | None = None
    load_inplace: bool = False  # changed files are always loaded again

    @property
    def adapter_id(self) -> int:
        """The adapter's `lora_int_id`, under vLLM's other name for it."""
        return self.lora_int_id

    @property
    def name(self) -> str:
        """The adapter's `lora_name`, under vLLM's other name for it."""
        return self.lora_name

    @property
    def path(self) -> str:
        """The adapter's `lora_path`, as a string."""
        return os.fspath(self.lora_path)


def check_lora(request: Any) -> tuple[str, str]:
    """Its name and its path."""
    if not (hasattr(request, "lora_name") and hasattr(request, "lora_path")):
        raise UsageError(f"lora_request: give a LoRARequest, not {type(request).__name__}")
    check_text("lora_request.lora_name", request.lora_name or "", limits.NAME_CHARS)
    return request.lora_name, as_seen_by_workers("lora_request.lora_path", request.lora_path)


def as_seen_by_workers(name: str, path: Any) -> str:
    """A worker has another working folder. A path that is not here may be on the Hub, or on their machine."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    check_text(name, text or "")
    return str(Path(text).absolute() if Path(text).exists() else text)
