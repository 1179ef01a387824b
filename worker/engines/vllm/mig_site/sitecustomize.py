"""Lets vLLM find the card of a MIG instance. Python runs this first in each process of a worker that has one.

vLLM asks NVML for the instance's index, which counts within its card, and then opens the card with that number.
It does so while it is imported, also in processes that it starts itself, so there is no later place to mend it.
"""

import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from typing import Any


class _MendedNvml(SourceFileLoader):
    @classmethod
    def find_spec(cls, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        """Load vLLM's copy of pynvml with this class, and leave every other module to Python."""
        spec = PathFinder.find_spec(name, path) if name == "vllm.third_party.pynvml" else None
        if spec and spec.origin:
            spec.loader = cls(name, spec.origin)
        return spec

    def exec_module(self, nvml: Any) -> None:
        """Make an instance's index that of its card."""
        super().exec_module(nvml)
        index_of = nvml.nvmlDeviceGetIndex

        def index_of_card(handle: Any) -> Any:
            is_instance = nvml.nvmlDeviceIsMigDeviceHandle(handle)
            return index_of(nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle) if is_instance else handle)

        nvml.nvmlDeviceGetIndex = index_of_card


sys.meta_path.insert(0, _MendedNvml)
