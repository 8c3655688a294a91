"""Builds a model from a folder, or from a configuration alone."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from render_serve.engine_worker.models.config import ModelConfig, parse_config
from render_serve.engine_worker.models.model import Model
from render_serve.engine_worker.models.weights import Checkpoint, RandomWeights
from render_serve.kernels.interface import Kernels
from render_serve.protocol.errors import SetupError
from render_serve.render.loading.model_files import read_json

# Files may hold these although the model derives them: a tied output layer and RoPE's tables.
_REDUNDANT = ("lm_head.weight", ".inv_freq", ".cos_cached", ".sin_cached")


def load_config(folder: Path | str) -> ModelConfig:
    """Reads no weights, so a model can be refused before they are downloaded."""
    if not (path := Path(folder, "config.json")).exists():
        raise SetupError(f"cannot read {path}: there is no such file")
    return parse_config(read_json(path), read_json(path.with_name("generation_config.json")))


def load_model(folder: Path | str, kernels: Kernels, max_model_len: int | None = None) -> Model:
    """`max_model_len` can only shorten the context, which saves memory for positions."""
    config = load_config(folder)
    if max_model_len is not None:
        config = replace(config, max_model_len=min(max_model_len, config.max_model_len))
    checkpoint = Checkpoint(Path(folder))
    model = Model(config, checkpoint, kernels)
    if extra := [name for name in checkpoint.unread() if not name.endswith(_REDUNDANT)]:
        raise SetupError(
            f"the weights in {folder} hold {extra[0]}, which has no place in the "
            f"{config.architecture} that config.json describes"
        )
    return model


def random_model(config: Mapping[str, Any], kernels: Kernels, seed: int = 0) -> Model:
    """`config` is the content of a config.json. One seed gives one model on every back end."""
    return Model(parse_config(config), RandomWeights(kernels.device, kernels.dtype, seed), kernels)
