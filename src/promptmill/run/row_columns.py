"""The columns that an output needs for the rows that it has so far."""

from dataclasses import replace

from promptmill import data
from promptmill.data.plain import pack_plain

from .output_rows import OutputRow


class RowColumns:
    """Rows may be noted in any order. `first_layout` has what the options call for."""

    def __init__(self, first_layout: data.Layout) -> None:
        self._first_layout = first_layout
        self._keys: set[str] = set()
        # Where each column first stands, so that their order does not depend on which rows finish first.
        self._places: dict[str, dict[str, tuple[int, int]]] = {"input": {}, "returned": {}}
        self._most_cells = 0  # in one row

    @property
    def layout(self) -> data.Layout:
        """With every column that the rows so far have."""
        layout = self._first_layout.widened(self._keys)
        if (flat := layout.flat) is None:
            return layout
        inputs, returned = (sorted(places, key=places.__getitem__) for places in self._places.values())
        flat = replace(flat, inputs=tuple(dict.fromkeys([*flat.inputs, *inputs])), results=(*flat.results, *returned))
        return replace(layout, flat=flat.for_rows_of(self._most_cells))

    def note(self, record: OutputRow) -> None:
        """Take in one more row."""
        self._keys.update(record)
        if not self._first_layout.flat:
            return
        position, inputs = record["index"], record.get("input", {})
        # A cell that a function passes on unchanged stays the input's, so that its column keeps its type.
        changed = [
            name
            for name, value in record.get("returned", {}).items()
            if name in ("index", "error") or name not in inputs or pack_plain(value) != pack_plain(inputs[name])
        ]
        self._most_cells = max(self._most_cells, len(inputs) + len(changed))
        for names, places in zip((inputs, changed), self._places.values(), strict=True):
            for number, name in enumerate(names):
                if name not in places or position < places[name][0]:
                    places[name] = position, number
