import random
from unittest import mock

import pytest
import torch

from render_serve.engine_worker.core import sizing
from render_serve.engine_worker.models.loader import random_model
from render_serve.kernels.cpu.backend import CpuKernels
from tests.support.checkpoints import tiny_config
from tests.support.engines import as_on_a_gpu, request, run, tiny_engine, tiny_model

LONG = [3 + index * 7 % 250 for index in range(160)]


def sliding_engine(blocks, model, **options):
    """Every page turns to NaN as it is freed."""
    engine = tiny_engine(
        blocks, model, **{"max_num_seqs": 3, "max_num_batched_tokens": 24} | options
    )
    pool, take = engine.pool, engine.pool._take_page

    @torch.inference_mode()
    def spoil(block):
        for cache in engine.caches:
            for part in cache[:2] if cache.slides else ():
                part.view(pool.num_pages, -1)[pool.pages[block]] = torch.nan
        take(block)

    pool._take_page = spoil
    return engine


def keeping_all(model, *requests):
    """The tokens of lone runs in which every layer keeps every block."""
    with mock.patch.object(sizing, "_divide", lambda room, *_: sizing.CacheSize(room, room)):
        engine = tiny_engine(120, model, enable_prefix_caching=False)
    assert engine.pool.pages is None
    return [run(engine, one)[0].tokens for one in requests]


def cached(engine, tokens, **settings):
    return run(engine, request(tokens, **{"max_tokens": 1} | settings))[0].deltas[0].cached_tokens


@pytest.mark.parametrize(
    ("name", "blocks", "longest"), [("gpt_oss", 200, 1580), ("mistral", 6, 2048)]
)
def test_the_same_memory_holds_a_longer_sequence(name, blocks, longest):
    model = tiny_model(name)
    engine = sliding_engine(blocks, model)
    assert engine.max_model_len == longest
    assert sizing.cache_bytes(engine.caches) == blocks * sizing.block_bytes(model, 4)


def test_a_long_sequence_holds_only_its_window():
    engine = sliding_engine(28, tiny_model("gpt_oss"))
    job, held = engine.add(request(LONG, max_tokens=40, ignore_eos=True)), []
    while engine.busy:
        engine.step()
        held.append(len(job.table.window))
    assert (len(job.table.tokens), max(held)) == (200, 3)


@pytest.mark.parametrize("seed", range(6))
def test_batched_chunked_cached_and_preempted_runs_equal_lone_ones(seed):
    pick = random.Random(seed)
    name, blocks = [("gpt_oss", 14), ("mistral", 11)][seed % 2]
    model = tiny_model(name)
    requests = [
        request(
            LONG[: pick.choice([0, 12, 30, 41])]
            + pick.choices(range(3, 256), k=pick.randint(1, 9)),
            max_tokens=pick.randint(1, 14),
            ignore_eos=True,
            priority=pick.randrange(2),
        )
        for _ in range(7)
    ]
    engine = sliding_engine(blocks, model, enable_prefix_caching=seed != 4)
    if seed >= 3:
        as_on_a_gpu(engine)
    wanted = keeping_all(model, *requests)
    for _ in range(2):
        assert [result.tokens for result in run(engine, *requests)] == wanted


def test_pages_run_out_before_blocks_and_the_last_sequence_gives_way():
    model = tiny_model("mistral")
    requests = [request([5 + n], max_tokens=20, ignore_eos=True) for n in range(3)]
    engine = sliding_engine(7, model)
    assert [result.tokens for result in run(engine, *requests)] == keeping_all(model, *requests)
    assert engine.scheduler.preemptions > 0


def test_the_c_kernels_follow_the_pages():
    model = random_model(tiny_config("gpt_oss"), CpuKernels(torch.device("cpu"), torch.float32))
    requests = [request(LONG[:n], max_tokens=20, ignore_eos=True) for n in (150, 70, 3)]
    engine = sliding_engine(14, model, block_size=16)
    assert [result.tokens for result in run(engine, *requests)] == keeping_all(model, *requests)


def test_a_next_turn_hits_after_other_prompts_have_filled_the_cache():
    engine = sliding_engine(80, tiny_model("gpt_oss"))
    (reply,) = run(engine, request(LONG[:81], max_tokens=40, ignore_eos=True))
    for token in (5, 6):
        run(engine, request([token] * 200, max_tokens=1))
    assert cached(engine, [*LONG[:79], 9, 9]) == 76  # The reply was left out of the history.
    assert cached(engine, [*LONG[:81], *reply.tokens, 9]) == 120


def test_a_common_start_hits_from_the_third_prompt_on_even_if_its_window_had_gone():
    engine, hits = sliding_engine(64, tiny_model("gpt_oss")), []
    for token in range(5, 9):
        hits.append(cached(engine, [*LONG[:60], *[token] * 400]))
    assert hits == [0, 0, 60, 60]


def test_short_conversations_are_cached_as_long_as_if_every_layer_kept_every_block():
    engine = sliding_engine(60, tiny_model("gpt_oss"))
    prompts = [[token] * 9 for token in range(5, 34)]  # Two full blocks each, and one to work in.
    assert [cached(engine, prompt) for prompt in prompts * 2] == [0] * 29 + [8] * 29


def test_routers_hear_of_a_prefix_that_can_be_no_hit_any_more():
    engine = sliding_engine(8, tiny_model("mistral"))
    engine.pool.events = []
    run(engine, request(LONG[:41], max_tokens=1))
    first = {event.entry for event in engine.pool.events}
    for token in range(5, 9):
        run(engine, request([token] * 20, max_tokens=1))
    assert len(first) == 10
    assert first <= {event.entry for event in engine.pool.events if not event.stored}
