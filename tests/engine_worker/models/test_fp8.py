"""FP8 checkpoints in each published form, and conversion, against transformers."""

import json
import logging
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize

from render_serve.engine_worker.models.config import parse_config
from render_serve.engine_worker.models.loader import load_model, random_model
from render_serve.engine_worker.models.matrices import quantize
from render_serve.kernels.reference import TorchKernels
from render_serve.kernels.select import select_kernels
from render_serve.protocol.errors import SetupError
from tests.support import tiny_idefics3
from tests.support.checkpoints import tiny_config, write_checkpoint
from tests.support.data import GRANITE, ROOT, SMOL, model_folder
from tests.support.forward import prompt_logits
from tests.support.peer_models import (
    PROMPT,
    check,
    our_logits,
    real_prompt,
    their_logits,
    their_model,
)
from tests.support.stock_servers import vllm_program

E4M3 = torch.float8_e4m3fn
WHOLE = 1 << 20
QUERY = "model.layers.0.self_attn.q_proj.weight"
MATRICES = ("_proj.weight", "_proj", "_linear.weight", ".w1.weight", ".w2.weight", ".w3.weight")


class Counting(TorchKernels):
    """Notes whether each product is 8-bit."""

    def __init__(self):
        super().__init__(torch.device("cpu"), torch.float32)
        self.narrow = []

    def pack_linear(self, weight, bias=None):
        layer = super().pack_linear(weight, bias)
        self.narrow.append(layer.weight.dtype == E4M3)
        return layer

    def stack_experts(self, count, read):
        experts = super().stack_experts(count, read)
        self.narrow.append(experts.gate_up.dtype == experts.down.dtype == E4M3)
        return experts


def narrow_products(folder, **flags):
    return load_model(folder, Counting(), **flags).kernels.narrow


def compressed(*schemes, **settings):
    base = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "channel"}
    groups = {f"group_{i}": {"weights": base | scheme} for i, scheme in enumerate(schemes)}
    names = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    return names | {"config_groups": groups} | settings


def blocks(*size):
    return {"strategy": "block", "block_structure": list(size)}


def round_blocks(weight, block, dtype):
    """The bytes, their grid of scales, and the numbers that they stand for."""
    *_, rows, columns = weight.shape
    height, width = min(block[0], rows), min(block[1], columns)
    top = torch.nn.functional.max_pool2d(weight.abs()[None], (height, width), ceil_mode=True)[0]
    grid = (top / 448).to(dtype)
    each = grid.float().repeat_interleave(height, -2).repeat_interleave(width, -1)
    each = each[..., :rows, :columns]
    values = (weight / each).clamp(-448, 448).to(E4M3)
    return values, grid, values.float() * each


