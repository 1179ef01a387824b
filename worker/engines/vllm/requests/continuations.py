"""Where a context's tokens end, and where those of its continuations begin.

The two are always tokenized together, since a token may span the boundary: "Answer: " and "yes" give the token " yes".
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile

from promptmill.errors import RequestError

from ...scoring import Pair

Encode = Callable[[list[str]], list[list[int]]]

_TEXTS_AT_ONCE = 16  # Each holds the whole context, so they are not all kept in memory.


def split_continuations(encode: Encode, text: str, continuations: Sequence[str | list[int]]) -> list[Pair]:
    """Split by lm-evaluation-harness's rule, so that scores equal its own.

    A continuation gets the tokens past the length of the context without its last white space. One that is token ids
    follows the tokens of the whole text.
    """
    [whole] = encode([text])
    [context] = encode([text.rstrip()]) if text[-1:].isspace() else [whole]
    joined = _joined(encode, text, [each for each in continuations if isinstance(each, str)])
    return [
        Pair(context, next(joined)[len(context) :]) if isinstance(each, str) else Pair(whole, each)
        for each in continuations
    ]


def split_choices(encode: Encode, text: str, choices: Sequence[str | list[int]]) -> list[Pair]:
    """End the context before the first token that any choice changes, so that all are scored after the same tokens.

    The harness's rule would leave out the start of a choice where that joins the context's last token.
    """
    [whole] = encode([text])
    tails = []
    for tokens in _joined(encode, text, [str(each) for each in choices]):
        unchanged = sum(takewhile(bool, map(int.__eq__, whole, tokens)))
        tails.append((unchanged, tokens[unchanged:]))
    end = min(unchanged for unchanged, _ in tails)
    if whole and not end:
        raise RequestError("a choice joins the prompt's first token, so nothing comes before it; give a longer prompt")
    context = whole[:end]
    return [Pair(context, whole[end:unchanged] + tail) for unchanged, tail in tails]


def _joined(encode: Encode, text: str, continuations: Sequence[str]) -> Iterator[list[int]]:
    for first in range(0, len(continuations), _TEXTS_AT_ONCE):
        yield from encode([text + each for each in continuations[first : first + _TEXTS_AT_ONCE]])
