"""Rows that each run as a coroutine, which may call the model any number of times.

`row_runner.py` starts each row. Its calls (`llm.py`) are looked up among the kept answers (`calls.py`). One that is
missing waits until the pool has room for its row (`admission.py`), and then goes to a live job (`channel.py`).
"""
