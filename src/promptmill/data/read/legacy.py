"""The encoding that release 0.1 took a file to have, for the runs that it began.

Such a run must go on with the rows that it has stored, garbled or not. This rule stands in for that release's
detector. Where the two disagree, the run's digests of its input refuse the resume, and `--encoding` settles it.
"""

import codecs
from contextlib import suppress


def legacy_encoding(head: bytes, is_json: bool) -> str:
    """One byte that was not UTF-8 made the whole file Windows-1252, unless it was JSON."""
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if head.count(0) > len(head) // 10:
        return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    # The head may end inside a character, which counted as UTF-8 only after a whole one that is not ASCII.
    with suppress(UnicodeError):
        if is_json or head.isascii() or not codecs.getincrementaldecoder("utf-8")().decode(head).isascii():
            return "utf-8"
    with suppress(UnicodeError):
        head.decode("cp1252")
        return "cp1252"
    return "utf-8"
