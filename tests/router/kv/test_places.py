"""Tiers and cache groups. test_engines.py holds the same rules against the engines' own code."""

import random
from collections import Counter, defaultdict

import pytest

from tests.router.kv.one_worker import PROMPT, One, keys
from tests.support.kv_events import CLEARED, handles, offloaded, removed, stored

NAMES = handles(PROMPT, 16)
WINDOW = {"kv_cache_spec_kind": "sliding_window", "kv_cache_spec_sliding_window": 32}
MAMBA = {"kv_cache_spec_kind": "mamba"}
FULL = {"kv_cache_spec_kind": "full_attention"}


def weigh(one, tokens=PROMPT, **more):
    (hit,), (credit,) = one.index.weigh(keys(tokens, **more), [one.cache])
    return hit, credit


def gone(names=NAMES, group=0, **more):
    return removed(names, group_idx=group, **more)


def plainly(held, names, length, kinds, chunk):
    """Tries every end. `held` has the names that each medium and group holds."""

    def furthest(media, start, ends, step):
        def serves(end, group, kind):
            reach = step if kind is MAMBA else -(-2 // step) * step if kind is WINDOW else end
            needed = names[step - 1 : end : step][max(end - reach, start) // step :]
            return all(any(name in held[m, group] for m in media) for name in needed)

        return max([start, *(e for e in ends if all(serves(e, *each) for each in kinds.items()))])

    last = length - 1
    near = furthest(["GPU"], 0, range(last // 16 + 1), 1)
    most = last if MAMBA in kinds.values() else length
    end = furthest(["CPU", "STORAGE"], near, range(0, most // 16 + 1, chunk), chunk)
    loaded = min(end * 16, last if WINDOW in kinds.values() else length) - near * 16
    return near * 16, min(end * 16, last) if loaded >= chunk * 16 else near * 16


@pytest.mark.parametrize("chunk", [1, 3])
@pytest.mark.parametrize(
    "kinds", [[FULL], [WINDOW, FULL], [FULL, MAMBA, MAMBA], [MAMBA, FULL, WINDOW, FULL]]
)
def test_hits_agree_with_a_plain_search(kinds, chunk):
    rng, one, held, seen = random.Random(chunk), One(), defaultdict(set), Counter()
    main, kinds = kinds.index(FULL), dict(enumerate(kinds))
    prompts = [[0] * cut + [fill] * (192 - cut) for cut in (0, 40, 100) for fill in (1, 2)]
    for turn in range(100):
        prompt = rng.choice(prompts)[: rng.choice((96, 144, 150, 192))]
        names, events = handles(prompt, 16), []
        near, hit = plainly(held, names, len(prompt), kinds, chunk)
        ours, credit = weigh(one, prompt)
        assert ours == hit
        assert near + (hit - near) // 4 <= credit <= hit - (hit - near) // 4
        seen.update(near=near > 0, loaded=hit > near, miss=hit < len(prompt) - 16)
        for group, kind in kinds.items():
            for at, name in enumerate(names):
                if name not in held["GPU", group] and (kind is FULL or rng.random() < 0.7):
                    held["GPU", group].add(name)
                    events.append(stored(prompt[: 16 * at + 16], 16, at, group_idx=group, **kind))
        places = [(medium, group) for medium in ("GPU", "CPU", "STORAGE") for group in kinds]
        for medium, group in places if turn else ():
            lost = [name for name in names if rng.random() < 0.1]
            held[medium, group] -= set(lost)
            events.append(gone(lost, group, medium=medium))
        for medium, group in places[len(kinds) :]:  # The GPU may have lost it just now.
            for name in names[chunk - 1 :: chunk]:
                if rng.random() < 0.3 or (not turn and group == main):
                    held[medium, group].add(name)
                    events.append(offloaded(name, medium, group))
        one.hear(*events)
    assert min(seen.values()) > 5


def test_each_tier_has_its_worth_and_its_own_removals():
    one = One()
    one.hear(stored(PROMPT), *(offloaded(name, m) for name in NAMES for m in ("CPU", "STORAGE")))
    found = [weigh(one)]
    for medium, first in (("GPU", 2), ("CPU", 4), ("STORAGE", 5)):
        one.hear(gone(NAMES[first:], medium=medium))
        found.append(weigh(one))
    assert found == [(96, 96), (96, 32 + 48), (96, 32 + 24 + 8), (80, 32 + 24 + 4)]
    assert one.index.overlaps(keys(), [one.cache]) == [32]
    one.hear(CLEARED)
    assert (weigh(one), one.index.blocks) == ((0, 0), 0)


def test_a_prompt_that_is_running_counts_in_full():
    one = One()
    one.hear(stored(PROMPT), *map(offloaded, NAMES), gone())
    one.index.book(one.cache, keys(PROMPT[:80]))
    assert weigh(one) == (96, 80)


def test_workers_with_and_without_tiers_are_weighed_together():
    one = One()
    caches = [one.index.add(), one.cache, one.index.add(), one.index.add()]
    long = list(range(2000))
    for one.cache, length in zip(caches, (32, 1920, 0, 64), strict=True):
        one.hear(stored(long[:length]))
    one.cache, names = caches[1], handles(long[:1920], 16)
    one.hear(*map(offloaded, names[4::5]), gone(names))
    assert one.index.weigh(keys(long), caches) == ([32, 1920, 0, 64], [32, 1440, 0, 64])


def test_workers_that_offload_the_same_blocks_lose_them_one_by_one():
    one = One()
    caches = [one.cache, one.index.add(), one.index.add()]
    for one.cache in caches:
        one.hear(stored(PROMPT), *map(offloaded, NAMES), gone())
    one.hear(gone(NAMES[2:], medium="CPU"))
    one.index.discard(caches[0])
    caches[0] = one.cache = one.index.add()
    one.hear(stored(PROMPT[:16]), offloaded(NAMES[0]))
    assert one.index.hits(keys(), caches) == [16, 96, 32]


def chunks(tokens=PROMPT, size=3, **more):
    """Self-describing events, which leave out the salt."""
    more |= {"medium": "CPU", "group_idx": 0, "extra_keys": None}
    ends = range(size, len(tokens) // 16 + 1, size)
    return [stored(tokens[: end * 16], 16, end - size, **more) for end in ends]


def test_a_chunk_is_loaded_whole_or_not_at_all():
    one, sibling = One(), [*PROMPT[:80], *[0] * 20]
    one.hear(*chunks())
    assert (weigh(one), weigh(one, sibling)) == ((96, 72), (48, 36))
    one.hear(*chunks(sibling), gone(handles(sibling, 16)[3:], medium="CPU"))
    assert (weigh(one)[0], weigh(one, sibling)[0]) == (96, 48)


@pytest.mark.parametrize("owner", [{"salt": "s"}, {"adapter": "a"}])
@pytest.mark.parametrize("late", [False, True])
def test_offloaded_blocks_keep_their_salt_and_adapter(owner, late):
    one, events = One(), [stored(PROMPT, **owner), *chunks(**owner)]
    one.hear(*(events[1:] + events[:1] if late else events), gone(handles(PROMPT, 16, **owner)))
    assert (weigh(one, **owner), weigh(one)) == ((96, 72), (0, 0))


@pytest.mark.parametrize("size", [1, 16])
def test_sglangs_pages_are_loaded_one_by_one(size):
    one, names = One(), handles(PROMPT, size)
    one.hear(stored(PROMPT, size), stored(PROMPT, size, 32 // size, medium="CPU_PINNED"))
    one.hear(removed(names[32 // size :]), removed(names[80 // size :], medium="CPU_PINNED"))
    assert weigh(one) == (80, 32 + 36)
    assert weigh(one, PROMPT[:80])[0] == 80 - size


def test_pages_that_come_from_storage_are_known_by_their_tokens():
    one = One()
    one.hear(stored(PROMPT[:32]), stored(PROMPT[:64], first=2, medium="CPU_PINNED"))
    one.hear(stored(PROMPT, first=4, medium="EXTERNAL"))
    assert weigh(one) == (96, 32 + 24 + 8)


def test_storage_that_never_evicts_gives_way_to_the_gpu():
    one = One(max_blocks=64, following=True)
    for n in range(50):
        names = handles(prompt := range(n, n + 100), 16)
        one.hear(stored(prompt), *(offloaded(name, "STORAGE") for name in names), gone(names))
    assert (weigh(one, range(49, 149))[0], weigh(one)[0]) == (96, 0)
    one.cache = one.index.add()
    one.hear(stored(range(1024)))
    assert weigh(one, range(1025)) == (1024, 1024)


def test_windows_count_against_the_limit_and_never_give_way():
    one = One(max_blocks=13, following=True)
    one.hear(stored(PROMPT), stored(PROMPT, group_idx=1, **WINDOW))
    assert (one.index.blocks, one.index.is_precise(one.cache)) == (12, True)
    one.hear(stored(PROMPT, group_idx=2, **WINDOW), *map(offloaded, NAMES))
    assert (one.index.blocks, one.index.is_precise(one.cache)) == (13, False)


def hybrid(tokens, kept):
    """One request from a prompt's start, whose window keeps these blocks."""
    window = stored(tokens, group_idx=0, **WINDOW)
    return window | {"block_hashes": window["block_hashes"][kept]}, stored(tokens, group_idx=1)


def test_a_start_that_is_computed_again_is_held_twice():
    one = One()
    one.hear(*hybrid(PROMPT, slice(4, 6)))
    assert (weigh(one)[0], weigh(one, PROMPT[:70])[0]) == (96, 0)
    one.hear(*hybrid(PROMPT[:70], slice(2, 4)), gone(NAMES[:4], 1))
    assert (weigh(one)[0], weigh(one, PROMPT[:70])[0]) == (96, 64)


@pytest.mark.parametrize("late", [False, True])
def test_a_report_of_reuse_adds_no_copy_and_only_its_last_window(late):
    one = One()
    if late:
        one.index.drop_events(one.cache, lost=True)
    else:
        one.hear(*hybrid(PROMPT, slice(4, 6)))
    one.hear(*hybrid(PROMPT, slice(6)), *hybrid(PROMPT, slice(6)))
    assert (weigh(one)[0], weigh(one, PROMPT[:70])[0]) == (96, 0)
    one.hear(gone(NAMES[4:], 0), gone(NAMES, 1))
    assert one.index.blocks == 0


def test_states_in_mid_block_leave_only_full_attention_to_count():
    one, states = One(), stored(PROMPT, 32, group_idx=1, block_hashes=[], **MAMBA)
    one.hear(stored(PROMPT, 32), states)
    assert weigh(one)[0] == 0
    one.hear(stored(PROMPT[:80], 16, 4, group_idx=1, **MAMBA), states)
    assert weigh(one)[0] == 96
