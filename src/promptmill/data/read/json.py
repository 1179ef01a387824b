"""JSON Lines and whole JSON documents, told apart by their first lines."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from typing import Any

from promptmill.data.cells import MAX_DEPTH, is_too_deep
from promptmill.data.columns import fold
from promptmill.data.read import text
from promptmill.data.read.damage import DamagedFileError
from promptmill.data.read.head import put_back
from promptmill.data.read.table import Cells, NumberedCells, Table, refused
from promptmill.errors import UsageError

_TOO_DEEP = f"the JSON is nested more than {MAX_DEPTH} levels deep"
_ROW_LISTS = ("data", "rows", "records", "items", "examples", "instances", "prompts", "questions")

# Not strict, so that a tab typed inside a string is a tab.
_decode = json.JSONDecoder(strict=False).raw_decode
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff\x1a]*")


def looks_like_json(head: str) -> bool:
    return re.match(r'\s*(\{\s*"|\[\s*(\{|"|\]\s*$))', head) is not None or any(
        isinstance(_sole_value(line), dict) for line in head.split("\n", 5)[:5]
    )


def starts_a_document(head: str, wanted: Collection[str]) -> bool:
    """Whether it begins as an array of rows or as an indented object does, or is only `{"data": [...]}`."""
    if re.match(r'\s*(\[\s*[{"]|\{\n +")', head):
        return True
    whole = _sole_value(head)
    return isinstance(whole, dict) and len(whole) == 1 and _rows_in(whole, wanted) != [whole]


def read_json_lines(lines: Iterable[str]) -> Table:
    return Table("JSON Lines", _line_records(lines))


def read_json(lines: Iterator[str], wanted: Collection[str]) -> Table:
    head, filled = [], []
    for line in lines:
        head.append(line)
        if line.strip():
            filled.append(line)
        if len(filled) == 5:
            break
    if _is_json_lines(filled, wanted):
        return read_json_lines(put_back(head, lines))
    rows = _document_rows(_whole(chain(head, lines)), wanted)
    return Table("JSON", enumerate(map(_checked_cells, rows), 1), unit="row")


def _is_json_lines(first: list[str], wanted: Collection[str]) -> bool:
    if not first:
        return True
    if len(first) == 1:
        value = _sole_value(first[0])
        is_document = _rows_in(value, wanted) != [value] or first[0].lstrip()[0] == "[" or first[0] == text.TOO_LONG
        return not is_document
    if first[0].lstrip()[0] not in "[{" or _sole_value(first[0]) is not None:
        return True
    # The first line is either the start of a document, or a row that was cut short.
    is_row = [line[0] in '{"' and _sole_value(line) is not None for line in first]
    if is_row[1]:
        return first[0].strip() != "["
    return first[0][0] == "{" and any(
        is_row[at] and first[at][0] == "{" and first[at - 1].rstrip()[-1] not in ",[:" for at in range(2, len(first))
    )


def _sole_value(line: str) -> Any:
    try:
        return json.loads(line, strict=False)
    except (ValueError, RecursionError):
        return None


def _line_records(lines: Iterable[str]) -> Iterator[NumberedCells]:
    for number, line in enumerate(lines, 1):
        if not line.isascii() and (fault := text.fault_in(line)):
            yield number, refused(fault, line)
            continue
        try:
            value, end = _decode(line)
        except (ValueError, RecursionError):
            pass
        else:
            if type(value) is dict and line[end:] == "\n":
                is_flat = "[" not in line and line.rfind("{") == 0
                is_shallow = is_flat or line.count("[") + line.count("{") <= MAX_DEPTH
                yield number, value if is_shallow else _checked_cells(value)
                continue
        for record in _unusual_line(line):
            yield number, refused(record, line) if isinstance(record, str) else record


def _unusual_line(line: str) -> list[Cells | str]:
    """A blank line, a bad one, a string, or two rows that `cat` joined for want of a final newline."""
    try:
        values = _values(line.rstrip("\n"))
    except json.JSONDecodeError as error:
        return [f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}"]
    except ValueError:
        return ["a number has too many digits"]
    except RecursionError:
        return [_TOO_DEEP]
    if len(values) > 1 and not all(isinstance(value, dict) for value in values):
        return ["the line has more than one JSON value"]
    return [_checked_cells(value) for value in values]


def _values(source: str) -> list[Any]:
    values, position = [], 0
    while (gap := _BETWEEN_VALUES.match(source, position)) and gap.end() < len(source):
        value, position = _decode(source, gap.end())
        values.append(value)
    return values


def _whole(lines: Iterable[str]) -> str:
    parts, size = [], 0
    for number, line in enumerate(lines, 1):
        size += len(line)
        if size > text.MAX_CHARS or line == text.TOO_LONG:
            raise UsageError(
                f"a JSON document may have {text.MAX_CHARS:,} characters. JSON Lines has no such limit: "
                "convert it with jq -c '.[]'"
            )
        if fault := text.fault_in(line):
            raise DamagedFileError(f"line {number}: {fault}")
        parts.append(line)
    return "".join(parts)


def _document_rows(source: str, wanted: Collection[str]) -> list[Any]:
    try:
        return [row for value in _values(source) for row in _rows_in(value, wanted)]
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at")
        raise DamagedFileError(
            f"line {error.lineno}: not valid JSON: {cause} at column {error.colno}. "
            "If each line is a row, give --format jsonl"
        ) from None
    except RecursionError:
        raise UsageError(_TOO_DEEP) from None


def _rows_in(value: Any, wanted: Collection[str]) -> list[Any]:
    """The rows of an array, of `{"data": [...]}`, or of a table as pandas saves one; else it is one row."""
    if isinstance(value, list):
        return value
    if not isinstance(value, dict) or not value:
        return [value]
    if value.keys() - {"index"} == {"columns", "data"} and _is_list_of(list, value["data"]):
        return [dict(zip(map(str, value["columns"]), row, strict=True)) for row in value["data"]]
    if _is_list_of(dict, parts := list(value.values())):
        if all(key.isdigit() for key in value):
            return parts
        if parts[0] and all(part.keys() == parts[0].keys() for part in parts) and "".join(parts[0]).isdigit():
            return [{name: column[key] for name, column in value.items()} for key in parts[0]]
    lists = [value[key] for key in _ROW_LISTS if isinstance(value.get(key), list)]
    has_prompt = any(fold(key) in wanted for key in value)
    return lists[0] if len(lists) == 1 and not has_prompt else [value]


def _is_list_of(kind: type, value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, kind) for item in value)


def _checked_cells(value: Any) -> Cells | str:
    if isinstance(value, str):
        return {"prompt": value}
    if not isinstance(value, dict):
        found = "an array" if isinstance(value, list) else json.dumps(value)[:40]
        return f"a row must be an object or a string, not {found}"
    return _TOO_DEEP if is_too_deep(value) else value
