"""Our kernels for Gated DeltaNet's steps with drafts, in Triton's interpreter and in its compiler for an H100."""

import os
import subprocess
import sys

import pytest

from benchmarks.gpu.delta_rule import MOST_TOKENS, OPTIONS, random_step
from promptmill.worker.engines.vllm.speculation import delta_rule


@pytest.mark.slow
def test_they_leave_the_outputs_matrices_and_rings_that_vllms_kernel_does():
    command = [sys.executable, "-m", "tests.newest.interpreted_delta_rule"]
    printed = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "1"}, text=True)
    assert 0 < float(printed.splitlines()[-1]) < 2**-8  # The outputs have 8 bits.


def test_they_compile_once_for_all_counts_of_rows_and_tokens(compiled):
    for counts in ([4] * 16, [1] * 17, [2, 4, 1] * 7):
        delta_rule._verify_if_suited(*random_step(counts, device="cpu"), max_query_len=MOST_TOKENS, **OPTIONS)
    assert compiled == ["weigh", "multiply"]
