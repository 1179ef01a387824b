"""What brokers, workers and clients say to each other, and the sockets and keys that carry it.

It may import only `errors`, `durable` and `packing`.
"""
