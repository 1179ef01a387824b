"""The pool over HTTP. It is a client of the broker, and keeps nothing of its own.

It may import `client`, `protocol`, `data` and `run`'s output rows, but never the broker, a worker or the launcher.
"""
