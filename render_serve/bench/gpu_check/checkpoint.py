"""Writes a model folder with random weights, which a worker can load."""

import json
from itertools import product
from pathlib import Path
from string import ascii_lowercase

import torch
from safetensors.torch import save_file
from torch import Tensor

from render_serve.bench.gpu_check.models import Config
from render_serve.engine_worker.models.config import parse_config
from render_serve.engine_worker.models.model import Model
from render_serve.engine_worker.models.weights import RandomWeights
from render_serve.kernels.reference import TorchKernels

_END = "<|end|>"
_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}assistant:"


class _Recorded(RandomWeights):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device, torch.bfloat16)
        self.tensors: dict[str, Tensor] = {}

    def read(self, name: str, *shape: int, packed: bool = False) -> Tensor:
        self.tensors[name] = super().read(name, *shape)
        return self.tensors[name]


def write_checkpoint(folder: Path, config: Config, device: torch.device) -> None:
    """For dense models. The tokenizer has the bytes, made-up words, and last an end token."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    size = config["vocab_size"] - 1
    words = ("".join(letters) for letters in product(ascii_lowercase, repeat=4))
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *words][:size]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([_END])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "TokenizersBackend",
        "eos_token": _END,
        "chat_template": _TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps({**config, "eos_token_id": size}))
    weights = _Recorded(device)
    Model(parse_config(config), weights, TorchKernels(device, torch.bfloat16))
    save_file(weights.tensors, folder / "model.safetensors")
