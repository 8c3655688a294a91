"""Writes FP8 checkpoints with compressed-tensors. It runs under vLLM's Python, which has that.

    python compress_weights.py SOURCE TARGET SCHEME...

TARGET/SCHEME is the checkpoint, and TARGET/SCHEME-expanded what the library makes of it again.
"""

import sys
from pathlib import Path

import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

IGNORED = ["lm_head", r"re:.*layers\.1\.mlp\.down_proj"]
KV_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}


def calibrate(module):
    args, weight = module.quantization_scheme.weights, module.weight.abs()
    height, width = args.block_structure or {
        "tensor": weight.shape,
        "channel": (1, weight.shape[1]),
        "group": (1, args.group_size),
    }.get(args.strategy)
    top = torch.nn.functional.max_pool2d(weight[None], (height, width), ceil_mode=True)[0]
    scale, _ = calculate_qparams(-top, top, args)
    module.weight_scale.copy_(scale.reshape(module.weight_scale.shape))


@torch.no_grad()
def write(source, target, scheme):
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    config = QuantizationConfig(
        config_groups={scheme: ["Linear"]},
        ignore=IGNORED,
        kv_cache_scheme=KV_CACHE if scheme == "FP8" else None,
    )
    apply_quantization_config(model, config)
    chosen = {name: x for name, x in model.named_modules() if hasattr(x, "weight_scale")}
    for module in chosen.values():
        calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(target / scheme)
    compressor.update_config(target / scheme)

    expanded = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    stored = load_file(target / scheme / "model.safetensors")
    for name, module in chosen.items():
        values, scale = stored[f"{name}.weight"], stored[f"{name}.weight_scale"]
        weight = dequantize(values, scale, args=module.quantization_scheme.weights)
        expanded.get_submodule(name).weight.copy_(weight)
    expanded.save_pretrained(target / f"{scheme}-expanded")


if __name__ == "__main__":
    for one in sys.argv[3:]:
        write(sys.argv[1], Path(sys.argv[2]), one)
