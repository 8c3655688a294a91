from array import array

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from render_serve.engine_worker.core import block_pool
from render_serve.engine_worker.core.block_pool import BlockPool, BlockTable
from tests.support.invariants import pool_faults

SIZE = 2


def table(tokens, salt=None):
    return BlockTable(array("I", tokens), salt)


def visit(pool, tokens):
    """Computes a prompt and ends. Returns how many of its tokens were cached."""
    claim = table(tokens)
    pool.acquire(claim, prefix := pool.match(claim, len(tokens)))
    assert pool.grow(claim)
    pool.share(claim, len(tokens), computed=True)
    pool.release(claim)
    return len(prefix) * SIZE


def test_the_least_recently_used_tail_goes_first():
    pool = BlockPool(4, SIZE)
    visit(pool, [1, 1, 2, 2])
    visit(pool, [3, 3, 4, 4])
    assert visit(pool, [1, 1, 2, 2]) == 4
    visit(pool, [5, 5])
    found = [len(pool.match(table(tokens), 4)) for tokens in ([1, 1, 2, 2], [3, 3, 4, 4])]
    assert found == [2, 1]


def test_truncate_leaves_blocks_in_use():
    pool = BlockPool(4, SIZE)
    visit(pool, [1, 1, 2, 2, 3, 3])
    user = table([1, 1, 2, 2])
    pool.acquire(user, pool.match(user, 4))
    assert pool.truncate(table([1, 1, 2, 2, 3, 3]), 0) == 1
    assert len(pool.cached()) == 2


def test_the_integrity_check_sees_a_leak():
    pool = BlockPool(4, SIZE)
    pool.grow(table([1]))
    assert list(pool_faults(pool, []))


def weak_hashes(tokens, block_size, parent, images):
    return [int(tokens[at]) % 2 + at % 4 for at in range(0, len(tokens) - 1, block_size)]


TOKENS = st.lists(st.integers(0, 1), min_size=1, max_size=9)
ACTION = st.tuples(
    st.sampled_from(["start", "start", "start early", "extend", "end", "end", "truncate"]),
    TOKENS,
    st.sampled_from([None, None, "salt"]),
    st.integers(0, 5),
)


@pytest.mark.parametrize("collide", [False, True])
@settings(max_examples=80)
@given(st.lists(ACTION, min_size=15, max_size=40))
def test_no_block_is_lost_and_each_holds_what_its_reader_expects(collide, actions):
    with pytest.MonkeyPatch.context() as patch:
        if collide:
            patch.setattr(block_pool, "block_hashes", weak_hashes)
        play(actions)


def play(actions):
    pool, live, written, mirror = BlockPool(9, SIZE), [], {}, set()
    pool.events = []
    waiting = [table(tokens, salt) for _, tokens, salt, _ in actions[:8]]

    def content(claim, index):
        return claim.salt, claim.tokens[: (index + 1) * SIZE].tolist()

    def compute(claim, first):
        for index in range(first, len(claim.blocks)):
            written[claim.blocks[index]] = content(claim, index)
        pool.share(claim, len(claim.tokens), computed=True)

    for kind, tokens, salt, number in actions:
        if kind.startswith("start"):
            claim, before = table(tokens, salt), pool.available
            prefix = pool.match(claim, len(tokens) - 1)
            if (cost := pool.cost(claim, prefix)) <= before:
                pool.acquire(claim, prefix)
                assert pool.grow(claim)
                assert pool.available == before - cost
                if kind == "start early":
                    pool.share(claim, len(tokens), computed=False)
                compute(claim, len(prefix))
                live.append(claim)
        elif kind == "truncate":
            pool.truncate(table(tokens, salt), number)
        elif live:
            claim = live[number % len(live)]
            first = len(claim.tokens) // SIZE
            claim.tokens.extend(tokens[:3])
            if kind == "extend" and pool.grow(claim):
                compute(claim, first)
            else:
                pool.release(claim)
                live.remove(claim)

        assert list(pool_faults(pool, live)) == []
        for claim in live:
            for index, block in enumerate(claim.blocks):
                assert written[block] == content(claim, index)
        for claim in waiting:
            prefix = pool.match(claim, 9 - number)
            assert prefix == pool.match(table(claim.tokens, claim.salt), 9 - number)
            held = {block for other in live for block in other.blocks}
            free = sum(entry.block in held for entry in prefix)
            assert pool.cost(claim, prefix) == -(-len(claim.tokens) // SIZE) - free
        for stored, entry in pool.events:
            assert (entry.hash in mirror) != stored
            mirror ^= {entry.hash}
        pool.events.clear()
        assert mirror == {entry.hash for entry in pool.cached()}

    for claim in live:
        pool.release(claim)
    assert pool.available == pool.num_blocks
