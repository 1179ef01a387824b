"""Asking a pool which model it has."""

from promptmill.client.cache.fingerprints import PoolFingerprints


def identity_of(pool, adapter=None):
    fingerprints = PoolFingerprints(pool._async._core.connection)
    return pool._background.run(fingerprints.identity(None, adapter and ("a", str(adapter))))
