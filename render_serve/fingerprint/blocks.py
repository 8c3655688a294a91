"""Chained hashes of KV blocks: a block's hash stands for every token up to its end."""

from struct import iter_unpack

from xxhash import xxh3_64_intdigest

from render_serve.protocol.rendered import TokenIds


def root_hash(cache_salt: str | None) -> int:
    """The parent of a prompt's first block."""
    if cache_salt is None:
        return 0
    return xxh3_64_intdigest(cache_salt.encode("utf-8", "surrogatepass"))


def block_hashes(token_ids: TokenIds, block_size: int, parent: int) -> list[int]:
    """One hash for each full block. Each is seeded with the one before it."""
    whole = len(token_ids) - len(token_ids) % block_size
    data = token_ids[:whole].astype("<u4", copy=False).tobytes()
    hashes = []
    for (block,) in iter_unpack(f"{4 * block_size}s", data):
        parent = xxh3_64_intdigest(block, parent)
        hashes.append(parent)
    return hashes
