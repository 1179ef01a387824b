"""The pool over HTTP. It is a client of the broker, and keeps nothing of its own."""
