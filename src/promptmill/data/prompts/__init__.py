"""From a row's cells to its prompt and its parameters."""
