"""Our kernels for Gated DeltaNet's steps with drafts, which here multiply in TF32, beside vLLM's."""


def test_they_leave_the_outputs_matrices_and_rings_that_vllms_kernel_does():
    from benchmarks.gpu import delta_rule as step

    expected, actual = (step.random_step([4, 1, 2, 3, 4] * 40) for _ in range(2))
    step.gdn_replayssm_verify(*expected, max_query_len=step.MOST_TOKENS, **step.OPTIONS)
    step.delta_rule.verify(actual, **step.OPTIONS)
    assert 0 < step.largest_error(actual, expected) < 2**-8  # The outputs have 8 bits.
