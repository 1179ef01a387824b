"""Which answer each call of a row's function gets: its request, and how many equal ones came before it.

What the other rows ask is unknown, since they may run later or in another shard. So equal requests are counted within
the row, and the row's identity keeps the rows apart.

With a seed, a call should still get the sample that a template's row gets for the same request. If the request quotes a
text that no earlier row has, no earlier row can be expected to have made it, and it takes the template's id.
"""

from collections import Counter
from collections.abc import Hashable
from typing import Any

from promptmill.client.cache.drawn_samples import DrawnSamples
from promptmill.client.cache.keys import AnswerId, Content
from promptmill.client.cache.old_keys import old_digest
from promptmill.protocol.rows import Row

from ..rows import RunRow, texts_in
from .branches import Branches


class CallIds:
    """Make one in the row's own task. `earlier_maps` is for a `map` that must not repeat the client's samples."""

    def __init__(self, row: RunRow, of_this_run: DrawnSamples, earlier_maps: DrawnSamples | None) -> None:
        self._row, self._of_this_run, self._earlier_maps = row, of_this_run, earlier_maps
        self._branches = Branches.of_this_loop()
        self._branches.begin_row(row.identity)
        self._asked: Counter[Hashable] = Counter()
        self._rounds: dict[Hashable, int] = {}

    def next_id(self, model: str | None, request: Row, content: Content, prompt: Any, key: str) -> AnswerId:
        """`key` is the call's `key=`, or empty. It takes the place of the branch's name."""
        row = self._row
        branch = key or (self._branches.current_name(row.identity) if content.is_sampled else "")
        answer_id = AnswerId(content, self._count(model, content, branch), row.identity, branch)
        if row.old_place:
            earlier = self._count(model, content._replace(digest=old_digest(request)), f"{key} {content.is_volatile}")
            answer_id = answer_id._replace(old=row.old_place._replace(earlier=earlier, branch=key))
        if not content.is_sampled:
            return answer_id
        if row.texts and not (branch or answer_id.earlier) and _quotes_a_new_text(prompt, row.texts):
            # Should another row have made the request after all, the next round still gives this one its own sample.
            like_a_template = answer_id._replace(earlier=row.equal_rows_before, row=row.counted_in)
            return (self._earlier_maps or self._of_this_run).in_next_round(model, like_a_template)
        if self._earlier_maps:
            asked = model, content.lora, content.digest
            if asked not in self._rounds:
                self._rounds[asked] = self._earlier_maps.in_next_round(model, AnswerId(content, 0, row.identity)).round
            return answer_id._replace(round=self._rounds[asked])
        return answer_id

    def without_branch(self, model: str | None, answer_id: AnswerId) -> AnswerId:
        """For a branch that has no answer under its own name. The row's first to make a request needs no name for it.

        So that answer is found again also after an edit has renamed the branch, or has started it in another order.
        """
        content = answer_id.content
        if answer_id.earlier or self._asked[model, content.lora, content.digest, b"", ""]:
            return answer_id
        self._count(model, content, "")
        return answer_id._replace(branch="")

    def _count(self, model: str | None, content: Content, branch: str) -> int:
        asked = model, content.lora, content.digest, b"" if content.is_sampled else content.limits, branch
        self._asked[asked] += 1
        return self._asked[asked] - 1


def _quotes_a_new_text(prompt: Any, texts: dict[str, bool]) -> bool:
    """`texts` are the row's, each with whether it is new. A short one does not count where it is part of a longer."""
    rest = "\n".join(texts_in(prompt))
    for text in sorted(texts, key=len, reverse=True):
        before, found, after = rest.rpartition(text)
        if found and texts[text] and not (before[-1:].isalnum() or after[:1].isalnum()):
            return True
        rest = rest.replace(text, "\n")
    return False
