"""A second CUDA graph for each small step, without our kernels, to replay when nothing is shared.

Our two kernels cost about 5 µs a layer even when they have nothing to do, which is over 1% of a small step.
"""

# vLLM has no public way to choose which graphs it captures, so this sets its manager's `_capture_descs`.
# ruff: noqa: SLF001

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple
from unittest.mock import patch

from vllm.config import CompilationMode, CUDAGraphMode

from .backend import FEWEST_ROWS
from .plan import Plan

MOST_ROWS = 256  # larger steps take so long that a second graph is not worth the time to capture it
MOST_ROWS_WITH_OWN_BLOCKS = 64  # in larger steps, our kernel reads the rows' own blocks faster than FlashAttention


class GraphPair(NamedTuple):
    """Stands in for one of vLLM's graphs. The step has been planned by the time that it is replayed."""

    plans: Sequence[Plan]
    sharing: Any
    plain: Any

    def replay(self) -> None:
        """Run the step."""
        (self.sharing if any(plan.is_sharing for plan in self.plans) else self.plain).replay()


def captured_too(runner: Any, plans: Sequence[Plan]) -> AbstractContextManager[Any]:
    """While this lasts, vLLM's capture of its graphs is followed by that of the plain ones."""
    config, manager = runner.vllm_config, getattr(runner, "cudagraph_manager", None)
    # An all-reduce reads the other ranks' buffers at addresses of its own graph, so ranks must not choose apart.
    is_alone = config.parallel_config.world_size_across_dp == 1
    is_in_a_hurry = config.compilation_config.mode == CompilationMode.NONE
    # Only vLLM's second model runner can capture graphs again.
    if is_in_a_hurry or not (plans and is_alone and hasattr(manager, "_capture_descs") and hasattr(manager, "graphs")):
        return nullcontext()
    assert manager is not None
    capture = manager.capture

    def capture_both(*args: Any, **kwargs: Any) -> None:
        capture(*args, **kwargs)
        _add_plain_graphs(manager, lambda: capture(*args, **kwargs), plans)

    return patch.object(manager, "capture", capture_both)


def _add_plain_graphs(manager: Any, capture: Callable[[], Any], plans: Sequence[Plan]) -> None:
    graphs, all_steps = manager.graphs, manager._capture_descs
    most_rows = MOST_ROWS_WITH_OWN_BLOCKS if all(plan.can_take_own_blocks for plan in plans) else MOST_ROWS
    # The graph of a step that verifies drafts is plain already.
    steps = [step for step in graphs if FEWEST_ROWS <= step.num_tokens <= most_rows and not _verifies_drafts(step)]
    if steps:
        manager.graphs, manager._capture_descs = {}, {CUDAGraphMode.FULL: steps}
        _let_into_graphs(plans, False)
        capture()
        _let_into_graphs(plans, True)
        pairs = {step: GraphPair(plans, graphs[step], manager.graphs[step]) for step in steps}
        manager.graphs, manager._capture_descs = graphs | pairs, all_steps


def _verifies_drafts(step: Any) -> bool:
    return bool((step.uniform_token_count or 1) > 1)


def _let_into_graphs(plans: Sequence[Plan], is_let: bool) -> None:
    for plan in plans:
        plan.goes_into_graphs = is_let
