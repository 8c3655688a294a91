"""Random LoRA adapters in PEFT's format, strong enough to change what a model says."""

import json

import numpy as np
from safetensors.numpy import save_file

RANK = 8


def write_adapter(folder, model_folder, seed):
    """For a model with Llama's layers."""
    config, rng = (
        json.loads((model_folder / "config.json").read_text()),
        np.random.default_rng(seed),
    )
    width, weights = config["hidden_size"], {}
    for layer in range(config["num_hidden_layers"]):
        name = f"base_model.model.model.layers.{layer}.self_attn.o_proj"
        weights[f"{name}.lora_A.weight"] = rng.normal(0, 0.2, (RANK, width)).astype(np.float32)
        weights[f"{name}.lora_B.weight"] = rng.normal(0, 0.2, (width, RANK)).astype(np.float32)
    folder.mkdir(parents=True)
    save_file(weights, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return folder
