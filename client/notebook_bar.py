"""A progress bar in a notebook's cell. It needs no widgets, so it works in every front end and in a saved notebook."""

import html
import sys
from datetime import timedelta
from typing import Any

from .transport.live_job_state import Counts

_EVERY_S = 0.2


def is_in_notebook() -> bool:
    """Whether this process is a Jupyter kernel."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class NotebookBar:
    """It appears at the first `show`, and is then replaced in its place."""

    def __init__(self) -> None:
        self._display: Any = None
        self._shown_at_s = 0.0

    def show(self, counts: Counts, note: str, elapsed_s: float) -> None:
        """A front end is slowed by many messages, so most calls change nothing."""
        if self._display and elapsed_s - self._shown_at_s < _EVERY_S and counts.finished < counts.queued:
            return
        text = f"{counts.finished:,}/{counts.queued:,} · {note} · {timedelta(seconds=int(elapsed_s))}"
        bar = f'<progress value="{counts.finished}" max="{max(1, counts.queued)}"></progress> {html.escape(text)}'
        forms, self._shown_at_s = {"text/plain": text, "text/html": bar}, elapsed_s
        if self._display:
            self._display.update(forms, raw=True)
        else:
            self._display = sys.modules["IPython"].display.display(forms, raw=True, display_id=True)
