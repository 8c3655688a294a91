"""Images in the scheduler, the cache and the encoder. A step's time is a count of its work."""

import random
import threading
from concurrent.futures import wait
from dataclasses import replace

import numpy as np
import pytest

from render_serve.engine_worker.core import block_pool, image_encoder
from render_serve.fingerprint.blocks import block_hashes, images_by_block
from render_serve.protocol.errors import RenderError, Unavailable
from tests.support.engines import as_on_a_gpu, drain, request, run, tiny_engine
from tests.support.pictures import picture
from tests.support.tiny_idefics3 import asking, seeing_engine

RED, BLUE, GREEN = (picture(colour, (60, 30)) for colour in ("red", "blue", "green"))
TILES = 7  # Two rows of three, and the whole.


def scores(result):
    return [item.chosen.logprob for item in result.logprobs]


def same(result, expected):
    close = scores(result) == pytest.approx(scores(expected), abs=1e-4)
    return close and result.tokens == expected.tokens


def alone(one):
    return run(seeing_engine(), one)[0]


def count_cuts(engine, before=lambda image: None):
    cutter, cuts = engine.encoder.pictures.cutter, []
    cut = cutter.cut
    cutter.cut = lambda image: (cuts.append(image), before(image), cut(image))[-1]
    return cuts


def cut_at_once(engine):
    """So that no step depends on how fast another thread is."""
    cut = engine.encoder.pictures.cut
    engine.encoder.pictures.cut = lambda tile: wait([cut(tile)]).done.pop()


def forget_tiles(engine):
    engine.encoder._embeddings.clear()


@pytest.mark.parametrize("colliding", [False, True])
def test_the_cache_tells_pictures_of_one_size_apart(monkeypatch, colliding):
    if colliding:
        monkeypatch.setattr(block_pool, "block_hashes", lambda *args: block_hashes(*args[:3]))
    engine, red, blue = seeing_engine(), asking(RED, "Which?"), asking(BLUE, "Which?")
    assert np.array_equal(red.token_ids, blue.token_ids)
    (first,), (second,) = run(engine, red), run(engine, blue)
    assert second.deltas[0].cached_tokens <= blue.images[0].start
    assert same(second, alone(blue))
    assert not same(second, first)


def test_blocks_have_the_hashes_that_a_router_computes():
    engine, one = seeing_engine(max_num_batched_tokens=5), asking(RED, BLUE, "?", max_tokens=9)
    (result,) = run(engine, one)
    ids = np.array([*one.token_ids, *result.tokens[:-1]])
    expected = block_hashes(ids, 4, 0, images_by_block(one.images, 4))
    assert [entry.hash for entry in engine.pool.cached()] == expected


def test_cached_blocks_need_neither_pixels_nor_the_tower():
    engine = seeing_engine()
    run(engine, asking(RED, "Which one?"))
    forget_tiles(engine)
    cuts, later = count_cuts(engine), asking(RED, "Which one? And this?", BLUE)
    assert same(run(engine, later)[0], alone(later))
    assert (cuts, engine.encoder.encoded) == ([later.images[1]], 2 * TILES)


def test_only_the_tiles_past_the_cached_blocks_are_encoded():
    engine, one = seeing_engine(), asking(RED, "?")
    (first,) = run(engine, one)
    forget_tiles(engine)
    engine.truncate(one.token_ids, engine.begin(one).tiles[5].start + 4, None, one.images)
    assert same(run(engine, one)[0], first)
    assert engine.encoder.encoded == TILES + 2


def test_a_picture_after_other_text_is_not_encoded_again_unless_the_salt_differs():
    engine, moved = seeing_engine(), asking("Look here.", RED)
    run(engine, asking(RED))
    assert same(run(engine, moved)[0], alone(moved))
    assert engine.encoder.encoded == TILES
    run(engine, replace(moved, cache_salt="another tenant"))
    assert engine.encoder.encoded == 2 * TILES