def publish(source, settings, block, suffix="_scale", reshape=lambda x: x, dtype=torch.float32):
    """An FP8 copy of `source`, whose own weights become the numbers that the copy stands for.

    `block` is a size, or gives one for each tensor's name, and `None` to leave it plain.
    """
    tensors, stored = load_file(source / "model.safetensors"), {}
    for name, weight in tensors.items():
        size = block(name) if callable(block) else block if name.endswith(MATRICES) else None
        stored[name] = weight
        if size:
            stored[name], grid, tensors[name] = round_blocks(weight, size, dtype)
            stored[name + suffix] = reshape(grid).contiguous()
    (target := source / "fp8").mkdir()
    save_file(stored, target / "model.safetensors")
    save_file({k: x.clone() for k, x in tensors.items()}, source / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    (target / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return target


def rewrite(folder, changes):
    tensors = load_file(folder / "model.safetensors") | changes
    kept = {name: x.clone() for name, x in tensors.items() if x is not None}
    save_file(kept, folder / "model.safetensors")


FORMS = {
    "fp8-tensor": ({"quant_method": "fp8"}, (WHOLE, WHOLE), "_scale", torch.squeeze),
    "fp8-block": ({"quant_method": "fp8", "weight_block_size": [24, 64]}, (24, 64), "_scale_inv"),
    "fbgemm": ({"quant_method": "fbgemm_fp8"}, (1, WHOLE)),
    "channel": (compressed({}), (1, WHOLE), "_scale", lambda x: x[..., 0], torch.bfloat16),
    "block": (compressed(blocks(32, 32)), (32, 32), "_scale", lambda x: x, torch.float16),
    "group": (compressed({"strategy": "group", "group_size": 32}), (1, 32)),
    "modelopt": (
        {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"},
        (128, 128),
        "_scale",
        lambda x: x[..., None, :, None],
    ),
}
LAYOUTS = {"dense": "qwen2", "apart": "qwen3_moe", "stacked": "granitemoe"}
QUICK = [("fp8-tensor", "stacked"), ("fp8-block", "apart"), ("channel", "dense")]


@pytest.mark.parametrize(
    ("form", "layout"),
    [
        pytest.param(form, layout, marks=() if (form, layout) in QUICK else pytest.mark.slow)
        for form in FORMS
        for layout in LAYOUTS
    ],
)
def test_a_checkpoint_gives_the_logits_of_its_expanded_weights(form, layout, tmp_path):
    sizes = {"intermediate_size": 160, "moe_intermediate_size": 160}
    config = tiny_config(LAYOUTS[layout], **sizes)
    their_model(config).save_pretrained(tmp_path)
    folder = publish(tmp_path, *FORMS[form])
    check(folder, their_logits(AutoModelForCausalLM.from_pretrained(tmp_path)))
    assert sum(narrow_products(folder)) == (8 if layout == "dense" else 6)


def test_plain_and_8_bit_tensors_and_kinds_of_scales_may_mix(tmp_path):
    sizes = {
        "0.self_attn.q_proj": (16, 32),  # One product, with three kinds of scales.
        "0.self_attn.k_proj": (WHOLE, WHOLE),
        "0.self_attn.v_proj": (1, WHOLE),
        "0.mlp.up_proj": (1, WHOLE),  # Its gate is plain.
        "1.mlp.down_proj": (16, 64),
        "lm_head": (1, WHOLE),
    }

    def size(name):
        return sizes.get(name.removeprefix("model.layers.").removesuffix(".weight"))

    settings = compressed(blocks(16, 32), blocks(16, 64), {})
    folder = publish(write_checkpoint(tmp_path), settings, size)
    check(folder, our_logits(tmp_path, "torch"))
    assert sum(narrow_products(folder)) == sum(narrow_products(folder, quantization="fp8")) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"weight_block_size": (32, 32)}),
        ("llama", {"weight_block_size": None}),
        ("llama", {"weight_block_size": (32, 32), "scale_fmt": "ue8m0"}),
        ("qwen3_moe", {"weight_block_size": (32, 32)}),
    ],
)
def test_a_checkpoint_that_transformers_writes_and_reads(model_type, settings, tmp_path):
    model, config = their_model(tiny_config(model_type)), FineGrainedFP8Config(**settings)
    model.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    chosen = {name: x for name, x in tensors.items() if name.endswith(MATRICES)}
    rewrite(tmp_path, Fp8Quantize(SimpleNamespace(quantization_config=config)).convert(chosen))
    model.config.quantization_config = config
    model.config.save_pretrained(tmp_path)
    assert sum(narrow_products(tmp_path)) >= 6
    check(tmp_path, their_logits(AutoModelForCausalLM.from_pretrained(tmp_path)))


