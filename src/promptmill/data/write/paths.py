"""Where results go: checking the place before a model loads, and naming the files in a folder."""

import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Literal, get_args

from promptmill.data import compression, storage
from promptmill.data.read.formats import FORMAT_OF_EXTENSION
from promptmill.data.read.paths import identity
from promptmill.errors import UsageError

OutputFormat = Literal[
    "parquet", "jsonl", "jsonl.gz", "jsonl.zst", "csv", "csv.gz", "csv.zst", "tsv", "tsv.gz", "tsv.zst"
]
OUTPUT_FORMATS = get_args(OutputFormat)
_UNWRITTEN = (".xlsx", ".xls", ".zip", ".bz2", ".xz", ".arrow", ".feather")


def output_format(path: str) -> str:
    formats = {".csv": "csv", ".tsv": "tsv", ".parquet": "parquet", ".pq": "parquet"}
    return formats.get(storage.extension(path), "jsonl")


def is_output_folder(path: str) -> bool:
    return path.endswith("/") or (not storage.is_url(path) and Path(path).is_dir())


def is_device(path: str) -> bool:
    """Such as /dev/null or a named pipe, which is written to and never replaced."""
    return Path(path).exists() and not Path(path).is_file() and not Path(path).is_dir()


def output_signature(path: str) -> tuple[int, ...] | None:
    """The file's size and the time of its last change, or None if there is no file. A URL has only its size."""
    with storage.failing_as(UsageError, f"cannot reach {path}"):
        if storage.is_url(path):
            store, inner = storage.filesystem(path)
            store.invalidate_cache()
            return (int(store.size(inner)),) if store.isfile(inner) else None
        status = Path(path).stat() if Path(path).is_file() else None
        return (status.st_size, status.st_mtime_ns) if status else None


def output_names(folder: str, input_files: Sequence[str], format: OutputFormat | None = None) -> dict[str, str]:
    """Each input file's output in `folder`: its path below the inputs' common folder.

    Without a `format`, JSON Lines, CSV, TSV and Parquet keep their names and formats. The others become `.jsonl`.
    """
    if not input_files:
        raise UsageError(f"{folder} is a folder, which takes a file for each input file; give -o a file name")
    paths = [_full_path(name) for name in input_files]
    common = os.path.commonpath([path.parent for path in paths])
    inputs: dict[str, str] = {}
    for name, path in zip(input_files, paths, strict=True):
        relative = path.relative_to(common)
        unpacked = relative.with_name(compression.without_suffix(relative.name))
        if format:
            is_known = storage.extension(name) in FORMAT_OF_EXTENSION
            relative = unpacked.with_name(f"{unpacked.stem if is_known else unpacked.name}.{format}")
        elif output_format(name) == "parquet":
            relative = unpacked
        elif storage.extension(name) not in (".jsonl", ".csv", ".tsv"):
            relative = unpacked.with_suffix(".jsonl")
        if str(relative).encode(errors="replace").decode() != str(relative):
            raise UsageError(f"the name of {name!a} is not UTF-8, so it cannot name an output; rename it")
        output = f"{folder.rstrip('/')}/{relative}"
        if inputs.setdefault(output, name) != name:
            raise UsageError(f"{inputs[output]} and {name} would both be written to {output}; rename one")
    return {name: output for output, name in inputs.items()}


def names_in_folder(folder: str, input_files: Sequence[str], format: OutputFormat | None) -> dict[str, str]:
    """The same as `output_names`, without the folder's own path."""
    prefix = f"{folder.rstrip('/')}/"
    return {name: path.removeprefix(prefix) for name, path in output_names(folder, input_files, format).items()}


def check_output(path: str | None, input_files: Sequence[str], format: OutputFormat | None = None) -> None:
    """Refuse a file or a folder that cannot take the results. Of a folder, only the parent must exist."""
    if path is None or is_device(path):
        return
    inputs = {identity(name) for name in input_files}
    for file in output_names(path, input_files, format).values() if is_output_folder(path) else [path]:
        if identity(file) in inputs:
            raise UsageError(f"the output {file} is also an input; give -o another name")
        is_parquet = output_format(file) == "parquet"
        if storage.extension(file) in _UNWRITTEN or (is_parquet and compression.is_named_compressed(file)):
            raise UsageError(f"cannot write {file}: end it in .jsonl, .csv, .tsv, those with .gz or .zst, or .parquet")
        if is_parquet:
            storage.require("pyarrow.parquet", "parquet", file)
    with storage.failing_as(UsageError, f"cannot write {path}"):
        if storage.is_url(path):
            _check_url(path)
        else:
            _check_local(path)


def _full_path(name: str) -> PurePosixPath:
    if storage.is_url(name):
        return PurePosixPath("/", os.path.normpath("/" + storage.without_query(name).partition("://")[2]))
    return PurePosixPath(os.path.normpath(Path("stdin" if name == storage.STDIN else name).absolute()))


def _check_local(path: str) -> None:
    target = Path(path).resolve()
    if is_output_folder(path) and target.is_file():
        raise UsageError(f"cannot write {path}: it is a file, not a folder")
    folder = target if target.is_dir() else target.parent
    if not folder.is_dir():
        raise UsageError(f"cannot write {path}: the folder {folder} does not exist; create it first")
    tempfile.TemporaryFile(dir=folder).close()


def _check_url(url: str) -> None:
    if storage.is_web(url):
        raise UsageError(f"cannot write {url}: a web address can only be read; use a file or a store like s3://")
    # Only a write shows that the bucket exists and that these credentials may write to it.
    store, probe = storage.filesystem(f"{url}.write-check")
    store.pipe_file(probe, b"")
    with suppress(OSError):  # the right to write need not include the right to delete
        store.rm_file(probe)
