"""Short keys that sort like prompts, so that the broker can group by prefix without reading one.

A key has two bytes for each whole block of the prompt, from a checksum that runs on from block to
block. Each block ends a quarter further in than the last. Blocks that doubled would miss a document
that stands behind a long system prompt.
"""

from zlib import crc32

BLOCK = 2  # bytes of key for each block of the prompt
_ENDS = [int(64 * 1.25**n) for n in range(64)]


def prefix_key(prompt: bytes, salt: bytes = b"") -> bytes:
    """Prompts share cache entries only under the same `salt`: the adapter and the cache salt."""
    view, checksum, start, key = memoryview(prompt), crc32(salt), 0, bytearray()
    for end in _ENDS:
        if end > len(prompt):
            break
        checksum = crc32(view[start:end], checksum)
        key += (checksum >> 16).to_bytes(BLOCK)
        start = end
    return bytes(key)


def covered_bytes(key: bytes) -> int:
    """How much of its prompt the key stands for."""
    return _ENDS[len(key) // BLOCK - 1] if key else 0


def shared_blocks(a: bytes, b: bytes) -> int:
    if a[:BLOCK] != b[:BLOCK]:
        return 0
    length = min(len(a), len(b))
    differing_bits = (int.from_bytes(a[:length]) ^ int.from_bytes(b[:length])).bit_length()
    return (8 * length - differing_bits) // (8 * BLOCK)


def ancestors(key: bytes, most: int) -> list[bytes]:
    """The key itself, then the keys of its shorter prefixes."""
    return [key[:length] for length in range(len(key), max(0, len(key) - most * BLOCK), -BLOCK)]
