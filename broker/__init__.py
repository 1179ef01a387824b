"""The broker decides which request runs next and on which worker, and keeps stored jobs on disk.

`server` is its loop, and `core` puts the folders together. It may import `protocol`, but no worker or client.
"""
