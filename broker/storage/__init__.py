"""What the broker keeps on disk: the SQLite database, the stored jobs in it, and its clients' documents.

It imports nothing else of the broker.
"""
