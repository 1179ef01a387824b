"""From the paths, globs, folders and URLs that were typed to a list of files."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path

from promptmill.data.read.formats import FORMAT_OF_EXTENSION
from promptmill.data.storage import STDIN, extension, failing_as, filesystem, is_url, is_web
from promptmill.errors import UsageError


def resolve(paths: Sequence[str], output: str | None, notes: list[str]) -> list[str]:
    """Every file once, in sorted order. A folder or a glob never takes in the run's own `output`."""
    if not paths:
        raise UsageError("there is no input: give a file, '-' for standard input, or --prompt TEXT")
    files: dict[str, str] = {}
    for path in paths:
        with failing_as(UsageError, f"cannot read {path}"):
            for name in _expand(path, output, notes):
                files.setdefault(identity(name), name)
    return sorted(files.values())


def identity(name: str) -> str:
    """The same for two spellings of one file."""
    return name.rstrip("/") if is_url(name) or name == STDIN else os.path.realpath(name)


def _expand(path: str, output: str | None, notes: list[str]) -> list[str]:
    if path == STDIN or is_web(path):
        return [path]
    if (inside := _list_folder(path)) is not None:
        files = _data_files(path, _without_output(inside, path, output), notes)
        if not files:
            known = ", ".join(FORMAT_OF_EXTENSION)
            raise UsageError(f"the folder {path} has no file that ends in {known}; name the files themselves")
        return files
    if not any(mark in path for mark in "*?[") or Path(path).exists():
        return [path]
    if files := _without_output(_glob(path), path, output):
        return files
    raise UsageError(f"no file matches {path}")


def _list_folder(path: str) -> list[str] | None:
    if not is_url(path):
        return [str(file) for file in Path(path).rglob("*") if not file.is_dir()] if Path(path).is_dir() else None
    store, inner = filesystem(path)
    return [store.unstrip_protocol(name) for name in store.find(inner)] if store.isdir(inner) else None


def _glob(pattern: str) -> list[str]:
    if not is_url(pattern):
        return [name for name in glob.glob(pattern, recursive=True) if not Path(name).is_dir()]  # noqa: PTH207
    store, inner = filesystem(pattern)
    found = store.glob(inner, detail=True)
    return [store.unstrip_protocol(name) for name, info in found.items() if info["type"] == "file"]


def _without_output(files: list[str], path: str, output: str | None) -> list[str]:
    if output is None or identity(output) == identity(path):
        return files
    own = identity(output)
    return [name for name in files if not f"{identity(name)}/".startswith((f"{own}/", f"{own}.state/"))]


def _data_files(folder: str, files: list[str], notes: list[str]) -> list[str]:
    """Leave out what lies beside data: `_SUCCESS`, `.cache/`, a README, a licence, Excel's `~$` lock files."""
    depth = len(Path(folder).parts)
    visible = [
        name
        for name in files
        if not any(part.startswith((".", "_", "~$")) or part.endswith(".state") for part in Path(name).parts[depth:])
    ]
    data = [name for name in visible if extension(name) in FORMAT_OF_EXTENSION]
    # Beside files of another format, a workbook or a text is more likely someone's notes.
    for format in ("excel", "text"):
        data = [name for name in data if FORMAT_OF_EXTENSION[extension(name)] != format] or data
    if left_out := sorted(set(visible) - set(data)):
        more = f" and {len(left_out) - 3} more" if len(left_out) > 3 else ""
        notes.append(f"{folder}: left out {', '.join(Path(name).name for name in left_out[:3])}{more}")
    return data