def test_scales_for_activations_and_the_cache_are_left_with_a_note(tmp_path, caplog):
    folder = publish(write_checkpoint(tmp_path), *FORMS["fp8-tensor"])
    names = ("q_proj.input_scale", "kv_scale", "k_scale", "v_proj.v_scale")
    rewrite(folder, {f"model.layers.0.self_attn.{name}": torch.tensor(0.1) for name in names})
    with caplog.at_level(logging.INFO):
        check(folder, our_logits(tmp_path, "torch"))
    assert "The 4 scales for activations and the KV cache are not used" in caplog.text


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "gptq"}, "gptq"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "fp4"),
        ({"quant_method": "fp8", "weight_block_size": [16, 16]}, r"\[16, 16\]"),
        ({"quant_method": "fp8", "weight_block_size": 128}, "blocks of 128"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "NVFP4"),
        (compressed({"type": "int"}), "int8"),
        (compressed({}, {"num_bits": 4}), "float4"),
        (compressed({"symmetric": False}), "asymmetric"),
        (compressed({"strategy": "tensor_group"}), "tensor_group"),
        (compressed({}, format="dense"), "format dense"),
        (compressed({}, sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24"),
        (compressed({}, transform_config={"config_groups": {}}), "transform_config"),
        (compressed(config_groups=["FP8"]), "needs an object"),
        ("fp8", "needs an object"),
    ],
)
def test_refused_before_the_download(settings, named):
    with pytest.raises(SetupError, match=named):
        parse_config(tiny_config(quantization_config=settings))
    with pytest.raises(SetupError, match=named):
        parse_config({"model_type": "idefics3", "quantization_config": settings})


def filled(byte):
    values = torch.zeros((64, 64), dtype=torch.uint8)
    values[40, 3] = byte
    return values.view(E4M3)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({QUERY: filled(0x7F)}, "q_proj.weight holds NaN"),
        ({QUERY: filled(0xFF)}, "q_proj.weight holds NaN"),
        ({QUERY: filled(1).view(torch.int8)}, "stored as torch.int8"),
        ({QUERY: filled(1).view(torch.float8_e5m2)}, "e5m2"),
        ({QUERY: filled(1).view(torch.float8_e4m3fnuz)}, "(?i)fnuz"),
        ({QUERY: torch.ones(64, 64)}, "weight_scale, which has no place"),
        ({f"{QUERY}_scale": None}, "lack the tensor .*weight_scale"),
        ({f"{QUERY}_scale": torch.tensor(torch.inf)}, "scales of .* hold NaN or infinity"),
        ({f"{QUERY}_scale": torch.ones(2, 2)}, r"scales of the shape \(2, 2\)"),
        ({f"{QUERY}_scale": torch.ones(1, 64)}, r"scales of the shape \(1, 64\)"),
        ({f"{QUERY}_zero_point": torch.ones(1)}, "weight_zero_point"),
        ({"model.layers.0.mlp.experts.2.up_proj.weight": torch.ones(32, 64)}, "expert 2 of"),
    ],
)
def test_refused_tensors(changes, named, tmp_path):
    folder = publish(write_checkpoint(tmp_path, "qwen3_moe"), *FORMS["fp8-tensor"])
    rewrite(folder, changes)
    with pytest.raises(SetupError, match=named):
        narrow_products(folder)


@pytest.mark.parametrize("group", [0, 32, 128])
def test_conversion_rounds_to_the_nearest_value(group):
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn((700, 200), generator=generator) * torch.logspace(-6, 3, 700)[:, None]
    weight[5] = 0
    ours = quantize("", weight, group).expand()
    *_, expected = round_blocks(weight, (1, group or WHOLE), torch.float32)
    assert not ours[5].any()
    # A tie may go either way.
    torch.testing.assert_close(
        (ours - weight).abs() / weight.abs().amax(1, True),
        (expected - weight).abs() / weight.abs().amax(1, True),
        equal_nan=True,
    )


@pytest.mark.parametrize(
    "model_type",
    ["llama", *(pytest.param(x, marks=pytest.mark.slow) for x in ("granitemoe", "mixtral"))],
)
def test_the_flag_converts_projections_and_experts_only(model_type, tmp_path):
    model = their_model(tiny_config(model_type))
    model.save_pretrained(tmp_path)
    for name, parameter in model.named_parameters():
        if name.endswith(MATRICES):
            rows = parameter.data.flatten(0, -2)
            rows.copy_(quantize(name, rows).expand())
    check(tmp_path, their_logits(model), quantization="fp8")


