"""Clients. `ClientCore` does the work, and `Client` and `AsyncClient` are its two public faces.

It is built on `jobs`, which is built on `transport`. The package may import `protocol`, but no broker or worker.
"""
