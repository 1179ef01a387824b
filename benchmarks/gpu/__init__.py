"""promptmill beside vLLM alone, on the same GPU and in the same run."""
