"""gpt-oss's routing goes through Triton's compiler for an H100. No kernel is launched."""

import torch
from vllm.model_executor.layers.fused_moe.experts import gpt_oss_triton_kernels_moe  # noqa: F401

from promptmill.worker.engines.vllm.ranks import expert_routing

EXPERTS, CHOSEN = 32, 4


def test_a_new_size_of_step_compiles_nothing(compiled):
    from triton_kernels.routing import routing

    def kernels_compiled_for(tokens):
        compiled.clear()
        routing(torch.empty(tokens, EXPERTS, dtype=torch.bfloat16), CHOSEN)
        return sorted(compiled)

    kernels_compiled_for(3047)
    assert kernels_compiled_for(3047 + 512) == ["_sum_bitmatrix_rows", "_topk_forward"]
    expert_routing.compile_once()
    kernels_compiled_for(3047)
    assert [kernels_compiled_for(3047 + 512 * more) for more in range(2, 6)] == [[]] * 4
