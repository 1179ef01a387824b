"""What brokers, workers and clients say to each other. Only `sockets` does I/O."""
