"""An input's rows as a stored job takes them, for `promptmill submit`. Each carries its cells along."""

import json
from collections.abc import Iterator

from promptmill import data
from promptmill.client.cache.keys import AnswerKeys
from promptmill.client.jobs.encoding import failed_row, pack_value
from promptmill.protocol import limits
from promptmill.protocol.job_creator import REFUSED_BYTES, FileRow
from promptmill.protocol.rows import Row, row_size

from .answers import seeded
from .rows import RunRows
from .spec import RunSpec


def stored_rows(spec: RunSpec) -> Iterator[Row]:
    """The same requests, with the same seeds, as a run of this spec sends."""
    keys = AnswerKeys("", spec.request.seed, "")
    for row in RunRows(spec):
        assert row.request and row.output_keys is not None
        origin = FileRow(
            row.index, row.start.get("source"), "", row.where, json.dumps(row.start["input"]), row.output_keys
        )
        if row.error and row.given and (as_read := _as_read(row.given)):
            origin = origin._replace(refused=as_read[:REFUSED_BYTES].encode(errors="replace"))
        request = seeded(row.request, row.answer_id, keys) if row.answer_id else row.request
        # A job that is submitted again is known by these bytes, so a row that needs no newer field has none.
        request = request._replace(metadata=pack_value("metadata", origin if origin.refused else origin[:-1]))
        if row_size(request) > limits.REQUEST_BYTES:
            reason = f"with its columns it is over {limits.REQUEST_BYTES:,} bytes; leave some out with --keep-columns"
            request = failed_row("too_large", reason, origin._replace(input="{}"))
        yield request


def _as_read(row: data.InputRow) -> str:
    """What a refused row was, unless the columns that it carries along show that."""
    return row.refused_text if row.cells == row.input else json.dumps(row.cells, ensure_ascii=False, default=repr)
