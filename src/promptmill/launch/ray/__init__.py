"""Workers on a Ray cluster that is already running. Ray places them; requests never pass through it.

Only this package imports ray. It may import `worker` and `protocol`.
"""
