"""Chained hashes of KV blocks: a block's hash stands for every token up to its end."""

from struct import iter_unpack

from xxhash import xxh3_64_intdigest

from render_serve.protocol.rendered import TokenIds


def root_hash(cache_salt: str | None, adapter: str | None = None) -> int:
    """The parent of a prompt's first block."""
    root = 0
    if cache_salt is not None:
        root = xxh3_64_intdigest(cache_salt.encode("utf-8", "surrogatepass"))
    if adapter is not None:  # The seed is changed, so that no salt can pass for an adapter.
        root = xxh3_64_intdigest(adapter.encode("utf-8", "surrogatepass"), root ^ 1)
    return root


def block_hashes(token_ids: TokenIds, block_size: int, parent: int) -> list[int]:
    """One hash for each full block. Each is seeded with the one before it."""
    whole = len(token_ids) - len(token_ids) % block_size
    data = token_ids[:whole].astype("<u4", copy=False).tobytes()
    hashes = []
    for (block,) in iter_unpack(f"{4 * block_size}s", data):
        parent = xxh3_64_intdigest(block, parent)
        hashes.append(parent)
    return hashes
