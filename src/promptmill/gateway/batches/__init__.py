"""OpenAI's Batch API, on stored jobs."""