def test_the_sequences_of_one_prompt_share_the_tower_and_the_blocks(monkeypatch):
    one = asking(RED, "?", max_tokens=1)
    expected, engine, sizes = alone(one), seeing_engine(max_num_batched_tokens=32), []
    cuts, forward = count_cuts(engine), engine.model.forward
    monkeypatch.setattr(
        engine.model, "forward", lambda *args: (sizes.append(len(args[0])), forward(*args))[1]
    )
    results = run(engine, *[one] * 5)
    assert all(same(result, expected) for result in results)
    assert (len(cuts), engine.encoder.encoded) == (1, TILES)
    assert sum(sizes) <= len(one.token_ids) + 4 * engine.pool.block_size
    assert results[-1].deltas[0].cached_tokens >= len(one.token_ids) - engine.pool.block_size


def test_a_prompt_may_end_inside_an_image_and_no_graph_runs_that_token():
    one = asking(RED)
    end = seeing_engine().begin(one).images_end
    one = replace(one, token_ids=one.token_ids[:end], images=[one.images[0]._replace(end=end)])
    engine = seeing_engine(block_size=1)
    as_on_a_gpu(engine)
    for _ in range(2):  # The second time, that token is all that the cache lacks.
        assert same(run(engine, one)[0], alone(one))
        forget_tiles(engine)


@pytest.mark.parametrize("seed", range(4))
def test_preemption_aborts_and_evicted_tiles_change_no_result(monkeypatch, seed):
    pick = random.Random(seed)
    prompts = [(RED, "a"), (BLUE, "a"), ("b", RED), (RED, "a", GREEN)]
    requests = [asking(*parts, max_tokens=12) for parts in prompts]
    roomy = seeing_engine(enable_prefix_caching=False)
    expected = run(roomy, *requests)
    monkeypatch.setattr(image_encoder, "TILE_CACHE_BYTES", 0)
    engine = seeing_engine(
        blocks=64, max_num_batched_tokens=pick.choice([13, 64]), enable_prefix_caching=seed > 0
    )
    cut_at_once(engine)
    jobs, tokens = {}, {}
    for priority in range(0, -6, -1):  # Each outranks those before, and few fit at once.
        index = pick.randrange(4) if priority > -5 else 3
        jobs[engine.add(replace(requests[index], priority=priority))] = index
        for _ in range(pick.randint(1, 12)):
            for job, delta in engine.step():
                tokens.setdefault(job, []).extend(delta.token_ids)
        if priority == -2:
            engine.abort(gone := pick.choice(list(jobs)))
            del jobs[gone]
    for (job, index), result in zip(jobs.items(), drain(engine, jobs), strict=True):
        assert tokens.get(job, []) + result.tokens == expected[index].tokens
        rest = scores(expected[index])[len(tokens.get(job, [])) :]
        assert scores(result) == pytest.approx(rest, abs=1e-4)
    assert engine.scheduler.preemptions
    assert len(engine.encoder._embeddings) == engine.encoder.capacity == 2


def test_an_abort_drops_the_tile_that_was_begun_and_its_pixels():
    engine, one = seeing_engine(max_num_batched_tokens=1), asking(RED)
    job, encoder = engine.add(one), engine.encoder
    while not encoder._begun:
        engine.step()
    engine.abort(job)
    engine.step()
    assert (encoder.busy, encoder._pixels, encoder.encoded) == (False, {}, 0)
    assert same(run(engine, one)[0], alone(one))


