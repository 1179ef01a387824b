"""Keeps the kernels that route gpt-oss's tokens to its experts from being compiled for each size of step.

Two of them take a stride as a constant, though it follows the step's tokens in units of 32. So each of 512 sizes stops
the GPU for over half a second at its first use. As an ordinary argument, the stride serves them all.
"""

import importlib
import sys

# For each module of `triton_kernels`, its kernel and that kernel's stride.
_STRIDES = {
    "topk": ("_topk_forward", "stride_rn"),
    "reduction_details.reduce_bitmatrix": ("_sum_bitmatrix_rows", "stride_bn"),
}


def compile_once() -> None:
    """Call it once the model is loaded, since vLLM imports that package only if it may use it."""
    if "triton_kernels.routing" not in sys.modules:  # Its later versions route in another way.
        return
    import triton

    for module_name, (name, stride) in _STRIDES.items():
        module = importlib.import_module(f"triton_kernels.{module_name}")
        function = getattr(module, name).fn
        function.__annotations__.pop(stride, None)
        setattr(module, name, triton.jit(function))
