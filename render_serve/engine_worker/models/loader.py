"""Builds a model from a folder, or from a configuration alone."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch

from render_serve.engine_worker.engine_options import LoraModule
from render_serve.engine_worker.models.adapters import random_adapter
from render_serve.engine_worker.models.config import ModelConfig, parse_config
from render_serve.engine_worker.models.model import Model
from render_serve.engine_worker.models.peft import read_adapters
from render_serve.engine_worker.models.weights import Checkpoint, RandomWeights
from render_serve.kernels.interface import Kernels
from render_serve.protocol.errors import SetupError
from render_serve.render.loading.model_files import read_json

logger = logging.getLogger(__name__)

# Files may hold these although the model derives them: a tied output layer and RoPE's tables.
_REDUNDANT = ("lm_head.weight", "lm_head.weight_scale", ".inv_freq", ".cos_cached", ".sin_cached")
# For engines that round activations or the KV cache to 8 bits too.
_CALIBRATION = (
    *("input_scale", "input_scale_ub", "input_zero_point", "activation_scale", ".act_scale"),
    *(".output_scale", ".output_zero_point", ".prob_output_scale"),
    *(f".{x}_{part}" for x in ("q", "k", "v", "kv") for part in ("scale", "zero_point")),
)


def load_config(folder: Path | str, quantization: Literal["fp8"] | None = None) -> ModelConfig:
    """Reads no weights, so a model can be refused before they are downloaded."""
    if not (path := Path(folder, "config.json")).exists():
        raise SetupError(f"cannot read {path}: there is no such file")
    config = parse_config(read_json(path), read_json(path.with_name("generation_config.json")))
    # What the publisher of an FP8 checkpoint left in 16 bits stays so.
    return replace(config, fp8_group=0) if quantization and config.storage.kind != "fp8" else config


def load_model(
    folder: Path | str,
    kernels: Kernels,
    max_model_len: int | None = None,
    *,
    quantization: Literal["fp8"] | None = None,
    lora_modules: Sequence[LoraModule] = (),
) -> Model:
    """`max_model_len` can only shorten the context, which saves memory for positions."""
    config = load_config(folder, quantization)
    if max_model_len is not None:
        config = replace(config, max_model_len=min(max_model_len, config.max_model_len))
    adapters = read_adapters(lora_modules, config)
    checkpoint = Checkpoint(Path(folder), config.storage.blocks, kernels.dtype)
    model = Model(config, checkpoint, kernels, adapters)
    unread = [name for name in checkpoint.unread() if not name.endswith(_REDUNDANT)]
    if extra := [name for name in unread if not name.endswith(_CALIBRATION)]:
        raise SetupError(
            f"the weights in {folder} hold {extra[0]}, which has no place in the "
            f"{config.architecture} that config.json describes"
        )
    if config.is_fp8:
        logger.info("The weights are FP8. Activations and the KV cache are not rounded to 8 bits")
    if unread:
        logger.info("The %d scales for activations and the KV cache are not used", len(unread))
    return model


def random_model(
    config: Mapping[str, Any],
    kernels: Kernels,
    seed: int = 0,
    *,
    fp8_group: int | None = None,
    adapters: Mapping[str, int] | None = None,
) -> Model:
    """`config` is the content of a config.json. One seed gives one model on every back end.

    With `fp8_group`, which is 0 for a scale a row, it is 8-bit. `adapters` has names and ranks.
    """
    parsed = replace(parse_config(config), fp8_group=fp8_group)
    # Weights that differ in their last bits could round to different bytes.
    dtype = kernels.dtype if fp8_group is None else torch.bfloat16
    made = [
        random_adapter(name, rank, parsed, seed + 1 + index)
        for index, (name, rank) in enumerate((adapters or {}).items())
    ]
    return Model(parsed, RandomWeights(kernels.device, dtype, seed), kernels, made)
