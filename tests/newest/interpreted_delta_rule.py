"""Runs our kernels for Gated DeltaNet and vLLM's in Triton's interpreter, and prints how far apart they end.

It is a script, because TRITON_INTERPRET must be set before Triton is imported.
"""

from tests.newest import h100

h100.stand_in()

from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as layer  # noqa: E402

from benchmarks.gpu.delta_rule import MOST_TOKENS, OPTIONS, largest_error, random_step  # noqa: E402
from promptmill.worker.engines.vllm.speculation import delta_rule  # noqa: E402


def after_a_step():
    """The last two rows pad the step, with a token and with none."""
    tensors = random_step([4, 1, 2, 3, 4, 4, 1, 4, 2, 4, 1, 4, 4, 1, 0], heads=4, device="cpu")
    tensors.slots[-2:] = 0
    layer.gdn_replayssm_verify(*tensors, max_query_len=MOST_TOKENS, **OPTIONS)
    return tensors


expected = after_a_step()
delta_rule._FEWEST_HEADS = 0
delta_rule.replace_vllms()
print(largest_error(after_a_step(), expected))
