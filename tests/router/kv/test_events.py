import contextlib
import itertools
import random

import msgspec
import pytest

from render_serve.router.kv.events import (
    HOST,
    RECURRENT,
    STORAGE,
    BadEvents,
    Cleared,
    Offloaded,
    Removed,
    Sparse,
    Unusable,
    decode_batch,
)
from render_serve.router.kv.index import KvIndex
from tests.support.kv_events import CLEARED, batch, check_index, handles, offloaded, removed, stored

TOKENS = [1, 2, 3, 4]
NAMES = handles(TOKENS, 2)
WINDOW = {"kv_cache_spec_kind": "sliding_window", "kv_cache_spec_sliding_window": 3}


@pytest.mark.parametrize(
    ("event", "salt"),
    [
        (stored(TOKENS, 2), None),
        (stored(TOKENS, 2, extra_keys=[["s"], None]), "s"),
        (stored(TOKENS, 2, cache_salt="s", session_id="x"), "s"),
        (stored(TOKENS, 2, token_ids=[[1, 2], [2, 3], [3, 4], [4, 5]]), None),
        (["BlockStored", NAMES, None, TOKENS, 2, None], None),
        (["BlockStored", NAMES, None, TOKENS, 2, None, "GPU", None, [["s"], None]], "s"),
    ],
)
def test_stored_blocks_in_each_form(event, salt):
    (read,) = decode_batch(batch(event)).events
    assert (read.handles, read.token_ids.tolist(), read.block_size) == (NAMES, TOKENS, 2)
    assert (read.parent, read.cache_salt) == (None, salt)


def test_other_events_and_the_boot_id():
    events = removed([b"ab"]), ["BlockRemoved", [1]], CLEARED, ["AllBlocksCleared"]
    read = decode_batch(batch(*events, boot_id="b"))
    assert read == ([Removed([b"ab", 1]), Cleared(), Cleared()], "b")


def test_removals_are_joined_only_within_a_group_and_never_past_another_change():
    one, other = removed([1]), removed([2], group_idx=1)
    read = decode_batch(batch(one, other, other, one, stored(TOKENS, 2), one, CLEARED, one))
    named = [getattr(event, "handles", None) for event in read.events]
    assert named == [[1], [2, 2], [1], NAMES, [1], None, [1]]


@pytest.mark.parametrize(
    ("event", "read"),
    [
        ({"type": "SomethingNewer"}, []),
        (removed([1], medium="CPU"), [Removed([1], 0, HOST)]),
        (removed([1], medium="DISK"), [Removed([1], 0, STORAGE)]),
        (removed([1], medium="CPU", ownership="a store"), []),
        (removed([1], ownership="a store"), []),
        (offloaded(1, "STORAGE", locality="REMOTE"), [Offloaded([1], 0, STORAGE, True)]),
        (offloaded(1, "CPU", locality="REMOTE"), [Unusable()]),
        (offloaded(1, "CPU", ownership="a store"), [Unusable()]),
        (offloaded(1, "tape"), [Unusable()]),
        (stored(TOKENS, 2, medium="CPU"), [Unusable()]),  # LMCache names no group.
        (stored(TOKENS, 2, group_idx=64), [Unusable()]),
        (stored(TOKENS, 2, kv_cache_spec_kind="chunked_local_attention"), [Unusable()]),
        (stored(TOKENS, 2, **WINDOW), [Sparse(NAMES, 0, 2, 3, True)]),
        (stored(TOKENS, 2, locality="REMOTE"), [Unusable()]),
        # vLLM leaves out the hashes of blocks outside the window, and keeps their tokens.
        (stored(TOKENS, 2, block_hashes=[1], **WINDOW), [Sparse([1], 0, 2, 3, False)]),
        (stored(TOKENS, 2, 2, kv_cache_spec_kind="mamba"), [Sparse([], 0, 2, RECURRENT, False)]),
    ],
)
def test_other_tiers_and_groups_are_told_apart(event, read):
    assert decode_batch(batch(event)).events == read


@pytest.mark.parametrize(
    "more",
    [
        {"token_ids": [1, 2, 3]},
        {"token_ids": [1, 2, 3, -4]},
        {"token_ids": [1.0] * 4},
        {"block_size": 0},
    ],
)
def test_a_malformed_event_is_refused(more):
    with pytest.raises(BadEvents):
        decode_batch(batch(stored(TOKENS, 2, **more)))


def survives(payloads):
    """Returns how many of them could be decoded."""
    index, decoded = KvIndex(50, 1, lambda: 0), 0
    cache = index.add()
    for payload in payloads:
        with contextlib.suppress(BadEvents):
            index.apply(cache, decode_batch(payload).events)
            decoded += 1
        check_index(index)
    return decoded


def test_damaged_bytes_never_crash_the_decoder_or_the_index():
    rng = random.Random(0)
    tokens = list(range(40))
    valid = batch(
        stored(tokens[:8], 4, salt="s"), stored(tokens, 4, 2, "s"), removed(NAMES), CLEARED
    )

    def damaged():
        data = bytearray(valid)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            data[at : at + rng.choice((0, 1, 1, 1, 5))] = rng.randbytes(rng.choice((0, 1, 1, 1)))
        return bytes(data)

    huge = [b"\x91" * 100_000, b"\xdd\xff\xff\xff\xff", b"\x81\x80\x01", b""]
    assert 500 < survives([*huge, *(damaged() for _ in range(10_000))]) < 9500


ATOMS = [None, True, -1, 0, 2, 2**32, 2**64 - 1, 1.5, "", "BlockStored", b"x", {}, {"type": 1}, []]
VALUES = [*ATOMS, *([a] * 4 for a in ATOMS), *([[a, a]] * 4 for a in ATOMS)]
FIELDS = [*stored(TOKENS, 2, salt="s"), *WINDOW, "cache_salt", "group_idx", "locality"]
FIELDS += ["mm_routing_spans"]
ELSEWHERE = [WINDOW | {"group_idx": 1}, {"medium": "CPU", "group_idx": 0}, {"medium": "DISK"}]


def test_a_field_of_any_type_never_crashes_them():
    for name, value in itertools.product(FIELDS, VALUES):
        event = stored(TOKENS, 2) | {name: value}
        odd = [batch(event), batch(list(event.values())), batch(removed(NAMES) | {name: value})]
        odd += [batch(stored(TOKENS, 2), stored(TOKENS, 2) | e | {name: value}) for e in ELSEWHERE]
        assert survives([*odd, msgspec.msgpack.encode(value), batch(CLEARED)]) >= 1
