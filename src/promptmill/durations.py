"""Lengths of time as people write them, such as 90s or 15m."""

import re

_UNIT_S = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def duration(text: str) -> float:
    """In seconds. Raises a ValueError if the text is no time."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?)([smhdw]?)", text)
    if not found:
        raise ValueError(f"{text!r} is not a time, such as 90s, 30m, 12h or 7d")
    return float(found[1]) * _UNIT_S[found[2]]


def in_words(seconds: float) -> str:
    """Rounded, in a form that `duration` reads."""
    unit = next((unit for unit in "dhm" if seconds >= 2 * _UNIT_S[unit]), "s")
    return f"{seconds / _UNIT_S[unit]:.0f}{unit}"
