"""The broker's peers: their sessions, what each role may send, and the key file that admits them.

It imports nothing else of the broker.
"""
