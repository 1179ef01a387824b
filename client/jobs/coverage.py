"""Warns of a prompt whose choices the model would hardly ever give."""

import logging
import statistics

from promptmill.protocol.bodies import Answer

log = logging.getLogger("promptmill")

FIRST_ROWS = 20
_LOW = 0.1


class CoverageWatch:
    """Give it each answer of a job, and call `finish` at the end. It logs at most one warning."""

    def __init__(self) -> None:
        self._coverages: list[float] | None = []

    def note(self, answer: Answer) -> None:
        """An answer that is not to `choose` is ignored."""
        if self._coverages is not None and "coverage" in answer:
            self._coverages.append(answer["coverage"])
            if len(self._coverages) == FIRST_ROWS:
                self.finish()

    def finish(self) -> None:
        """Judge by the rows so far, unless that is done."""
        coverages, self._coverages = self._coverages, None
        if coverages and (mean := statistics.mean(coverages)) < _LOW:
            log.warning(
                "In the first %s, the choices have only %.2g%% of the model's probability, so the prompt is probably "
                "wrong. It should ask for one of them, spelt alike, and be a chat or end where the answer begins, "
                'as "Answer: " does with its space.',
                f"{len(coverages)} rows" if len(coverages) > 1 else "row",
                100 * mean,
            )
