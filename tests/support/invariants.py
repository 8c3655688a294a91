"""What must always hold inside the KV index and the block pool."""

from collections import Counter


def pool_faults(pool, tables):
    """Checks the pool's integrity, given every table that holds blocks."""
    tables = list(tables)
    held = Counter(block for table in tables for block in table.blocks)
    if pool.pages is not None:
        yield from _page_faults(pool, tables)
    if pool._holders != [held[block] for block in range(pool.num_blocks)]:
        yield "holder counts differ from the tables"
    pages = pool.pages[list(pool._readers)] if getattr(pool, "_shared", False) else ()
    if sorted([*held, *pool._empty, *pool._idle, *pages]) != list(range(pool.num_blocks)):
        yield "a block is lost, or is in two states"
    if pool._by_block.keys() - held.keys() != pool._idle.keys():
        yield "the idle blocks are not the cached blocks that nobody holds"
    if set(pool._by_block.values()) != set(pool._by_hash.values()):
        yield "the two indexes differ"
    if any(count > 1 and block not in pool._by_block for block, count in held.items()):
        yield "a writable block is shared"
    for entry in pool._by_hash.values():
        if entry.parent and pool._by_hash.get(entry.parent.hash) is not entry.parent:
            yield f"block {entry.block} outlived its parent"


def _page_faults(pool, tables):
    read = Counter(table.blocks[index] for table in tables for index in table.window)
    if {block: count for block, count in pool._readers.items() if count} != read:
        yield "reader counts differ from the tables"
    if sorted([*read, *pool._passed, *pool._kept]) != sorted(pool._readers):
        yield "a page is neither read nor idle, or is both"
    pages = sorted([*pool._free, *pool.pages[list(pool._readers)]])
    if not pool._shared and pages != list(range(pool.num_pages)):
        yield "a page is lost, or belongs to two blocks"
    if any(block not in pool._by_block for block in (*pool._passed, *pool._kept)):
        yield "an idle page has no cached block"
