"""Running an input to an output that can be resumed: `promptmill run` and `map`.

Both make a `RunSpec` (`spec.py`), and give it to the one `Runner` (`runner.py`). This package may import everything but
the gateway and the commands.
"""
