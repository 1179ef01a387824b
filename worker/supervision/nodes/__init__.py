"""One engine on several nodes. Node 0, the leader, has the worker; the others, its followers, only run ranks.

vLLM's nodes do not notice each other's death, and none can join again alone. So their supervisors keep in touch
(`link.py`), start together, and all start again when any of them fails.
"""
