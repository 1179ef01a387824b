"""Whether a run takes the file as its unit, and if so which files it has."""

from collections.abc import Sequence
from contextlib import closing, suppress

from promptmill import data
from promptmill.data import storage
from promptmill.data.read.paths import resolve
from promptmill.data.stamps import stamps_of
from promptmill.errors import StateError, UsageError

from ..share import FilePair, Share, divide
from ..spec import OutputSpec
from ..state import FORMAT, State
from .ledger import Ledger


def share_for(
    paths: Sequence[str], read: data.ReadOptions, output: OutputSpec, notes: list[str], *, only_if_asked: bool = False
) -> Share | None:
    """None for a run that treats its input as one sequence of rows.

    That is one with a single file, or with an option that picks rows across files. With `only_if_asked` it is any run
    that has no `--shard-files`, and whose folder is not filled a file at a time already.
    """
    folder, shard = output.output, output.shard_files
    if not (folder and data.is_output_folder(folder)):
        return None
    is_settled = shard is not None or Ledger(folder).exists()
    if obstacle := _obstacle(paths, read, output):
        if is_settled:
            reason = "--shard-files takes whole files" if shard else f"{folder} is filled with whole files"
            raise UsageError(f"{reason}, so it cannot have {obstacle}. For a trial, give --sample, or another output")
        return None
    if not is_settled and (only_if_asked or _must_go_on_as_it_began(output)):
        return None
    sources = resolve(paths, folder, notes)
    if not is_settled and sources == [*paths][:1]:
        return None
    stamps = stamps_of(sources)
    if missing := [source for source in sources if source not in stamps]:
        if not is_settled:
            return None  # It may be a pipe.
        raise UsageError(f"cannot read {missing[0]}: it is no file")
    names = data.names_in_folder(folder, sources, output.output_format)
    counted_names = data.names_in_folder(folder, sources, None) if output.output_format else names
    files = [FilePair(source, stamps[source], names[source], counted_names[source]) for source in sources]
    return divide(files, *shard or (0, 1))


def _obstacle(paths: Sequence[str], read: data.ReadOptions, output: OutputSpec) -> str | None:
    obstacles = {
        "--limit": read.limit is not None,
        "--shard": read.shard is not None,
        "--order finished": output.order == "finished",
        "an input that is no file": not paths or any(path == storage.STDIN or storage.is_web(path) for path in paths),
    }
    return next((name for name, is_there in obstacles.items() if is_there), None)


def _must_go_on_as_it_began(output: OutputSpec) -> bool:
    """Whether the state holds a run whose output could not be made again from its answers alone."""
    state = State(output.state_folder)
    with suppress(StateError):
        if (stored := state.read_manifest()) is None:
            return False
        if stored["format"] == FORMAT and (manifest := state.load()) and state.answers:
            with closing(state.answers) as answers:
                is_whole = answers.has_model_answers() and not (answers.has_old_keys() or state.was_pruned)
            is_unusual = manifest.lacks_answers or manifest.retry_options or manifest.migrated_at
            return manifest.started and bool(is_unusual or not is_whole)
    return True
