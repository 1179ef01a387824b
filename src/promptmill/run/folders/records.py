"""What an output folder says about itself. These are stored, so a new field needs a default."""

import json

from pydantic import BaseModel, JsonValue

from promptmill.data.stamps import Stamp
from promptmill.repeats import digest_of

FORMAT = 1
KEY_BYTES = 12  # of the digest by which an input row is known

Fingerprints = dict[str, list[str]]  # by a model's name and adapter, as `models.name_of` spells them


class FolderSettings(BaseModel):
    """What all the files of a folder are made with."""

    format: int = FORMAT
    options: dict[str, JsonValue]  # `RunSpec.compared`, without those that say which model answers
    model_options: dict[str, JsonValue] = {}
    is_pipeline: bool = False
    function: str | None = None  # a digest of all that it can reach
    started: bool = False  # Until there is an answer there is nothing to lose, so the command may change.
    models: Fingerprints = {}  # A name has several only after `--allow-mixed`.
    model_parts: dict[str, str] = {}  # of the run's own model, so that a refusal can name a change
    named_columns: list[str] | None = None  # those that the templates and `--keep-columns` name, and that a file has
    counts_within_files: bool = False  # `index` begins at 0 in each file
    files: int = 0  # how many the input had when a task last looked

    @property
    def recipe(self) -> str:
        """A digest of all that makes an output row of an input row, but for the model."""
        return digest_of(json.dumps([sorted(self.options.items()), self.is_pipeline, self.function]).encode()).hex()

    def fit(self, record: "FileRecord") -> bool:
        """Whether a file was made with these settings."""
        has_their_models = all({*made_by} <= {*self.models.get(name, ())} for name, made_by in record.models.items())
        return has_their_models and record.recipe == self.recipe


class FileRecord(BaseModel):
    """One version of an output file."""

    name: str
    digest: str  # of its bytes
    recipe: str
    models: Fingerprints
    with_context: list[str] = []  # the whole fingerprints of those answers that another length of context would change
    states: list[str]  # the names of the states that between them have its answers; "" is one that is gone
    task: str  # who made it: "I/N", or else its state's folder

    source: str
    source_stamp: Stamp | None  # None if its rows name image files, so that only reading them shows a change
    read_options: dict[str, JsonValue]
    source_digest: str  # of the keys of the input's rows
    source_rows: int
    first_index: int

    rows: int
    failed: int
    dropped: int
    answer_keys: list[str]  # as in `Contents`
    returned: list[str] | None

    # These two are noted once the file is in its place.
    stamp: Stamp | None = None
    is_discarded: bool = False  # by a `--restart` that has yet to replace it
