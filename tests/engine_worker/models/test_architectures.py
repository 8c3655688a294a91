"""Logits against transformers, on checkpoints that transformers itself writes."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from render_serve.engine_worker.models.matrices import quantize
from tests.support.checkpoints import TINY, tiny_config, write_checkpoint
from tests.support.data import GRANITE, SMOL, model_folder
from tests.support.peer_models import check, our_logits, real_prompt, their_logits, their_model

LATE_WINDOW = {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}
YARN = {"factor": 4.0, "original_max_position_embeddings": 512}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
VARIANTS = {
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "tied-odd": ("llama", {"tie_word_embeddings": True, "head_dim": 10, "intermediate_size": 37}),
    "no-window": ("mistral", {"sliding_window": None}),
    "mixtral-window": ("mixtral", {"sliding_window": 5}),
    "qwen2-window": ("qwen2", LATE_WINDOW),
    "qwen2-window-off": ("qwen2", LATE_WINDOW | {"use_sliding_window": False}),
    "qwen3-window": ("qwen3", LATE_WINDOW | {"attention_bias": True}),
    "qwen3_moe-window": ("qwen3_moe", LATE_WINDOW | {"norm_topk_prob": True}),
    "qwen3_moe-dense": ("qwen3_moe", {"mlp_only_layers": [1]}),
    "qwen3_moe-step": ("qwen3_moe", {"decoder_sparse_step": 2}),
    "theta": ("llama", {"rope_theta": 50}),
    "linear": ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0}}),
    "llama3": (
        "llama",
        {"rope_scaling": {"rope_type": "llama3", "original_max_position_embeddings": 64} | LLAMA3},
    ),
    "yarn": ("qwen2", {"rope_theta": 1000.0, "rope_scaling": {"type": "yarn"} | YARN}),
    "yarn-mscale": (
        "llama",
        {"rope_scaling": {"type": "yarn", "mscale": 1.5, "mscale_all_dim": 0.5} | YARN},
    ),
    "yarn-tuned": (
        "llama",
        {"rope_scaling": {"type": "yarn", "attention_factor": 1.3, "beta_fast": 8.0} | YARN},
    ),
}
CASES = {name: (name, {}) for name in TINY} | VARIANTS


@pytest.mark.parametrize("case", CASES)
def test_sharded_checkpoint_with_new_and_old_config(case, tmp_path):
    model_type, settings = CASES[case]
    config = tiny_config(model_type, **settings)
    model = their_model(config)
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert "rope_parameters" in json.loads((tmp_path / "config.json").read_text())
    expected = their_logits(model)
    check(tmp_path, expected)
    (tmp_path / "config.json").write_text(json.dumps(config))
    check(tmp_path, expected)


@pytest.mark.parametrize("model_type", ["granitemoe", "mixtral", "qwen3_moe"])
def test_experts_stacked_as_transformers_holds_them(model_type, tmp_path):
    model = their_model(tiny_config(model_type))
    model.save_pretrained(tmp_path, save_original_format=False)
    assert any(name.endswith("gate_up_proj") for name in load_file(tmp_path / "model.safetensors"))
    check(tmp_path, their_logits(model))


def test_mxfp4(tmp_path):
    model = their_model(tiny_config("gpt_oss"))
    model.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for name, parameter in model.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, columns, rows = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 125, blocks.shape[:-1], dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            parameter.data.copy_(convert_moe_packed_tensors(blocks, scales))
    save_file({name: x.clone() for name, x in tensors.items()}, tmp_path / "model.safetensors")
    config = tiny_config("gpt_oss", quantization_config={"quant_method": "mxfp4"})
    (tmp_path / "config.json").write_text(json.dumps(config))
    check(tmp_path, their_logits(model))
    # FP8 holds every MXFP4 value, so converting rounds only the attention.
    for name, parameter in model.named_parameters():
        if name.endswith("_proj.weight"):
            parameter.data.copy_(quantize(name, parameter.data).expand())
    check(tmp_path, their_logits(model), quantization="fp8")


def test_our_test_checkpoints_are_real_ones(tmp_path):
    folder = write_checkpoint(tmp_path, "qwen3_moe")
    check(folder, their_logits(AutoModelForCausalLM.from_pretrained(folder)))


@pytest.mark.parametrize("name", [SMOL, pytest.param(GRANITE, marks=pytest.mark.slow)])
def test_real_weights(name):
    folder = model_folder(name, weights=True)
    prompt = real_prompt(folder)

    def theirs(dtype):
        return their_logits(AutoModelForCausalLM.from_pretrained(folder, dtype=dtype), prompt)

    exact = theirs(torch.float32)
    torch.testing.assert_close(our_logits(folder, prompt=prompt), exact, atol=2e-3, rtol=0)
    our_error = (our_logits(folder, dtype=torch.bfloat16, prompt=prompt) - exact).abs().mean()
    assert our_error < (theirs(torch.bfloat16) - exact).abs().mean()
