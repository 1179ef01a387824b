"""Our part in vLLM's scheduler, in the core's process: which rows start, and what the cache keeps for them."""
