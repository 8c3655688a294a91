import json
from itertools import count

import pytest
import torch
from click.testing import CliRunner

from render_serve.bench.throughput import measure
from render_serve.bench.throughput_options import ThroughputOptions
from render_serve.cli.main import root
from render_serve.engine_worker.core.engine import Engine
from render_serve.engine_worker.engine_options import EngineOptions
from render_serve.engine_worker.models.loader import random_model
from render_serve.kernels.reference import TorchKernels
from render_serve.protocol.errors import SetupError
from tests.support.checkpoints import tiny_config, write_checkpoint


def bench(*arguments):
    result = CliRunner().invoke(root, ["bench", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture
def engine():
    model = random_model(tiny_config(), TorchKernels(torch.device("cpu"), torch.float32))
    return Engine(model, EngineOptions(kv_cache_memory_bytes=1 << 20, max_num_batched_tokens=20))


def test_prompts_take_the_adapters_in_turn():
    kernels = TorchKernels(torch.device("cpu"), torch.float32)
    model = random_model(tiny_config(), kernels, adapters={"a": 2, "b": 2})
    engine = Engine(model, EngineOptions(kv_cache_memory_bytes=1 << 20))
    measure(engine, ThroughputOptions(num_prompts=3, input_len=16, output_len=1), None, 0)
    assert [block.adapter for block in engine.pool.cached()] == ["a", "b", "a"]


@pytest.mark.parametrize(
    ("seats", "length", "seconds", "rates"),
    [(2, 10, 5, (20, 2)), (1, 10, 10, (10, 1)), (1, 30, 12, (15, 1))],
)
def test_rates_count_each_token_in_its_own_phase(engine, seats, length, seconds, rates):
    engine.scheduler.max_num_seqs = seats
    options = ThroughputOptions(num_prompts=2, input_len=length, output_len=5)
    steps, step = count(1), engine.step
    now = [0]

    def one_second_step():
        now[0] = next(steps)
        return step()

    engine.step = one_second_step
    run = measure(engine, options, None, seed=0, clock=lambda: now[0])
    assert (run.prompt_tokens, run.output_tokens, run.seconds) == (2 * length, 10, seconds)
    assert (run.prefill_tokens_per_second, run.decode_tokens_per_second) == rates


def test_a_workload_that_cannot_fit_is_refused(engine):
    with pytest.raises(SetupError, match="--input-len"):
        measure(engine, ThroughputOptions(input_len=2048), None, seed=0)


def test_throughput_command_switches_text_on_and_off(tmp_path):
    folder = write_checkpoint(tmp_path, tokenizer=True)
    command = ("throughput", folder, "--num-prompts=2", "--input-len=8", "--rounds=1")
    command += ("--kv-cache-memory-bytes=1MiB",)
    bare = json.loads(bench(*command, "--output-len=3", "--json"))
    text = json.loads(bench(*command, "--output-len=3", "--json", "--tokenize", "--detokenize"))
    assert bare["output_tokens"] == text["output_tokens"] == 6
    for key in ("tokenize_seconds", "detokenize_seconds", "output_characters"):
        assert bare[key] == 0 < text[key]
    table = bench(*command, "--output-len=1", "--quantization=fp8")
    assert ("with FP8 weights" in table, bare["fp8"]) == (True, False)
    assert "16 tokens in and 2 out" in table
    assert "decode" not in table


@pytest.mark.parametrize(("model_type", "layer"), [("llama", "mlp"), ("gpt_oss", "experts")])
def test_kernels_command_follows_the_model(model_type, layer, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(tiny_config(model_type)))
    command = ("kernels", tmp_path, "--context-len=20", "--duration=0.001")
    rows = {row["kernel"]: row for row in map(json.loads, bench(*command, "--json").splitlines())}
    assert {f"{layer}, batch 16", f"{layer}, batch 1, FP8", "decode attention, 16 x 20"} < set(rows)
    qkv = rows["qkv, batch 16"]
    assert qkv["gigaflops"] * qkv["microseconds"] * 1e3 == pytest.approx(2 * 16 * 64 * 128)
    fp8 = rows["qkv, batch 16, FP8"]
    assert fp8["gigabytes_per_second"] * fp8["microseconds"] * 1e3 == pytest.approx(64 * 128)
    assert len(bench(*command).splitlines()) == len(rows) + 2
