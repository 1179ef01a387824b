"""The rows of `--task score`: a query with one document, or with a list of them."""

from collections.abc import Sequence
from typing import Any

from promptmill.data.cells import RowError, is_unset, parsed
from promptmill.data.columns import find, fold, matching


def document_column(columns: Sequence[str]) -> str:
    """The one that is meant where no option names it."""
    has_lists = matching("documents", columns) and not matching("document", columns)
    return find("documents" if has_lists else "document", columns, "--task score")


def as_list(column: str, cell: Any) -> list[Any] | None:
    """The cell's documents, if it lists some. Text in a column that is named `document` is always one."""
    listed = cell if fold(column) == "document" else parsed(cell)
    is_spelt_list = isinstance(listed, list) and all(isinstance(each, str) for each in listed)
    return listed if isinstance(cell, list) or is_spelt_list else None


def pair(query: Any, document: Any) -> dict[str, Any]:
    """The prompt for one document."""
    return {"query": _text("the query", query), "document": _text("the document", document)}


def with_documents(query: Any, documents: list[Any]) -> dict[str, Any]:
    """The prompt for a list of them."""
    if not documents:
        raise RowError("the list of documents is empty")
    texts = [_text(f"document {number}", each) for number, each in enumerate(documents, 1)]
    return {"query": _text("the query", query), "documents": texts}


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise RowError(f"{name} is {'empty' if is_unset(value) else 'not text'}")
    return value
