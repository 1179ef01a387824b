"""Speculation that turns itself on: a step checks a few drafted tokens for each row, while that is measured to pay.

`choice.py` configures the engine. In vLLM's core, `scheduler.py` asks `draft_count.py` how many tokens to draft. Beside
the model, the checkpoint's own draft head or `drafter.py` drafts them, and `verification.py` checks them.
`delta_rule.py` makes that check cheaper on a hybrid model.
The other modules take away what an engine that may draft would cost while it does not.
"""

from typing import Any


def is_ours(config: Any) -> bool:
    """Whether the engine drafts as this package has set up, and not by the user's own `--speculative-config`."""
    return getattr(config.scheduler_config.scheduler_cls, "__module__", "") == f"{__name__}.scheduler"


def drafts_with_head(config: Any) -> bool:
    """Whether it does so with the checkpoint's own draft head, and not from text."""
    return is_ours(config) and bool(config.speculative_config.method == "mtp")
