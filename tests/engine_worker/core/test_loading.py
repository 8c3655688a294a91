import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from render_serve.engine_worker.core import loading, sizing
from render_serve.engine_worker.core.loading import load_engine, weights_identity
from render_serve.engine_worker.engine_options import EngineOptions
from render_serve.protocol.errors import SetupError
from tests.support.checkpoints import write_checkpoint
from tests.support.engines import tiny_model

BLOCK = 2 * 2 * 2 * 16 * 16 * 4  # Keys and values, layers, heads, size, tokens, bytes.


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path / "model")


def options(**values):
    return EngineOptions(**{"dtype": "float32", "kernels": "torch"} | values)


def test_the_context_is_cut_to_the_cache_with_a_warning(folder, caplog):
    assert load_engine(folder, options(kv_cache_memory_bytes=3 * BLOCK + 5)).max_model_len == 48
    assert "cut from 2048 to 48" in caplog.text
    assert load_engine(folder, options(kv_cache_memory_bytes=3 * BLOCK), 20).max_model_len == 20


def test_the_log_gives_the_real_size_of_a_cache_that_slides(tmp_path, caplog):
    caplog.set_level("INFO")
    load_engine(write_checkpoint(tmp_path, "mistral"), options(kv_cache_memory_bytes=2 << 20))
    assert f"holds {(2 << 20) // BLOCK * 16} tokens in 2 MiB" in caplog.text


@pytest.mark.parametrize(
    ("values", "limit", "message"),
    [
        ({"kv_cache_memory_bytes": BLOCK}, 17, "the KV cache holds 16 tokens"),
        ({}, 4096, "the model's context holds 2048 tokens"),
        ({"device": "cpu", "kv_cache_memory_bytes": 1 << 50}, None, r"has \d+ MiB of memory"),
        ({"device": "tpu"}, None, "--device must be"),
        ({"device": "cuda:99"}, None, "--device cuda:99"),
        ({"device": "cpu", "kernels": "triton"}, None, "--kernels triton"),
    ],
)
def test_settings_that_cannot_work_are_refused(folder, values, limit, message):
    with pytest.raises(SetupError, match=message):
        load_engine(folder, options(**values), limit)


def failing(error):
    def fail(*args, **named):
        raise error

    return fail


@pytest.mark.parametrize(
    ("stage", "error", "message"),
    [
        ("load_model", torch.OutOfMemoryError(), "the weights do not fit.*--dtype bfloat16"),
        ("Engine", RuntimeError("CUDA error: out of memory"), "lower --kv-cache-memory-bytes"),
        ("Engine", RuntimeError("CUBLAS_STATUS_ALLOC_FAILED"), "the KV cache and a step do not"),
    ],
)
def test_a_lack_of_memory_names_the_flag(folder, monkeypatch, stage, error, message):
    monkeypatch.setattr(loading, stage, failing(error))
    with pytest.raises(SetupError, match=message):
        load_engine(folder, options())


def test_an_illegal_access_is_not_taken_for_a_lack_of_memory(folder, monkeypatch):
    error = RuntimeError("CUDA error: an illegal memory access was encountered")
    monkeypatch.setattr(loading, "Engine", failing(error))
    with pytest.raises(RuntimeError) as caught:
        load_engine(folder, options())
    assert caught.value is error


@pytest.mark.parametrize("name", ["memory.max", "memory/memory.limit_in_bytes"])
def test_the_default_cache_leaves_room_in_a_small_container(tmp_path, monkeypatch, name):
    whole = sizing.host_memory(tmp_path)
    (tmp_path / "memory").mkdir()
    (tmp_path / name).write_text("max\n")
    assert sizing.host_memory(tmp_path) == whole
    (tmp_path / name).write_text(f"{40 * BLOCK}\n")
    monkeypatch.setattr(sizing, "host_memory", partial(sizing.host_memory, tmp_path))
    assert sizing.size_cache(tiny_model(), EngineOptions(), tokens=1, seqs=1).blocks == 10


def test_weights_identity_follows_content_and_dtype_but_not_place(folder, tmp_path):
    copy, identity = (
        shutil.copytree(folder, tmp_path / "copy"),
        weights_identity(folder, torch.half),
    )
    assert weights_identity(copy, torch.half) == identity
    assert weights_identity(copy, torch.float32) != identity
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.1.self_attn.v_proj.weight"] += 0.01
    save_file(tensors, copy / "model.safetensors", {"format": "pt"})
    assert weights_identity(copy, torch.half) != identity


@pytest.mark.parametrize(("free", "usable"), [(64, 72 - 16), (30, 30)])
def test_a_gpus_cache_gets_what_is_left_of_its_share(monkeypatch, free, usable):
    """With made-up readings of an 80 GiB card that holds 16 GiB of weights."""
    readings = {
        "mem_get_info": (free << 30, 80 << 30),
        "memory_allocated": 16 << 30,
        "memory_reserved": 16 << 30,
        "max_memory_allocated": 18 << 30,
        **dict.fromkeys(["empty_cache", "reset_peak_memory_stats", "synchronize"]),
    }
    for name, value in readings.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    room = sizing.gpu_room(tiny_model(), EngineOptions(), tokens=37, seqs=4)
    assert room / (1 << 30) == pytest.approx(usable - 2 - 1, abs=0.001)


def test_weights_identity_tells_whether_they_were_converted(folder):
    def identities():
        return [weights_identity(folder, torch.half, flag) for flag in (None, "fp8")]

    plain, converted = identities()
    assert plain.endswith("-float16")
    assert converted == f"{plain}-fp8"
    write_checkpoint(folder, quantization_config={"quant_method": "fp8"})
    assert len(set(identities())) == 1
