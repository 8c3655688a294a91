"""Tiny random checkpoints, written in milliseconds and without transformers."""

import json
import shutil

import torch
from safetensors.torch import save_file

from render_serve.engine_worker.models.config import parse_config
from render_serve.engine_worker.models.model import Model
from render_serve.engine_worker.models.weights import RandomWeights
from render_serve.kernels.reference import TorchKernels

_BASE = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_MOE = {"num_local_experts": 4, "num_experts_per_tok": 2}
_GRANITE = {
    "attention_multiplier": 0.2,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.5,
    "logits_scaling": 2.0,
    "tie_word_embeddings": True,
}
TINY = {
    "llama": ("LlamaForCausalLM", {}),
    "mistral": ("MistralForCausalLM", {"sliding_window": 9}),
    "qwen2": ("Qwen2ForCausalLM", {}),
    "qwen3": ("Qwen3ForCausalLM", {"head_dim": 32}),
    "granite": ("GraniteForCausalLM", _GRANITE),
    "granitemoe": ("GraniteMoeForCausalLM", _MOE | _GRANITE),
    "mixtral": ("MixtralForCausalLM", _MOE),
    "qwen3_moe": (
        "Qwen3MoeForCausalLM",
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    ),
    "gpt_oss": ("GptOssForCausalLM", _MOE | {"sliding_window": 9, "swiglu_limit": 1.5}),
}


def tiny_config(model_type="llama", **overrides):
    """The content of a config.json, for `random_model` or `write_checkpoint`."""
    architecture, settings = TINY[model_type]
    names = {"architectures": [architecture], "model_type": model_type}
    return names | _BASE | settings | overrides


class _Recorded(RandomWeights):
    def __init__(self, dtype, seed):
        super().__init__(torch.device("cpu"), dtype, seed)
        self.tensors = {}

    def read(self, name, *shape, packed=False):
        if name not in self.tensors:
            self.tensors[name] = super().read(name, *shape).clone()
        return self.tensors[name]

    def read_row(self, name, index, *shape, packed=False):
        return self.read(name, *shape)[index]


def write_checkpoint(
    folder, model_type="llama", *, tokenizer=False, dtype=torch.float32, seed=0, **overrides
):
    """Returns `folder`. With `tokenizer` it has SmolLM2's, and a real worker can serve it."""
    folder.mkdir(parents=True, exist_ok=True)
    if tokenizer:
        from tests.support.data import SMOL, model_folder

        for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
            shutil.copyfile(model_folder(SMOL) / name, folder / name)
        overrides = {"vocab_size": 49152} | overrides
    config = tiny_config(model_type, dtype=str(dtype).removeprefix("torch."), **overrides)
    return write_weights(folder, config, dtype, seed)


def write_weights(folder, config, dtype=torch.float32, seed=0):
    weights = _Recorded(dtype, seed)
    Model(parse_config(config), weights, TorchKernels(torch.device("cpu"), dtype))
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights.tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
