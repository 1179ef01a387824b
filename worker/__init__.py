"""A worker is a process that owns one engine and a session with the broker. `process` is its loop.

`supervision` starts one machine's workers. The package may import `protocol` and `processes`, but no broker or client.
"""
