"""Clients. `AsyncClient` does the work, and `Client` runs one on a thread of its own."""
