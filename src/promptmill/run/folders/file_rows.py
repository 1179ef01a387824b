"""One input file as a run of its own would read it, and the keys by which its rows are known."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import msgpack
from pydantic import JsonValue

from promptmill import data
from promptmill.data.prompts.column_paths import root_of
from promptmill.data.prompts.template import names_in
from promptmill.errors import UsageError
from promptmill.repeats import digest_of

from ..rows import texts_in
from ..share import FilePair
from ..spec import RunSpec
from .records import KEY_BYTES

_SAME_NOTES, _KINDS_OF_NOTES = 3, 100


class FileReader:
    """Opens the input's files one by one. Whatever is wrong with one is a `UsageError` that names it."""

    def __init__(self, spec: RunSpec) -> None:
        self._spec = spec
        self.named_columns: list[str] = []
        self._said: Counter[str] = Counter()

    @property
    def read_options(self) -> dict[str, JsonValue]:
        """With others than these, the same bytes may be other rows."""
        return self._spec.source.read_options.model_dump(mode="json", exclude_defaults=True)

    def open(self, file: FilePair) -> RunSpec:
        """The run's spec, with this one file as its input."""
        options = self._spec.source
        source = data.Input.of_one_among_many(
            file.source, options.read_options, options.prompt_options, self.named_columns
        )
        if options.prompt_options.has_choices and source.is_openai_batch:
            raise UsageError("OpenAI batch lines say what they ask for; leave out --choices")
        return replace(self._spec, source=source, only_file=file)

    def keys_of(self, file: FilePair) -> Iterator[bytes]:
        """This reads the whole file."""
        source = self.open(file).source
        return (key_of(row, source) for row in source)

    def pass_on_notes(self, file: FilePair, source: data.Input) -> None:
        """What has been said of a few files is not said of thousands."""
        for note in source.notes:
            kind = note.replace(file.source, "")
            if kind in self._said or len(self._said) < _KINDS_OF_NOTES:
                self._said[kind] += 1
                if self._said[kind] <= (1 if kind == note else _SAME_NOTES):
                    self._spec.source.notes.append(note)
        source.notes.clear()

    def find_named_columns(self, files: list[FilePair]) -> list[str]:
        """Which of the names in the options are columns. A file that lacks one then fails, and is not sent "{name}".

        Usually the first file has them all, and no other is opened.
        """
        read, options = self._spec.source.read_options, self._spec.source.prompt_options
        in_braces = names_in(options.template or "") | names_in(options.system_template or "")
        wanted = {root_of(name) for name in in_braces if re.fullmatch(r"[\w ]+", root_of(name))}
        wanted.update(options.keep_columns or ())
        found: list[str] = []
        for_a_function = data.PromptOptions(makes_prompts=False)
        for file in files:
            if len(found) == len(wanted):
                break
            try:
                columns = data.Input.of_one_among_many(file.source, read, for_a_function, ()).all_columns
            except UsageError:
                continue  # It is reported when its turn comes.
            found += sorted(wanted.intersection(columns).difference(found))
        return found


def key_of(row: data.InputRow, source: data.Input) -> bytes:
    """Of the row's cells and of its image, so that no parameter changes it."""
    image = row.prompt if source.prompt_options.image_column else None
    # A line that could not be read is known by its fault, without its place.
    facts = sorted(row.cells.items()) or (row.error or "").removeprefix(row.where), image
    return digest_of(msgpack.packb(facts, default=str, unicode_errors="surrogatepass"))[:KEY_BYTES]


def names_an_image_file(row: data.InputRow, source: data.Input) -> bool:
    """Whether the row's image may change while its file stays the same."""
    if not (column := source.prompt_options.image_column):
        return False
    texts = texts_in(row.cells.get(column) or row.cells.get(root_of(column)))
    return any(not text.startswith(("data:", "http://", "https://")) for text in texts)
