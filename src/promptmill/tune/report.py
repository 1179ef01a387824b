"""The findings as one object for a program, and as text for a person."""

import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from .results import Findings, Result

Table = Callable[[Sequence[str], Iterable[Sequence[object]]], str]
_KINDS = {True: "exact", False: "lossy", None: "unknown"}


def as_object(findings: Findings, command: Sequence[str], price_per_gpu_hour: float | None) -> dict[str, Any]:
    """`command` is the `run` with the user's own settings."""

    def to_run(result: Result | None) -> dict[str, Any] | None:
        if result is None:
            return None
        words = result.candidate.words
        return {"options": shlex.join(words), "command": shlex.join([*command, *words])}

    return {
        "rows": findings.rows,
        "sample_rows": findings.sample_rows,
        "candidates": [_candidate(result, price_per_gpu_hour) for result in findings.results],
        "skipped": [{"name": each.name, "reason": each.objection} for each in findings.skipped],
        "notes": findings.notes,
        "fastest_exact": to_run(findings.fastest_exact() if findings.results else None),
        "fastest_lossy": to_run(findings.fastest_lossy()),
    }


def as_text(found: dict[str, Any], table: Table) -> str:
    """Lay out what `as_object` gives, for a person to read."""
    candidates = found["candidates"]
    if not candidates:
        return "Nothing was measured yet."
    rows = [_cells(each, candidates[0]) for each in candidates]
    header = [name for name in rows[0] if any(row[name] is not None for row in rows)]
    parts = [
        f"{found['rows']:,} rows, measured on {found['sample_rows']:,} of them.",
        table(header, [[row[name] for name in header] for row in rows]),
        "\n".join(_remarks(found)),
        *_commands(found),
    ]
    return "\n\n".join(filter(None, parts))


def _candidate(result: Result, price: float | None) -> dict[str, Any]:
    speed, agreement = result.speed, result.agreement
    gpu_hours = result.seconds * result.gpus / 3600 if speed else None
    return {
        "name": result.candidate.name,
        "options": shlex.join(result.candidate.words),
        "exact": result.is_exact,
        "change": result.change,
        "rows_per_second": speed and speed.rows_per_second,
        "output_tokens_per_second": speed and speed.output_tokens_per_second,
        "start_seconds": speed and result.start_s,
        "estimated_seconds": speed and result.seconds,
        "gpu_hours": gpu_hours,
        "cost": None if price is None or gpu_hours is None else price * gpu_hours,
        "agreement": agreement.same_tokens,
        "logprob_change": agreement.logprob_change,
        "changed_results": agreement.changed_results,
        "compared_results": agreement.compared_results,
        "note": agreement.note,
        "error": result.error,
    }


def _cells(each: dict[str, Any], baseline: dict[str, Any]) -> dict[str, str | None]:
    def shown(name: str, form: str) -> str | None:
        return None if each[name] is None else format(each[name], form)

    speed = each["rows_per_second"]
    return {
        "SETTING": each["name"],
        "KIND": "failed" if each["error"] else _KINDS[each["exact"]],
        "ROWS/S": shown("rows_per_second", ",.2f" if (speed or 0) < 10 else ",.0f"),
        "TOKENS/S": shown("output_tokens_per_second", ",.0f"),
        "SPEED": speed and f"{speed / baseline['rows_per_second']:.2f}x",
        "TIME": speed and _duration(each["estimated_seconds"]),
        "GPU-HOURS": shown("gpu_hours", ",.2f"),
        "COST": shown("cost", ",.2f"),
        "SAME TOKEN": shown("agreement", ".1%"),
        "LOGPROB CHANGE": shown("logprob_change", ".4f"),
        "CHANGED": None
        if each["changed_results"] is None
        else f"{each['changed_results']} of {each['compared_results']}",
    }


def _remarks(found: dict[str, Any]) -> Iterator[str]:
    if found["candidates"][0]["agreement"] is not None:
        yield "The first row compares two starts of your settings, so its differences are the noise."
    for each in found["candidates"]:
        if each["error"]:
            yield f"{each['name']} failed: {each['error']}"
            continue
        if each["change"]:
            yield f"{each['name']} is lossy: {each['change']}."
        if each["note"]:
            yield f"{each['name']}: no tokens were compared, since {each['note']}."
    yield from (f"Not tried: {each['name']}, since {each['reason']}." for each in found["skipped"])
    yield from found["notes"]


def _commands(found: dict[str, Any]) -> Iterator[str]:
    by_options = {each["options"]: each for each in found["candidates"]}
    exact, lossy = found["fastest_exact"], found["fastest_lossy"]
    seconds = _duration(by_options[exact["options"]]["estimated_seconds"])
    yield f"The fastest exact run takes about {seconds}:\n  {exact['command']}"
    if lossy:
        its = by_options[lossy["options"]]
        cost = "by an amount that could not be measured"
        if its["agreement"] == 1:
            cost = f"since {its['change']}"
        elif its["agreement"] is not None:
            cost = f"with another likeliest token in {1 - its['agreement']:.1%} of places"
        seconds = _duration(its["estimated_seconds"])
        yield f"The fastest lossy one takes about {seconds}. It changes the answers, {cost}:\n  {lossy['command']}"


def _duration(seconds: float) -> str:
    for unit, size_s in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size_s:
            return f"{seconds / size_s:.1f} {unit}"
    return f"{seconds:.0f} s"
