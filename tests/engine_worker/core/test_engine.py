import gc
import random
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch

from render_serve.engine_worker.core import engine as core
from render_serve.engine_worker.core.batching import lay_out, to_device
from render_serve.engine_worker.core.graphs import StepGraphs, cuda_capture
from render_serve.engine_worker.core.out_of_memory import StepOutOfMemory
from render_serve.engine_worker.core.sizing import warm_up
from render_serve.engine_worker.models.loader import random_model
from render_serve.kernels.batches import make_batch
from render_serve.kernels.cpu.backend import CpuKernels
from render_serve.kernels.reference import TorchKernels
from render_serve.protocol.engine import StructuredOutputs
from render_serve.protocol.errors import NotFound, RenderError, SetupError
from tests.support.checkpoints import tiny_config
from tests.support.data import ROOT
from tests.support.engines import as_on_a_gpu, drain, request, run, tiny_engine, tiny_model


def prompts(seed, count):
    """Of many lengths, most of them with a common start."""
    rng = random.Random(seed)
    stem = rng.choices(range(3, 256), k=24)
    return [
        stem[: rng.choice([0, 8, 13, 24])] + rng.choices(range(3, 256), k=rng.randint(1, 14))
        for _ in range(count)
    ]


MIXED = [
    {},
    {"temperature": 1.0, "seed": 5},
    {"temperature": 0.8, "top_p": 0.8, "seed": 6, "frequency_penalty": 0.5},
    {"repetition_penalty": 1.4, "prompt_logprobs": 2},
]
CROWD = [
    request(prompt, max_tokens=14, ignore_eos=True, priority=index % 3, **MIXED[index % 4])
    for index, prompt in enumerate(prompts(0, 8))
]


@pytest.fixture(scope="module")
def alone():
    return [run(tiny_engine(enable_prefix_caching=False), one)[0] for one in CROWD]


@pytest.fixture(params=["in turn", "overlapped"])
def new_engine(request):
    def new(*args, **options):
        engine = tiny_engine(*args, **options)
        if request.param == "overlapped":
            as_on_a_gpu(engine)
        return engine

    return new


def assert_same(results, alone):
    assert [result.tokens for result in results] == [result.tokens for result in alone]
    for ours, theirs in zip(results, alone, strict=True):
        scores = [result.deltas[0].prompt_logprobs or [None] for result in (ours, theirs)]
        got, wanted = ([item.chosen.logprob for item in side[1:]] for side in scores)
        assert got == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"blocks": 200},
        {"blocks": 200, "enable_prefix_caching": False},
        {"blocks": 200, "max_num_batched_tokens": 7},
        {"blocks": 200, "max_num_seqs": 3},
        {"blocks": 50, "block_size": 16},
    ],
    ids=str,
)
def test_batched_chunked_and_cached_runs_equal_lone_ones(new_engine, alone, options):
    engine = new_engine(**options)
    assert_same(run(engine, *CROWD), alone)
    again = run(engine, *CROWD)
    assert_same(again, alone)
    hits = sum(result.deltas[0].cached_tokens for result in again)
    assert (hits > 0) == options.get("enable_prefix_caching", True)


@pytest.mark.parametrize("caching", [True, False])
@pytest.mark.parametrize("budget", [5, 512])
def test_preempted_runs_equal_lone_ones(new_engine, alone, caching, budget):
    engine = new_engine(17, enable_prefix_caching=caching, max_num_batched_tokens=budget)
    assert_same(run(engine, *CROWD), alone)
    assert engine.scheduler.preemptions > 0