@pytest.mark.parametrize(("slice_seconds", "pass_seconds"), [(0.04, 0), (0.0025, 0.02)])
def test_a_stream_gets_a_token_in_every_step_and_steps_stay_short(
    monkeypatch, slice_seconds, pass_seconds
):
    """A tile has 9 slices. In the second case the stream's steps make the model look slow."""
    now = [0.0]
    engine = seeing_engine(clock=lambda: now[0], blocks=600)
    cut_at_once(engine)
    encode, forward = engine.model.tower.encode, engine.model.forward

    def timed_pass(*args):
        now[0] += pass_seconds
        return forward(*args)

    def timed(pixels):
        encoding = encode(pixels)
        try:
            while True:
                work = next(encoding)
                now[0] += slice_seconds
                yield work
        except StopIteration as end:
            return end.value

    monkeypatch.setattr(engine.model.tower, "encode", timed)
    monkeypatch.setattr(engine.model, "forward", timed_pass)
    stream = engine.add(request([5, 6], max_tokens=2000, ignore_eos=True))
    engine.step()
    seeing, times, late, order = engine.add(asking(RED, max_tokens=1)), [], None, []
    while seeing not in order:
        began, outputs = now[0], dict(engine.step())
        assert outputs.pop(stream).token_ids
        times.append(now[0] - began)
        order += outputs
        if engine.encoder.encoded and late is None:
            late = engine.add(request(range(30), max_tokens=1))
    assert sum(times) == pytest.approx(TILES * 9 * slice_seconds + len(times) * pass_seconds)
    assert 0.1 < max(times) <= 0.15
    if len(times) > TILES:  # A later prompt does not wait for a slow picture.
        assert order == [late, seeing]


def test_text_goes_on_while_two_pictures_are_decoded_and_the_third_waits():
    engine, go = seeing_engine(), threading.Event()
    count_cuts(engine, lambda image: go.wait())
    jobs = [engine.add(asking(file)) for file in (RED, BLUE, GREEN)]
    text = engine.add(request([5, 6], max_tokens=3, ignore_eos=True))
    try:
        assert [job for _ in range(3) for job, _ in engine.step()] == [text] * 3
        assert len(engine.encoder._pixels) == 2
    finally:
        go.set()
    assert all(len(result.tokens) == 8 for result in drain(engine, jobs))


def test_a_file_that_cannot_be_decoded_fails_its_own_requests_only():
    engine, cut_short = seeing_engine(), RED[:-30]

    def run_out(image):
        if image.file == starved.images[0].file:
            raise MemoryError

    starved, bad = asking(GREEN), [asking(cut_short), asking("a", BLUE, cut_short)]
    count_cuts(engine, run_out)
    *results, unlucky, good = run(engine, *bad, starved, asking(BLUE))
    for one, result in zip(bad, results, strict=True):
        assert isinstance(result.error, RenderError)
        assert result.error.param == one.images[-1].param
    assert isinstance(unlucky.error, Unavailable)
    assert same(good, alone(asking(BLUE)))


def test_spans_that_do_not_fit_their_pictures_are_refused():
    engine, one = seeing_engine(), asking(RED, BLUE)
    first, second = one.images
    broken, at = one.token_ids.copy(), engine.begin(one).tiles[-1].start
    broken[[at - 1, at + 1]] = broken[[at + 1, at - 1]]
    for change, words in [
        ({"images": [first, second._replace(end=second.end - 5)]}, "7 runs of 9"),
        ({"images": [first, second._replace(file=second.file._replace(height=60))]}, "10 runs"),
        ({"images": [first, second._replace(file=second.file._replace(width=65536))]}, "a side"),
        ({"token_ids": broken}, "7 runs of 9"),
        ({"images": [first, second._replace(start=first.end - 1)]}, "after the image before"),
        ({"images": [first, second._replace(end=9999)]}, "inside the prompt"),
    ]:
        with pytest.raises(RenderError, match=words) as caught:
            engine.add(replace(one, **change))
        assert caught.value.param == second.param


def test_a_model_without_a_tower_refuses_images():
    one = replace(request([1] * 9), images=asking(RED).images)
    with pytest.raises(RenderError, match="no vision tower") as caught:
        tiny_engine().add(one)
    assert caught.value.param == one.images[0].param


def test_the_image_token_is_an_ordinary_one_outside_a_span():
    engine, one = seeing_engine(), asking(RED)
    (bare,) = run(engine, replace(one, images=()))
    assert engine.encoder.encoded == 0
    assert same(run(engine, one)[0], alone(one))
    assert not same(bare, alone(one))
