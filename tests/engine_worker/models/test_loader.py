"""Whatever cannot be computed exactly is refused, with its name."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from render_serve.engine_worker.models.config import parse_config
from render_serve.engine_worker.models.loader import load_config, load_model
from render_serve.kernels.reference import TorchKernels
from render_serve.protocol.errors import SetupError
from tests.support.checkpoints import tiny_config, write_checkpoint
from tests.support.data import GRANITE, ROOT, model_folder

KERNELS = TorchKernels(torch.device("cpu"), torch.float32)
NORM = "model.norm.weight"


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"architectures": ["Gemma3ForCausalLM"]}, "Gemma3ForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"architectures": None, "model_type": "mamba"}, "mamba"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantisation awq"),
        ({"quantization_config": {"quant_method": "mxfp4"}}, "quantisation mxfp4"),
        ({"quantization": {"bits": 4}}, "MLX"),
        ({"hidden_act": "gelu"}, "hidden_act gelu"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "RoPE scaling longrope"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "RoPE scaling dynamic"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor"),
        ({"rope_scaling": "yarn"}, "RoPE settings"),
        ({"rope_theta": 0}, "RoPE settings"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 1.0}}}, "differ by layer"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"layer_types": ["full_attention", "mamba"]}, "layer type mamba"),
        ({"layer_types": ["full_attention"]}, "layer_types"),
        ({"layer_types": 2}, "layer_types"),
        ({"hidden_size": None}, "hidden_size"),
        ({"vocab_size": "many"}, "vocab_size"),
        ({"rms_norm_eps": -1}, "rms_norm_eps"),
        ({"num_key_value_heads": 3}, "3 KV heads"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
    ],
)
def test_refused_settings(settings, named):
    with pytest.raises(SetupError, match=named):
        parse_config(tiny_config() | settings)


def test_end_tokens_come_from_both_files(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(tiny_config(eos_token_id=2)))
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7, 2, 0]}')
    assert load_config(tmp_path).eos_token_ids == (2, 7, 0)


def test_context_length(tmp_path):
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
    assert parse_config(tiny_config("qwen2", rope_scaling=yarn)).max_model_len == 8192
    folder = write_checkpoint(tmp_path)
    assert [load_model(folder, KERNELS, n).config.max_model_len for n in (9, 9999)] == [9, 2048]


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({NORM: None}, f"lack the tensor {NORM}"),
        ({NORM: torch.ones(3)}, r"shape \(3,\), but config.json implies \(64,\)"),
        ({NORM: torch.ones(64).to(torch.float8_e4m3fn)}, "float8_e4m3fn"),
        ({"model.layers.0.self_attn.q_proj.bias": torch.ones(64)}, "q_proj.bias, which has no"),
    ],
)
def test_refused_tensors(changes, named, tmp_path):
    path = write_checkpoint(tmp_path) / "model.safetensors"
    tensors = load_file(path) | changes
    save_file({name: x.clone() for name, x in tensors.items() if x is not None}, path)
    with pytest.raises(SetupError, match=named):
        load_model(tmp_path, KERNELS)


def test_broken_and_missing_files(tmp_path):
    def refused(named):
        with pytest.raises(SetupError, match=named):
            load_model(tmp_path, KERNELS)

    refused(r"cannot read .*config\.json")
    path = write_checkpoint(tmp_path) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    refused(r"cannot read the weights in .*model\.safetensors")
    path.unlink()
    refused(r"no model\*\.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "gone"}}')
    refused("gone")


@pytest.mark.slow
def test_peak_memory_is_the_weights_and_the_cache_and_one_gigabyte():
    folder, cache = model_folder(GRANITE, weights=True), 96 << 20
    script = (
        "import sys; from render_serve.cli.main import root; root(standalone_mode=False);"
        "print(*(line.split()[1] for line in open('/proc/self/status') if 'VmHWM' in line))"
    )
    workload = ["--num-prompts=4", "--input-len=256", "--output-len=2", "--rounds=1"]
    command = ["bench", "throughput", folder, f"--kv-cache-memory-bytes={cache}", *workload]
    output = subprocess.check_output([sys.executable, "-c", script, *command], cwd=ROOT)
    weights = (folder / "model.safetensors").stat().st_size
    assert weights < int(output.split()[-1]) << 10 < weights + cache + 10**9