@pytest.mark.parametrize("kernels", [TorchKernels, CpuKernels])
def test_adapters_and_the_base_share_batches_but_no_blocks_on_8_bit_weights(kernels):
    model = random_model(
        tiny_config(),
        kernels(torch.device("cpu"), torch.float32),
        fp8_group=32,
        adapters={"a": 8, "b": 3},
    )
    crowd = [replace(one, adapter=name) for one in CROWD[:3] for name in ("a", None, "b")]
    lone = tiny_engine(model=model, enable_prefix_caching=False)
    alone = [run(lone, one)[0] for one in crowd]
    assert len({tuple(result.tokens) for result in alone}) == len(crowd)
    engine = tiny_engine(20, model, max_num_batched_tokens=11)
    if kernels is TorchKernels:
        as_on_a_gpu(engine)
    assert_same(run(engine, *crowd), alone)
    assert engine.scheduler.preemptions > 0
    prompt = request(range(10, 20)).token_ids
    hits = [cached(engine, prompt, adapter=name, max_tokens=1) for name in ["a", None, "b"] * 2]
    assert hits == [0, 0, 0, 8, 8, 8]
    assert [engine.truncate(prompt, 0, adapter=name) for name in "aab"] == [2, 0, 2]
    with pytest.raises(NotFound, match="no adapter 'c'"):
        engine.add(request([5], adapter="c"))


def test_decode_and_mixed_steps_are_padded_to_a_graph_and_a_long_prompt_is_not(alone):
    engine = tiny_engine(500, max_num_seqs=6, max_num_batched_tokens=1100)
    replays = as_on_a_gpu(engine)
    assert_same(run(engine, *CROWD[:3]), alone[:3])
    assert replays[0] % 32 == 0
    assert replays[1:] == [4] * 13
    replays.clear()
    jobs = [engine.add(CROWD[0])]
    engine.step()
    jobs.append(engine.add(request(range(10, 30), max_tokens=1)))
    assert_same(drain(engine, jobs)[:1], alone[:1])
    assert replays[1:] == [32, *[1] * 12]
    replays.clear()
    run(engine, request([7] * 1025, max_tokens=2, ignore_eos=True))
    assert replays == [1]


def test_all_graphs_leave_their_results_in_one_tensor():
    engine, results = tiny_engine(), []
    with torch.inference_mode():
        StepGraphs(engine.model, engine.caches, 2, 32, 64, lambda step: results.append(step()))
    assert sorted(map(len, results)) == [1, 2, 16, 32]
    assert len({result.data_ptr() for result in results}) == 1


def test_nothing_is_collected_during_a_capture():
    collecting = []
    with mock.patch.object(torch, "cuda", mock.MagicMock()):
        cuda_capture()(lambda: collecting.append(gc.isenabled()))
    assert [*collecting, gc.isenabled()] == [True, False, True]


@pytest.mark.parametrize(
    "error",
    [
        MemoryError("the cpu kernels ran out of memory"),
        RuntimeError("CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`"),
    ],
)
def test_a_lack_of_memory_in_a_step_names_the_flag(monkeypatch, error):
    engine = tiny_engine()
    monkeypatch.setattr(engine.model, "forward", mock.Mock(side_effect=error))
    with pytest.raises(StepOutOfMemory, match="on cpu: lower --kv-cache-memory-bytes"):
        run(engine, request([5]))


def test_an_overlapped_step_launches_the_next_pass_before_it_reads_its_tokens(monkeypatch):
    engine, order = tiny_engine(), []
    engine.overlap = True
    forward, draw = engine.model.forward, core.draw

    def drawing(*args):
        draws = draw(*args)
        return draws._replace(result=lambda: order.append("read") or draws.result())

    monkeypatch.setattr(engine.model, "forward", lambda *a: order.append("pass") or forward(*a))
    monkeypatch.setattr(core, "draw", drawing)
    run(engine, request([5, 6], max_tokens=3, ignore_eos=True))
    assert order == ["pass", "pass", "read", "pass", "read", "read"]


