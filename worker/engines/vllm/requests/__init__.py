"""From each kind of request to what vLLM takes, and from its outputs to our answers."""
