"""Importing the function or the class that an option names."""

import importlib
import importlib.util
import sys
import traceback
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from promptmill.errors import UsageError


def load(option: str, given: str, example: str) -> Any:
    """`given` is `file.py:name` or `package.module:name`. Every error ends with the `example` of the option's use."""
    place, colon, name = given.rpartition(":")
    if not (colon and place and name):
        raise UsageError(f"{option}: give a file and a name in it. {example}")
    if place.endswith(".py") and not Path(place).is_file():
        raise UsageError(f"{option}: there is no file {place}. {example}")
    try:
        module = _import_file(Path(place).resolve()) if place.endswith(".py") else _import_module(place)
    except (Exception, SystemExit) as error:
        frames = [each for each in traceback.extract_tb(error.__traceback__)[2:] if "importlib" not in each.filename]
        cause = "".join([*traceback.format_list(frames[-3:]), *traceback.format_exception_only(error)])
        raise UsageError(f"{option}: {place} cannot be imported:\n{cause}{example}") from None
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        own = [each for each, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise UsageError(
            f"{option}: {place} has no {name}; it defines {', '.join(own) or 'nothing'}. {example}"
        ) from None


def _import_file(path: Path) -> ModuleType:
    """As for `python file.py`, the files beside it can be imported."""
    # A file that is named like a module in use, such as queue.py, must not replace that one.
    for name in (path.stem, f"{path.stem}_of_user"):
        if getattr(module := sys.modules.get(name), "__file__", None) == str(path):
            assert module
            return module
        if module is None:
            break
    sys.path.append(str(path.parent))
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import_module(name: str) -> ModuleType:
    sys.path.append(str(Path.cwd()))
    return importlib.import_module(name)
