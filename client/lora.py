"""Naming an adapter."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from promptmill.errors import UsageError
from promptmill.protocol import limits

from .options import check_text


@dataclass(frozen=True)
class LoRARequest:
    """As vLLM's, which is taken as well. An adapter is known by its name and its files, not by its id."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]
    base_model_name: str | None = None
    load_inplace: bool = False  # changed files are always loaded again

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def path(self) -> str:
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