def test_a_vision_models_tower_stays_plain():
    assert sum(narrow_products(tiny_idefics3.tiny_folder(), quantization="fp8")) == 8


def test_a_weight_that_is_not_finite_is_not_converted(tmp_path):
    rewrite(write_checkpoint(tmp_path), {QUERY: filled(0x7F).float()})
    with pytest.raises(SetupError, match=r"q_proj\.weight holds NaN or infinity"):
        narrow_products(tmp_path, quantization="fp8")


def test_one_seed_gives_one_8_bit_model_in_any_type():
    models = [
        random_model(tiny_config(), select_kernels("torch", "cpu", dtype), fp8_group=32)
        for dtype in (torch.float32, torch.float16)
    ]
    torch.testing.assert_close(*(prompt_logits(x, [PROMPT]) for x in models), atol=0.02, rtol=0)


@pytest.mark.slow
def test_real_weights_that_compressed_tensors_writes(tmp_path):
    source, schemes = model_folder(SMOL, weights=True), ("FP8", "FP8_DYNAMIC", "FP8_BLOCK")
    python, script = Path(vllm_program()).with_name("python"), "tests/support/compress_weights.py"
    subprocess.run([python, "-P", ROOT / script, source, tmp_path, *schemes], check=True)
    prompt = real_prompt(source)
    for scheme in schemes:
        theirs = AutoModelForCausalLM.from_pretrained(tmp_path / f"{scheme}-expanded")
        ours = our_logits(tmp_path / scheme, prompt=prompt)
        torch.testing.assert_close(ours, their_logits(theirs, prompt), atol=2e-3, rtol=0)
        assert sum(narrow_products(tmp_path / scheme)) == 30 * 4 - 1


@pytest.mark.slow
@pytest.mark.parametrize("name", [SMOL, GRANITE])
def test_converted_real_weights_stay_close_to_bfloat16(name):
    folder = model_folder(name, weights=True)
    settings = {"dtype": torch.bfloat16, "prompt": real_prompt(folder)}
    p, q = (our_logits(folder, quantization=x, **settings).log_softmax(1) for x in (None, "fp8"))
    assert 0 < (p.exp() * (p - q)).sum(1).mean() < 0.04


def peak_bytes_of_loading(folder):
    script = """
import sys, torch
from render_serve.engine_worker.models.loader import load_model
from render_serve.kernels.select import select_kernels
def peak():
    return next(int(line.split()[1]) for line in open("/proc/self/status") if "VmHWM" in line)
kernels = select_kernels("auto", "cpu", torch.bfloat16)
before = peak()
load_model(sys.argv[1], kernels, 512, quantization="fp8")
print(peak() - before)
"""
    return int(subprocess.check_output([sys.executable, "-c", script, folder], cwd=ROOT)) << 10


@pytest.mark.slow
def test_converting_halves_the_peak_memory():
    folder = model_folder(GRANITE, weights=True)
    assert 0.5 < peak_bytes_of_loading(folder) / (folder / "model.safetensors").stat().st_size < 0.6


@pytest.mark.slow
def test_a_large_8_bit_matrix_is_not_expanded_through_float32(tmp_path):
    rows, name = 1 << 20, "model.embed_tokens.weight"
    write_checkpoint(tmp_path, tie_word_embeddings=True)
    values = torch.zeros((rows, 64), dtype=torch.float8_e4m3fn)
    rewrite(tmp_path, {name: values, f"{name}_scale": torch.ones(1)})
    storage = {"quant_method": "fp8"}
    config = tiny_config(vocab_size=rows, tie_word_embeddings=True, quantization_config=storage)
    (tmp_path / "config.json").write_text(json.dumps(config))
    # The file takes 1 byte a weight, and bfloat16 takes 2 before packing and 2 after.
    assert peak_bytes_of_loading(tmp_path) < 7 * values.numel()
