"""vLLM's `--config` file. The engine reads it too, but some of its options decide which engines are started."""

import os
from pathlib import Path
from typing import Any

from promptmill.errors import UsageError

from ..engines.options import EngineOptions


def options_in_file(options: EngineOptions) -> dict[str, Any]:
    """The options in the file that `options` names, if it names one, with dashes in their names."""
    path = options.by_name().get("config")
    if not path:
        return {}
    if not isinstance(path, str | os.PathLike):
        raise UsageError("--config: give a YAML file")
    import yaml  # Imported here, since few commands need it.

    try:
        content = yaml.safe_load(Path(path).read_bytes())
    except OSError as error:
        raise UsageError(f"--config: cannot read {path}: {error.strerror}") from None
    except yaml.YAMLError as error:
        raise UsageError(f"--config: {path} is not YAML: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict):
        raise UsageError(f"--config: {path} must have options and their values, such as `tensor-parallel-size: 2`")
    return {str(name).replace("_", "-"): value for name, value in content.items()}
