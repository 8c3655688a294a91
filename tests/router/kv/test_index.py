import random
from collections import Counter

import pytest

from render_serve.router.kv.events import decode_batch
from render_serve.router.kv.index import KvIndex
from tests.router.kv.one_worker import PROMPT, One, keys
from tests.support.kv_events import CLEARED, batch, check_index, handles, removed, stored


@pytest.mark.parametrize("seed", range(5))
def test_it_agrees_with_a_plain_set_of_prefixes(seed):
    rng = random.Random(seed)
    index = KvIndex(1 << 20, 1, lambda: 0)
    sizes = [1, 4, 16, 16, 24, 32]
    caches, held = [index.add() for _ in sizes], [set() for _ in sizes]
    hits = 0

    def some_prompt():
        pieces = [[rng.randrange(2)] * rng.choice((8, 24)) for _ in range(rng.randint(1, 5))]
        return [token for piece in pieces for token in piece], rng.choice([None, None, "salt"])

    for _ in range(300):
        n, (tokens, salt) = rng.randrange(len(sizes)), some_prompt()
        names = handles(tokens, sizes[n], salt)
        if rng.random() < 0.02:
            event, held[n] = CLEARED, set()
        elif rng.random() < 0.3 and names:
            event = removed([rng.choice(names)])
            held[n] -= set(event["block_hashes"])
        else:
            first = next((i for i, name in enumerate(names) if name not in held[n]), len(names))
            event = stored(tokens, sizes[n], first, salt)
            held[n] |= set(names)
        index.apply(caches[n], decode_batch(batch(event)).events)
        check_index(index)
        tokens, salt = some_prompt()
        steps = [max(size, 16) for size in sizes]
        expected = []
        for size, step, blocks in zip(sizes, steps, held, strict=True):
            ends = handles(tokens, size, salt)[step // size - 1 :: step // size]
            expected.append(step * [*(end in blocks for end in ends), False].index(False))
        assert index.overlaps(keys(tokens, salt), caches) == expected
        hits += any(expected)
    assert hits > 100


@pytest.mark.parametrize("seed", range(3))
def test_long_prompts_are_matched_up_to_the_first_block_that_is_missing(seed):
    """Most evictions take a prompt's end, so that it is bisected, and some leave a hole."""
    rng, index = random.Random(seed), KvIndex(1 << 20, 1, lambda: 0)
    caches, held = [index.add() for _ in range(6)], [set() for _ in range(6)]
    prompts = [[*range(cut), *[fill] * (2400 - cut)] for cut in (100, 1000) for fill in (0, 1)]
    names, holed = [handles(prompt, 16) for prompt in prompts], Counter()
    for _ in range(200):
        n, p, at = rng.randrange(6), rng.randrange(4), rng.randrange(150)
        if (move := rng.random()) < 0.6:
            event = stored(prompts[p][: 16 * at], block_hashes=names[p][:at])
            held[n] |= set(names[p][:at])
        else:
            gone = [names[p][at]] if move < 0.7 else [name for row in names for name in row[at:]]
            event = removed(rng.sample(gone, len(gone)))
            held[n] -= set(gone)
        index.apply(caches[n], decode_batch(batch(event)).events)
        check_index(index)
        found = ([*(name in blocks for name in names[p]), False].index(False) for blocks in held)
        assert index.overlaps(keys(prompts[p]), caches) == [16 * blocks for blocks in found]
        holed.update(bool(cache.holes) for cache in caches)
    assert min(holed[True], holed[False]) > 30


def test_a_booking_counts_at_once_and_goes_if_the_request_failed():
    one = One()
    one.index.book(one.cache, prompt := keys())
    assert one.overlap(keys(PROMPT[:40] + [0] * 60), after=1000) == 32
    one.index.release(one.cache, prompt, computed=False)
    assert one.overlap(keys()) == 0


def test_running_requests_are_counted_by_the_prefix_that_they_share():
    one = One()
    one.serve(keys())
    for prompt in (keys(), keys(PROMPT[:40])):
        one.index.book(one.cache, prompt)
    assert [one.index.sharers(keys(), [one.cache], n) for n in (0, 32, 96)] == [0, 2, 1]


def test_predictions_expire_soon_with_events_and_late_without():
    for following, kept in ((True, 0), (False, 96)):
        one = One(following=following)
        one.serve(keys())
        assert [one.overlap(keys(), after) for after in (0.5, 50, 60)] == [96, kept, 0]
        assert len(one.cache.sent) == one.cache.sent.remembered_tokens == 0


def test_long_prompts_are_predicted_to_within_a_mark():
    one = One()
    one.serve(keys(range(5000)))
    assert one.overlap(keys([*range(3000), *[0] * 2000])) == 2944


def test_predictions_fit_the_workers_cache_and_lose_their_ends_first():
    one = One()
    one.cache.capacity = 128
    one.serve(keys())
    one.serve(keys(range(1, 101)))
    assert (one.overlap(keys()), one.overlap(keys(range(1, 101)))) == (32, 96)


def test_text_is_scored_by_affinity_and_never_against_events():
    one = One(following=True)
    one.hear(stored(PROMPT))
    assert one.overlap(keys(as_text=True)) == 0
    one.hear(CLEARED)
    one.serve(keys(as_text=True))
    assert (one.overlap(keys(as_text=True), after=50), one.overlap(keys())) == (96, 0)


def test_blocks_with_an_unknown_parent_turn_predictions_on():
    one = One(following=True)
    one.hear(stored(PROMPT, first=2))
    one.serve(keys())
    assert (one.index.blocks, one.overlap(keys(), after=50)) == (0, 96)
    one.now += 100
    assert one.index.is_precise(one.cache)


@pytest.mark.parametrize(
    ("more", "held"),
    [
        ({"lora_name": "a"}, 0),
        ({"lora_id": 1}, 0),
        ({"extra_keys": [None, [["image", 0]]]}, 16),
        ({"token_ids": [*range(20), *(2**62 + n for n in range(20, 32))]}, 16),
    ],
)
def test_adapters_and_images_match_nothing_and_nor_do_their_children(more, held):
    one = One(following=True)
    one.hear(stored(PROMPT[:32], **more), stored(PROMPT, first=2))
    assert (one.overlap(keys()), one.index.is_precise(one.cache)) == (held, True)


OWNERS = [(salt, adapter) for salt in (None, "a", "b") for adapter in (None, "a", "b")]


@pytest.mark.parametrize("size", [1, 4, 16])
@pytest.mark.parametrize("owner", OWNERS)
def test_blocks_match_only_their_own_salt_and_adapter(size, owner):
    one = One()
    one.hear(stored(PROMPT[: 2 * size], size, 0, *owner), stored(PROMPT, size, 2, *owner))
    found = {(s, a): one.overlap(keys(salt=s, adapter=a)) for s, a in OWNERS}
    assert found == dict.fromkeys(OWNERS, 0) | {owner: 96}


def test_an_adapters_image_matches_nothing():
    one = One()
    one.hear(stored(PROMPT[:32], adapter="a", extra_keys=[["a"], ["a", ["image", 0]]]))
    assert one.overlap(keys(adapter="a")) == 16


@pytest.mark.parametrize("size", [4, 16])
def test_a_workers_own_adapter_stands_in_for_the_base(size):
    one = One()
    one.cache.own_adapter = "a"
    for length, adapter in ((32, "a"), (64, "b"), (96, None)):
        one.hear(stored(PROMPT[:length], size, adapter=adapter))
    assert (one.overlap(keys()), one.overlap(keys(adapter="b"))) == (32, 64)


@pytest.mark.parametrize("own", [None, "a"])
def test_events_that_name_no_adapter_give_way_to_predictions(own):
    one, unnamed = One(following=True), stored(PROMPT)
    del unnamed["lora_name"]
    one.cache.own_adapter, adapter = own, None if own else "a"
    one.serve(keys(PROMPT[:50], adapter=adapter))
    one.hear(unnamed)
    assert one.overlap(keys(adapter=adapter), after=50) == 48
    assert one.overlap(keys()) == (48 if own else 0)
    assert not one.cache.from_events
    one.hear(stored(PROMPT, adapter="a"))
    assert (one.overlap(keys(adapter=adapter)), one.index.is_precise(one.cache)) == (96, True)


def test_a_block_that_vllm_holds_twice_stays_until_both_are_gone():
    one, last = One(), removed(handles(PROMPT, 16)[-1:], group_idx=0)
    one.hear(stored(PROMPT, group_idx=0), stored(PROMPT, first=5, group_idx=0), last)
    assert one.overlap(keys()) == 96
    one.hear(last)
    assert one.overlap(keys()) == 80


@pytest.mark.parametrize("again", [stored(PROMPT, group_idx=0), stored(PROMPT, first=5)])
def test_a_report_of_reuse_or_another_engines_repeat_is_no_copy(again):
    one = One()
    one.hear(stored(PROMPT, group_idx=0), again, again, removed(handles(PROMPT, 16)))
    assert one.index.blocks == 0


def test_two_names_for_the_same_tokens_are_removed_one_by_one():
    one = One()
    one.hear(*(stored(PROMPT[:16], block_hashes=[name]) for name in (1, 2)), removed([1]))
    assert one.overlap(keys()) == 16
    one.hear(removed([2]))
    assert one.overlap(keys()) == 0


@pytest.mark.parametrize("size", [8, 16])
def test_partial_blocks_change_nothing_whichever_comes_first(size):
    one, partial = One(following=True), stored(PROMPT[:size], size)
    one.hear(partial, stored(PROMPT, 32), partial, stored(PROMPT, size, first=96 // size - 1))
    assert (one.overlap(keys()), one.index.blocks) == (96, 3)
    assert one.index.is_precise(one.cache)


def test_a_model_with_only_windows_is_predicted():
    one = One(following=True)
    one.hear(stored(PROMPT, kv_cache_spec_kind="sliding_window"))
    one.serve(keys())
    assert (one.cache.from_events, one.overlap(keys(), after=50)) == (False, 96)
    one.hear(stored(PROMPT, kv_cache_spec_kind="full_attention", group_idx=1))
    assert one.index.is_precise(one.cache)


def test_reports_are_asked_for_only_where_they_help_and_are_safe():
    one, asked = One(following=True), []
    window, state = (stored(PROMPT, kv_cache_spec_kind=k) for k in ("sliding_window", "mamba"))
    for event in (window, stored(PROMPT[:16]), stored(PROMPT, first=2), state):
        one.hear(event)
        asked.append(one.index.wants_reports(one.cache))
    assert asked == [False, False, True, False]


@pytest.mark.parametrize(("size", "hit"), [(1, 95), (16, 80), (32, 64), (None, 80)])
def test_the_last_tokens_block_is_computed_again(size, hit):
    one = One()
    one.hear(stored(PROMPT, size)) if size else one.serve(keys())
    assert one.index.hits(keys(PROMPT[:96]), [one.cache]) == [hit]
    assert one.index.hits(keys(PROMPT[:97]), [one.cache]) == [96]


def test_single_tokens_are_joined_and_may_branch_and_go_anywhere():
    one, branch = One(max_blocks=20, following=True), [*PROMPT[:21], *[0] * 30]
    one.hear(stored(PROMPT, 1), removed(handles(PROMPT, 1)[25:]), stored(branch, 1, first=21))
    assert (one.overlap(keys()), one.overlap(keys(branch))) == (16, 48)
    one.hear(stored(PROMPT[:40], 1, first=25))
    assert (one.overlap(keys()), one.index.is_precise(one.cache)) == (32, True)
    one.hear(removed(handles(branch, 1)[21:]), removed(handles(PROMPT, 1)))
    assert one.index.blocks == 0


def test_a_removal_from_another_group_leaves_the_first_alone():
    one = One()
    one.hear(stored(PROMPT, group_idx=1), removed(handles(PROMPT, 16), group_idx=0))
    assert one.overlap(keys()) == 96


def test_memory_is_bounded():
    one = One(max_blocks=80, following=True)
    for n in range(100):
        one.hear(stored(range(n, n + 100)))
        one.serve(keys(range(n, n + 100)))
    assert (one.index.blocks, len(one.cache.sent)) == (78, 10)
    assert not one.index.is_precise(one.cache)


def test_a_new_worker_inherits_nothing_from_one_that_left():
    one = One()
    one.hear(stored(PROMPT))
    one.index.discard(one.cache)
    one.cache = one.index.add()
    one.hear(stored(range(1, 20)))
    assert (one.index.blocks, one.overlap(keys())) == (1, 0)
