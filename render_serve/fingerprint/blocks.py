"""Chained hashes of KV blocks: a block's hash stands for every token up to its end."""

from collections.abc import Iterable, Mapping, Sequence
from struct import iter_unpack

from xxhash import xxh3_64_intdigest

from render_serve.protocol.images import ImageSpan
from render_serve.protocol.rendered import TokenIds

# With a digest after it, an image's name in an engine's KV events. A caller may not use it.
IMAGE_UUID_PREFIX = "render-serve:"


def root_hash(cache_salt: str | None, adapter: str | None = None) -> int:
    """The parent of a prompt's first block."""
    root = 0
    if cache_salt is not None:
        root = xxh3_64_intdigest(cache_salt.encode("utf-8", "surrogatepass"))
    if adapter is not None:  # The seed is changed, so that no salt can pass for an adapter.
        root = xxh3_64_intdigest(adapter.encode("utf-8", "surrogatepass"), root ^ 1)
    return root


def images_by_block(
    images: Sequence[ImageSpan], block_size: int, start: int = 0
) -> dict[int, list[str]]:
    """The digests of the images that each block overlaps. Block 0 begins at the token `start`."""
    digests: dict[int, list[str]] = {}
    for image in images:
        first, last = (image.start - start) // block_size, (image.end - 1 - start) // block_size
        for block in range(max(first, 0), last + 1):
            digests.setdefault(block, []).append(image.file.digest)
    return digests


def block_hashes(
    token_ids: TokenIds,
    block_size: int,
    parent: int,
    images: Mapping[int, Sequence[str]] | None = None,
) -> list[int]:
    """One hash for each full block. Each is seeded with the one before it.

    `images` is as `images_by_block` gives it. All images of one size have the same tokens.
    """
    whole = len(token_ids) - len(token_ids) % block_size
    data = token_ids[:whole].astype("<u4", copy=False).tobytes()
    blocks: Iterable[tuple[bytes]] = iter_unpack(f"{4 * block_size}s", data)
    if images:
        blocks = (
            (block + "\0".join(images.get(at, ())).encode(),) for at, (block,) in enumerate(blocks)
        )
    hashes = []
    for (block,) in blocks:
        parent = xxh3_64_intdigest(block, parent)
        hashes.append(parent)
    return hashes