def test_a_long_prompt_is_queued_no_more_than_one_pass_ahead(monkeypatch):
    engine, order = tiny_engine(max_num_batched_tokens=4), []
    engine.overlap = True

    def mark(device):
        order.append(name := f"pass {sum(x.startswith('pass') for x in order)}")
        return mock.Mock(synchronize=lambda: order.append(f"wait for {name}"))

    monkeypatch.setattr(core, "mark", mark)
    run(engine, request(range(10, 22), max_tokens=1))
    assert order == ["pass 0", "pass 1", "wait for pass 0", "pass 2", "wait for pass 1"]


def test_a_sequence_that_ends_under_a_launched_pass_leaves_the_others_as_they_were(alone):
    engine = tiny_engine(200)
    as_on_a_gpu(engine)
    stop = alone[0].tokens[3]
    stopping = request(CROWD[0].token_ids, stop_token_ids=(stop,), ignore_eos=True)
    jobs = [engine.add(one) for one in (stopping, request(range(10, 40)), *CROWD)]
    assert engine.step() == []
    engine.abort(jobs[1])
    stopped, aborted, *rest = drain(engine, jobs)
    assert stopped.tokens == alone[0].tokens[: alone[0].tokens.index(stop) + 1]
    assert aborted.deltas == []
    assert_same(rest, alone)
    assert_same(run(engine, *CROWD), alone)


def test_warming_up_changes_no_output(alone):
    engine = tiny_engine(200)
    with torch.inference_mode():
        warm_up(engine.model, engine.caches, 37)
    assert_same(run(engine, *CROWD), alone)


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0, "top_p": 0.9, "logprobs": 2}])
def test_an_overflow_fails_its_own_sequence_and_no_other(new_engine, alone, monkeypatch, sampling):
    engine = new_engine()
    embed = engine.model.kernels.embed

    def overflowing(token_ids, *rest):
        return embed(token_ids, *rest).masked_fill(token_ids[:, None] == 0, torch.inf)

    monkeypatch.setattr(engine.model.kernels, "embed", overflowing)
    spoiled, sound = run(engine, request([*range(5, 14), 0, 6], **sampling), CROWD[0])
    assert (spoiled.tokens, spoiled.error.status) == ([], 503)
    assert "overflows float32" in spoiled.error.message
    assert_same([sound], alone[:1])
    sibling = request(range(5, 15))
    assert_same(run(engine, sibling), run(tiny_engine(), sibling))


def test_one_upload_holds_every_part_aligned():
    engine = tiny_engine()
    for one in CROWD[:3]:
        engine.add(one)
    chunks = engine.scheduler.plan()
    token_ids, batch = to_device(lay_out(chunks, engine.pool), torch.device("cpu"), torch.empty(0))
    tables = [job.table.blocks.tolist() for job, _, _ in chunks]
    plain = make_batch([chunk[1:] for chunk in chunks], tables, 4)
    assert token_ids.tolist() == [x for job, a, b in chunks for x in job.table.tokens[a:b]]
    for name in ("positions", "slots", "query_starts", "context_lens"):
        part = getattr(batch, name)
        assert part.tolist() == getattr(plain, name).tolist()
        assert part.untyped_storage().data_ptr() == token_ids.untyped_storage().data_ptr()
        assert part.storage_offset() % 4 == 0
    assert [
        row[: len(x)] for row, x in zip(batch.block_tables.tolist(), tables, strict=True)
    ] == tables


def cached(engine, tokens, **settings):
    return run(engine, request(tokens, **settings))[0].deltas[0].cached_tokens


def test_the_next_turn_reuses_prompt_and_output_but_not_across_salts(new_engine):
    engine, prompt = new_engine(), list(range(10, 20))
    (first,) = run(engine, request(prompt, ignore_eos=True))
    assert first.deltas[0].cached_tokens == 0
    assert cached(engine, [*prompt, *first.tokens, 5]) == 16
    assert cached(engine, prompt, cache_salt="a") == 0
    assert cached(engine, prompt, cache_salt="a") == 8
    assert cached(engine, prompt, cache_salt="b") == 0
    assert cached(engine, prompt[:8]) == 4  # The last token must run, for its logits.


