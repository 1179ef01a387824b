"""`map` and `run --fn`: a function or a template for each row, whose calls are kept and reused one by one.

`runner.py` starts each row's function. Its calls (`llm.py`) are looked up among the kept answers (`calls.py`). One that
is missing waits until the pool has room for its row (`gate.py`), and then goes to a live job (`channel.py`).
"""
