"""What a worker remarks on a request that it did answer. Many rows get the same note, and the user hears it once."""

import logging
from functools import cache

from promptmill.protocol.bodies import Answer, Note

log = logging.getLogger("promptmill")

_TEXTS: dict[Note, str] = {
    "limit_lowered": "Some lines ask for more tokens than the context holds. Their limit is lowered to what fits.",
    "second_bos": (
        "Some prompts start with the BOS token, and the tokenizer has put a second before it, which can harm answers. "
        "To prevent that, give --no-add-special-tokens (in Python, tokenization_kwargs={'add_special_tokens': False})."
    ),
}


def log_note(answer: Answer) -> None:
    """Log the answer's note, if it has one that this process has not logged yet."""
    if "note" in answer:
        _log_once(answer["note"])


@cache
def _log_once(note: Note) -> None:
    log.warning(_TEXTS[note])