def test_a_burst_computes_its_common_prompt_once():
    results = run(tiny_engine(), *[request(range(10, 31))] * 3)
    assert [result.deltas[0].cached_tokens for result in results] == [0, 20, 20]
    assert results[0].tokens == results[1].tokens == results[2].tokens


def test_truncate_frees_what_follows_the_kept_part():
    engine, turn = tiny_engine(), request(range(10, 27), ignore_eos=True)
    run(engine, turn)
    assert engine.truncate(turn.token_ids, 9, "other") == 0
    assert engine.truncate(turn.token_ids, 9) == 4  # Two of the prompt, and two of its output.
    assert cached(engine, range(10, 27)) == 8


def test_decoding_goes_on_while_a_long_prompt_runs_in_chunks():
    engine = tiny_engine(max_num_batched_tokens=8)
    short = engine.add(request([5, 6], max_tokens=20, ignore_eos=True))
    engine.step()
    long = engine.add(request(range(10, 45)))
    steps = [[output.job for output in engine.step()] for _ in range(5)]
    assert steps == [[short]] * 4 + [[short, long]]


def test_a_better_priority_takes_the_seat_and_an_equal_one_waits():
    engine = tiny_engine(max_num_seqs=1)
    first = engine.add(request([5, 6], max_tokens=3, ignore_eos=True))
    order = [output.job for output in engine.step()]
    equal = engine.add(request([7], max_tokens=1))
    urgent = engine.add(request([8], max_tokens=2, priority=-1, ignore_eos=True))
    while engine.busy:
        order += [output.job for output in engine.step()]
    assert order == [first, urgent, urgent, first, first, equal]


def test_a_prompt_that_is_preempted_while_scored_keeps_each_score_once():
    scored = request(range(10, 40), prompt_logprobs=1, priority=1)
    engine = tiny_engine(max_num_seqs=1, max_num_batched_tokens=7)
    jobs = [engine.add(scored)]
    assert engine.step() == engine.step() == []
    jobs.append(engine.add(request([5])))
    assert_same(drain(engine, jobs)[:1], run(tiny_engine(), scored))
    assert engine.scheduler.preemptions == 1


def test_abort_frees_running_and_waiting_jobs_and_ignores_ended_ones(alone):
    engine = tiny_engine(max_num_seqs=2, max_num_batched_tokens=2)
    running, waiting = engine.add(request(range(10, 40))), engine.add(request(range(50, 70)))
    kept = engine.add(CROWD[0])
    engine.step()
    for job in (running, waiting, running):
        engine.abort(job)
    assert_same(drain(engine, [kept]), alone[:1])


def test_the_ways_to_end(new_engine):
    engine = new_engine(4)

    def ending(**sampling):
        (result,) = run(engine, request([5, 6, 7], **sampling))
        assert [delta.finish_reason for delta in result.deltas[:-1]].count(None) == len(
            result.deltas[:-1]
        )
        return result.tokens, result.deltas[-1].finish_reason, result.deltas[-1].stop_reason

    eos, nine = {2: 100.0, 9: 50.0}, {9: 100.0}
    assert ending(logit_bias=eos) == ([2], "stop", None)
    assert ending(logit_bias=eos, max_tokens=1) == ([2], "stop", None)
    assert ending(logit_bias=eos, min_tokens=2) == ([9, 9, 2], "stop", None)
    assert ending(logit_bias=eos, ignore_eos=True, max_tokens=2) == ([2, 2], "length", None)
    assert ending(logit_bias=nine, stop_token_ids=(9,), ignore_eos=True) == ([9], "stop", 9)
    assert ending(logit_bias=eos, max_tokens=0) == ([], "length", None)
    for limit in (None, 10**30):
        assert ending(logit_bias=nine, max_tokens=limit) == ([9] * 13, "length", None)


