"""A second CUDA graph for each small step, without our kernels, to replay when nothing is shared.

Our two kernels cost about 5 µs a layer even when they have nothing to do, which is over 1% of a small step.
"""

# vLLM has no public way to choose which graphs it captures, so this sets its manager's `_capture_descs`.
# ruff: noqa: SLF001

from typing import Any, NamedTuple

from vllm.config import CompilationMode, CUDAGraphMode

from .backend import FEWEST_ROWS
from .plan import Plan

MOST_ROWS = 256  # larger steps take so long that a second graph is not worth the time to capture it


class GraphPair(NamedTuple):
    """Stands in for one of vLLM's graphs. The step has been planned by the time that it is replayed."""

    plan: Plan
    sharing: Any
    plain: Any

    def replay(self) -> None:
        """Run the step."""
        (self.sharing if self.plan.is_sharing else self.plain).replay()


def add_plain_graphs(runner: Any, plan: Plan) -> None:
    """Call it once vLLM has captured its graphs. Only its second model runner can capture them again."""
    config, manager = runner.vllm_config, getattr(runner, "cudagraph_manager", None)
    # An all-reduce reads the other ranks' buffers at addresses of its own graph, so ranks must not choose apart.
    is_alone = config.parallel_config.world_size_across_dp == 1
    is_in_a_hurry = config.compilation_config.mode == CompilationMode.NONE
    if is_in_a_hurry or not (is_alone and hasattr(manager, "_capture_descs") and hasattr(manager, "graphs")):
        return
    assert manager is not None
    graphs, all_steps = manager.graphs, manager._capture_descs
    if steps := [step for step in graphs if FEWEST_ROWS <= step.num_tokens <= MOST_ROWS]:
        manager.graphs, manager._capture_descs, plan.goes_into_graphs = {}, {CUDAGraphMode.FULL: steps}, False
        runner.capture_model()
        pairs = {step: GraphPair(plan, graphs[step], manager.graphs[step]) for step in steps}
        manager.graphs, manager._capture_descs, plan.goes_into_graphs = graphs | pairs, all_steps, True
