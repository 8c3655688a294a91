import gc
import random
import tracemalloc

import numpy as np

from render_serve.dialects.tokens.writer import json_with_ids
from render_serve.protocol.rendered import Segment
from render_serve.protocol.rollout import new_call_id, own_call_id
from render_serve.router.kv.predictions import PromptKeys
from render_serve.router.rollouts import token_tree
from render_serve.router.rollouts.token_tree import TokenTree, Trail, Turn
from render_serve.router.rollouts.transcript import Marks


def segment(rng, most=400):
    ids = np.array([rng.randrange(200_000) for _ in range(rng.randint(1, most))], np.uint32)
    return Segment(ids, rng.choice([None, "word" * len(ids), "wor🙂" * len(ids)]))


def turn_after(parent, rng, *segments, key=None):
    marks = Marks(rng.randbytes(16), rng.randbytes(16), True)
    return Turn(
        key=key or rng.randbytes(16),
        hints=(rng.randbytes(16), rng.randbytes(16)),
        parent=parent,
        segments=segments,
        tokens=rng.randbytes(16),
        trail=Trail(marks, False, parent and parent.trail, rng.randbytes(16)),
        new_marks=1,
        open_text=rng.randbytes(16),
    )


def test_the_count_of_bytes_is_that_of_all_that_can_be_reached():
    rng, tree, made = random.Random(0), TokenTree(200_000), []
    shared = segment(rng)
    for _ in range(400):
        parent = rng.choice([None, *made[-30:]])  # Some have been dropped by now.
        own = [segment(rng, rng.choice([400] * 30 + [20_000])), *[shared] * rng.randint(0, 2)]
        turn = turn_after(parent, rng, *own, key=rng.choice([None, b"popular"]))
        if tree.add(turn):
            made.append(turn)
            assert turn in tree.alike(turn.key)
        tree.touch(rng.choice(made or [turn]))
        listed = [each for each in made if each in tree.alike(each.key)]
        reached = {earlier for each in listed for earlier in each.lineage()}
        segments = {part for each in reached for part in each.segments}
        size = sum(each.size for each in reached) + sum(map(token_tree._size, segments))
        assert tree.bytes == size <= tree.max_bytes
        assert tree.turns == len(reached)
    assert tree.dropped
    assert len(made) < 400


def test_a_turn_that_cannot_fit_displaces_nothing():
    rng, tree = random.Random(0), TokenTree(30_000)
    assert tree.add(first := turn_after(None, rng, segment(rng)))
    assert not tree.add(turn_after(first, rng, Segment(np.zeros(10_000, np.uint32))))
    assert tree.alike(first.key) == (first,)


def test_a_full_tree_takes_a_turn_without_walking_its_conversation(monkeypatch):
    rng, tree, turn = random.Random(0), TokenTree(200_000), None
    monkeypatch.delattr(Turn, "all_segments")
    for _ in range(20):
        assert tree.add(turn := turn_after(turn, rng, segment(rng, 2)))
        assert tree.add(turn_after(None, rng, Segment(np.zeros(2_000, np.uint32))))
    assert tree.dropped


def test_the_count_covers_what_python_allocates_once_segments_have_been_used():
    rng, tree = random.Random(0), TokenTree(1 << 30)
    gc.collect()
    tracemalloc.start()
    try:
        for most in (2, 300):
            turn = None
            for _ in range(60):
                tree.add(turn := turn_after(turn, rng, segment(rng, most), segment(rng, most)))
            segments = turn.all_segments()
            ids = np.concatenate([part.ids for part in segments])
            PromptKeys(ids, None, segments=segments).blocks(16)
            json_with_ids({"ids": ids}, "ids", segments)
        del ids, segments
        only_here = [tracemalloc.Filter(True, f"*{name}*") for name in ("rollouts", "kv", "tokens")]
        used = sum(t.size for t in tracemalloc.take_snapshot().filter_traces(only_here).traces)
    finally:
        tracemalloc.stop()
    assert tree.bytes / 3 < used <= tree.bytes


def test_a_router_knows_its_kind_of_call_id_under_any_prefix():
    made = new_call_id("call_")
    assert own_call_id(made) == own_call_id(made.replace("call_", "toolu_")) is not None
    assert not any(map(own_call_id, ["", "call_0", "call_" + "0" * 24, "é" * 30]))
