"""The models that a pool serves: each one's scheduler, pool-wide state and fingerprint, and calls to its workers.

It may import `peers`, `scheduling` and `storage`.
"""
