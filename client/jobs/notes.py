"""What a worker remarks on a request that it did answer. Many rows get the same note, and the user hears it once."""

import logging
from functools import cache

from promptmill.protocol.bodies import Answer, Completion, Note

log = logging.getLogger("promptmill")

_TEXTS: dict[Note, str] = {
    "limit_lowered": "Some lines ask for more tokens than the context holds. Their limit is lowered to what fits.",
    "second_bos": (
        "Some prompts start with the BOS token, and the tokenizer has put a second before it, which can harm answers. "
        "To prevent that, give --no-add-special-tokens (in Python, tokenization_kwargs={'add_special_tokens': False})."
    ),
}
_ONLY_THINKING = "Some rows were cut off while the model was thinking, so they have no answer. Allow more tokens."


def log_note(answer: Answer) -> None:
    """Log the answer's note, if it has one that this process has not logged yet."""
    if "note" in answer:
        _log_once(_TEXTS[answer["note"]])
    if any(map(_has_only_thinking, answer.get("outputs", ()))):
        _log_once(_ONLY_THINKING)


def _has_only_thinking(sample: Completion) -> bool:
    return bool(sample.get("reasoning")) and not sample.get("content") and sample["finish_reason"] == "length"


@cache
def _log_once(text: str) -> None:
    log.warning(text)
