"""Marks torch's companions as absent where they cannot load. Text models need none of them.

It is on PYTHONPATH, because vLLM inspects a model in an interpreter of its own.
"""

import sys

sys.modules.update(dict.fromkeys(("torchvision", "torchaudio", "torchcodec")))  # type: ignore[arg-type]
