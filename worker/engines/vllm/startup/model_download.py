"""How much of a model has arrived, by its folder in the Hub's cache. Any of a machine's workers may be fetching it.

Importing this does not import vLLM.
"""

import contextlib
import json
import time
from pathlib import Path

from huggingface_hub import constants

from ... import EngineSpec

_INDEX = "model.safetensors.index.json"


class Download:
    """The files that arrive from now on, together with those that the model's snapshot has already."""

    def __init__(self, spec: EngineSpec) -> None:
        cache = spec.options.by_name().get("download-dir") or constants.HF_HUB_CACHE
        self._folder = Path(str(cache), f"models--{spec.model.replace('/', '--')}")
        self._since = time.time()

    def sizes(self) -> tuple[int, int | None] | None:
        """The bytes that are here, and those of all the weights if an index gives them. None while no file arrives."""
        try:
            if not (arriving := self._arriving()):
                return None
            snapshot = max(self._folder.glob("snapshots/*"), key=lambda each: each.stat().st_mtime)
            here = sum(arriving) + sum(file.stat().st_size for file in snapshot.rglob("*") if file.is_file())
        except (OSError, ValueError):  # A file was renamed meanwhile, or there is no snapshot yet.
            return None
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            # The index counts neither the small files nor the headers of the large ones.
            return here, max(here, int(json.loads((snapshot / _INDEX).read_text())["metadata"]["total_size"]))
        return here, None

    def _arriving(self) -> list[int]:
        """A download that was killed leaves its partial file behind, and the next try may begin another."""
        sizes = {}
        for file in sorted(self._folder.glob("blobs/*.incomplete"), key=lambda each: each.stat().st_mtime):
            whole = file.with_name(file.name.partition(".")[0])
            if file.stat().st_mtime >= self._since and not whole.exists():
                sizes[whole] = file.stat().st_size
        return list(sizes.values())
