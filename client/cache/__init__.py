"""Answers that were paid for are kept, and are not asked for again.

A kept answer is found by its key, which says what was asked (`keys.py`), and by its model's fingerprint, which says
what answered (`fingerprints.py`).
"""
