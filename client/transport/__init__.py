"""A client's sockets and event loop, and the calls and live requests that are in flight on them.

It imports nothing else of the client.
"""
