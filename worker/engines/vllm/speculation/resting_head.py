"""Leaves a draft head out of the steps whose rows all have short answers, and out of most if it guesses badly.

Even in a step that drafts nothing, a head reads every token, so that it could draft later. That is one more layer for
each prompt. A longer row that finds such a prompt in the cache may get worse drafts, but never another answer.
"""

from typing import Any


def let_it_rest(runner: Any) -> None:
    """The scheduler says for which steps, and asks for no drafts in them."""
    head, execute, propose, rests = runner.speculator, runner.execute_model, runner.speculator.propose, False

    def execute_model(step: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal rests
        rests = getattr(step, "head_rests", False)  # vLLM makes the steps of its warm-up itself.
        return execute(step, *args, **kwargs)

    def propose_unless_resting(input_batch: Any, *args: Any, **kwargs: Any) -> Any:
        return head.draft_tokens[: input_batch.num_reqs] if rests else propose(input_batch, *args, **kwargs)

    runner.execute_model, head.propose = execute_model, propose_unless_resting