@pytest.mark.parametrize("cut", [1, 6])
def test_a_resumed_sequence_goes_on_as_if_it_had_not_moved(cut):
    sampling = {"temperature": 1.5, "seed": 3, "presence_penalty": 2.0, "ignore_eos": True}
    prompt = list(range(10, 20))
    (whole,) = run(tiny_engine(), request(prompt, max_tokens=30, **sampling))
    moved = request(
        prompt + whole.tokens[:cut], max_tokens=30 - cut, resumed_tokens=cut, **sampling
    )
    assert run(tiny_engine(), moved)[0].tokens == whole.tokens[cut:]


def test_prompt_logprobs_check_another_run():
    engine, prompt = tiny_engine(max_num_batched_tokens=5), list(range(10, 20))
    (made,) = run(engine, request(prompt, logprobs=3, temperature=1.0, seed=1, ignore_eos=True))
    (checked,) = run(engine, request(prompt + made.tokens, prompt_logprobs=3))
    first, *scores = checked.deltas[0].prompt_logprobs
    assert first is None
    assert [item.chosen.token_id for item in scores] == prompt[1:] + made.tokens
    for ours, theirs in zip(scores[-8:], made.logprobs, strict=True):
        assert ours.chosen == pytest.approx(theirs.chosen, abs=1e-4)
        assert [top.token_id for top in ours.top] == [top.token_id for top in theirs.top]


@pytest.mark.parametrize(
    ("tokens", "settings", "param"),
    [
        ([], {}, "token_ids"),
        ([5] * 16, {}, "token_ids"),
        ([5, 256], {}, "token_ids"),
        ([5], {"logit_bias": {256: 1.0}}, "logit_bias"),
        ([5], {"logit_bias": {-1: 1.0}}, "logit_bias"),
        ([5], {"logit_bias": {1: float("nan")}}, "logit_bias"),
        ([5], {"stop_token_ids": (999,)}, "stop_token_ids"),
        ([5], {"stop_token_ids": (7,) * 257}, "stop_token_ids"),
        ([5], {"temperature": float("nan")}, "temperature"),
        ([5], {"repetition_penalty": 0.0}, "repetition_penalty"),
        ([5], {"logprobs": 129}, "logprobs"),
        ([5], {"resumed_tokens": 1}, "resumed_tokens"),
        ([5], {"cache_salt": "\ud800"}, "cache_salt"),
        ([5], {"structured_outputs": StructuredOutputs(json_object=True)}, "structured_outputs"),
    ],
)
def test_a_request_that_cannot_run_is_refused_by_field(tokens, settings, param):
    engine = tiny_engine(4)
    with pytest.raises(RenderError) as caught:
        engine.add(request(tokens, **settings))
    assert caught.value.param == param
    assert not engine.busy


def test_a_cache_with_no_block_is_refused():
    with pytest.raises(SetupError, match="--kv-cache-memory-bytes"):
        tiny_engine(0, tiny_model())


BARE_HOST = """
import sys
for name in ("fastapi starlette uvicorn pydantic httpx aiohttp orjson msgspec zmq click jinja2 "
             "prometheus_client llguidance tokenizers transformers huggingface_hub").split():
    sys.modules[name] = None
import numpy as np
from render_serve.engine_worker.core.engine import Engine
from render_serve.engine_worker.core.loading import open_kernels
from render_serve.engine_worker.models.loader import random_model
from render_serve.engine_worker.engine_options import EngineOptions
from render_serve.protocol.engine import TokenRequest
from render_serve.protocol.engine import SamplingParams
options = EngineOptions(kernels="torch", kv_cache_memory_bytes=1 << 20)
engine = Engine(random_model(%r, open_kernels(options)), options)
engine.add(TokenRequest(request_id="", token_ids=np.ones(3, np.uint32), sampling=SamplingParams()))
print(len(engine.step()[0].result.token_ids))
"""


def test_the_core_runs_without_any_web_library():
    command = [sys.executable, "-c", BARE_HOST % tiny_config()]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "1\n", done.stderr
