"""Which request goes to which worker, for one model. Nothing here does I/O or reads a clock.

It imports nothing else of the broker.
"""
