import random

import numpy as np
import pytest

from render_serve.fingerprint.blocks import block_hashes, images_by_block, root_hash
from render_serve.protocol.rendered import Segment
from render_serve.router.kv import chains
from render_serve.router.kv.predictions import PromptKeys
from tests.router.kv.one_worker import image


def segment(rng, length=None):
    length = rng.choice((0, 1, 7, 16, 100, 128, 700)) if length is None else length
    return Segment(np.array(rng.choices(range(3), k=length), np.uint32))


def joined(segments):
    return np.concatenate([part.ids for part in segments])


def changed(rng, segments, others):
    """The conversation grows, is edited, is cut, has segments merged, or borrows another's."""
    at, move = rng.randrange(len(segments)), rng.random()
    if move < 0.5 and len(segments) < 20:
        return [*segments[: max(len(segments) - rng.randrange(3), 1)], segment(rng), segment(rng)]
    if move < 0.65:
        edited = segment(rng, rng.choice((None, len(segments[at].ids))))
        return [*segments[:at], edited, *segments[at + 1 :]]
    if move < 0.8:
        return [*segments[:at], Segment(joined(segments[at : at + 3])), *segments[at + 3 :]]
    return [*segments[: at + 1], *rng.choice(others)[rng.randrange(4) :][:8]]


def some_images(rng, length):
    """The tokens are no guide to them. Most prompts have the same ones at the same places."""
    places = [(3, 4), (7, 4), (500, 30), (600, 700), (1300, 2), (1500, 128), (2400, 9)]
    shown = [(at, size) for at, size in places if at + size <= length and rng.random() < 0.97]
    return [image(rng.choice("aaaaaaaaaaab"), at, size) for at, size in shown]


def plain_hashes(ids, size, parent, images, start=0):
    return block_hashes(ids[start:], size, parent, images_by_block(images, size, start))


@pytest.mark.parametrize("seed", range(5))
def test_kept_hashes_equal_plain_ones(seed):
    rng = random.Random(seed)
    prompts = [[segment(rng, 1), segment(rng, 600)]]
    for _ in range(300):
        segments = changed(rng, rng.choice(prompts[-5:]), prompts)
        prompts.append(segments)
        ids = joined([*segments, segment(rng, rng.choice((0, 0, 40)))])  # As after a failover.
        salt, as_text = rng.choice([None] * 6 + ["a", "b"]), rng.random() < 0.1
        adapter = rng.choice([None] * 4 + ["a"])
        images = some_images(rng, len(ids)) if rng.random() < seed / 4 else []
        keys = PromptKeys(ids, salt, as_text, segments, adapter, images)
        root = root_hash(salt, adapter) ^ as_text
        marks = plain_hashes(ids[:512], 16, root, images)
        marks += plain_hashes(ids, 128, marks[-1] if marks else 0, images, 512)
        assert list(keys.marks) == marks
        for size in rng.sample((3, 16, 16, 16, 24, 32, 128, 1000), 2):
            plain = plain_hashes(ids, size, root, images)
            held = set(plain[: rng.randint(0, 2 * len(plain))])
            some = list(keys.blocks(size, held.__contains__))
            assert some == plain[: max(len(some), len(held))]
            if rng.random() < 0.5:
                assert list(keys.blocks(size)) == plain
        for part in segments:
            kept = part.hashes.chains if part.hashes else {}
            assert len(kept) <= 4
            assert sum(map(len, kept.values())) <= len(part.ids) + 64


@pytest.fixture
def hashed(monkeypatch):
    counts = []

    def counting(token_ids, *more):
        counts.append(len(token_ids))
        return block_hashes(token_ids, *more)

    monkeypatch.setattr(chains, "block_hashes", counting)
    return counts


def test_a_next_turn_hashes_only_what_is_new_and_another_salt_all(hashed):
    rng, totals = random.Random(0), []
    history = [segment(rng, 1), segment(rng, 20_000), segment(rng, 333)]
    for salt in (None, None, "salt"):
        segments = [*history, segment(rng, 200)]
        PromptKeys(joined(segments), salt, segments=segments).blocks(16)
        totals.append(sum(hashed))
        hashed.clear()
    assert totals[1] < 512 + 600 < 40_000 < min(totals[0], totals[2])


def test_adapters_that_share_a_system_prompt_keep_the_rest_of_their_hashes(hashed):
    rng = random.Random(0)
    system = segment(rng, 600)
    chats = {adapter: [system, segment(rng, 20_000)] for adapter in "ab"}
    for adapter in "aba":
        hashed.clear()
        ids = joined(chats[adapter])
        blocks = PromptKeys(ids, None, False, chats[adapter], adapter).blocks(16)
        assert list(blocks) == block_hashes(ids, 16, root_hash(None, adapter))
    assert sum(hashed) < 512 + 1000


def test_a_next_screenshot_is_hashed_alone_while_another_chat_shares_the_first_segment(hashed):
    rng = random.Random(0)
    first = segment(rng, 1000)
    chats = {name: [first] for name in "ab"}
    for name in "ab" * 20:
        hashed.clear()
        chats[name].append(segment(rng, 1000))
        ids = joined(chats[name])
        images = [image(f"{name}{at}", at + 50, 900) for at in range(0, len(ids), 1000)]
        blocks = PromptKeys(ids, None, False, chats[name], None, images).blocks(16)
        assert list(blocks) == plain_hashes(ids, 16, 0, images)
    assert sum(hashed) < 2 * 2200  # Those two segments, for the marks and for the blocks.


def test_blocks_that_no_worker_holds_are_hardly_hashed():
    keys = PromptKeys(np.arange(40_000, dtype=np.uint32), None)
    assert len(keys.blocks(16, lambda block: False)) == 32
