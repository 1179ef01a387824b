"""How an engine is configured and started, and what its user is told meanwhile."""
