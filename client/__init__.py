"""Clients. `AsyncClient` does the work, and `Client` runs one on a thread of its own.

They are built on `jobs`, which is built on `transport`. The package may import `protocol`, but no broker or worker.
"""
