"""Reads the LoRA adapters that PEFT saves, and refuses those that would not be computed exactly."""

import math
import pickle
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from xxhash import xxh3_128

from render_serve.engine_worker.engine_options import LoraModule
from render_serve.engine_worker.models.adapters import Adapter, Factors
from render_serve.engine_worker.models.config import ModelConfig
from render_serve.protocol.errors import SetupError
from render_serve.render.loading.model_files import locate, read_json

MAX_ADAPTERS = 64
MAX_RANK = 256

_CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_FILES = (_CONFIG, *_WEIGHTS)
_FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
_NAME = re.compile(r"[^\s,]{1,256}")  # Errors list the models with commas between them.

_FOLLOWED = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "bias"),
    *("target_modules", "exclude_modules", "layers_to_transform", "init_lora_weights"),
}
# These describe the adapter or its training, or do nothing for the layers that we adapt.
_IDLE = {
    *("base_model_name_or_path", "revision", "task_type", "auto_mapping", "peft_version"),
    *("inference_mode", "lora_dropout", "runtime_config", "layers_pattern", "fan_in_fan_out"),
    *("megatron_core", "qalora_group_size", "ensure_weight_tying", "velora_config"),
    *("eva_config", "corda_config", "astra_config", "loftq_config", "lora_ga_config"),
}
_FEATURES = {
    "use_dora": "DoRA",
    "lora_bias": "biases of its own",
    "alora_invocation_tokens": "activated LoRA",
    "modules_to_save": "whole modules in place of the model's",
    "trainable_token_indices": "trained tokens",
    "target_parameters": "parameters as targets, such as experts",
    "layer_replication": "repeated layers",
    "use_qalora": "QA-LoRA",
}
_KEEP_THE_BASE = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


def read_adapters(modules: Sequence[LoraModule], config: ModelConfig) -> list[Adapter]:
    """Each is a folder or a hub name. Raises `SetupError`, naming the adapter and the cause."""
    names = [module.name for module in modules]
    if len(names) > MAX_ADAPTERS:
        raise SetupError(f"--lora-modules names {len(names)} adapters: the most is {MAX_ADAPTERS}")
    for name in names:
        if not (_NAME.fullmatch(name) and name.isprintable()):
            raise SetupError(
                f"--lora-modules: the name {name[:300]!r} must have 1 to 256 printable "
                "characters, and no space or comma"
            )
        if names.count(name) > 1:
            raise SetupError(f"--lora-modules names {name} twice")
    adapters = []
    for name, path in modules:
        try:
            adapters.append(Adapter(name, _read(path, config)))
        except SetupError as error:
            raise SetupError(f"--lora-modules {name}: {error}") from error
    return adapters


def adapter_identity(path: str) -> str:
    """Equal wherever the same files lie. A path would not show that one was trained again."""
    digest, folder = xxh3_128(), locate(path, None, _FILES)
    for name in filter(lambda name: (folder / name).is_file(), _FILES):
        with (folder / name).open("rb") as file:
            while data := file.read(1 << 20):
                digest.update(data)
    return digest.hexdigest()


def _read(path: str, config: ModelConfig) -> dict[str, Factors]:
    folder = locate(path, None, _FILES)
    if not (file := folder / _CONFIG).exists():
        raise SetupError(f"{path} has no {_CONFIG}")
    settings = read_json(file)
    _refuse_unsupported(settings)
    pairs: dict[str, dict[str, Tensor]] = {}
    for key, tensor in _tensors(folder).items():
        if not (match := _FACTOR.fullmatch(key)):
            raise SetupError(f"it holds {key}, which is not the lora_A or lora_B of a projection")
        if tensor.dtype not in (torch.bfloat16, torch.float16, torch.float32, torch.float64):
            raise SetupError(f"the worker does not support {key} stored as {tensor.dtype}")
        if not tensor.isfinite().all():
            raise SetupError(f"{key} holds NaN or infinity")
        pairs.setdefault(match[1], {})[match[2]] = tensor
    if not pairs:
        raise SetupError("it holds no tensors")
    factors = {}
    for module, pair in pairs.items():
        if len(pair) < 2:
            raise SetupError(f"it has only the lora_{min(pair)} of {module}")
        if module in config.projections:
            factors[module] = _factors(settings, module, pair, *config.projections[module])
        elif pair["B"].any():  # Training on text alone leaves a vision tower's at zero.
            raise SetupError(
                f"it adapts {module}. The worker adapts only q_proj, k_proj, v_proj, o_proj, "
                f"gate_proj, up_proj and down_proj in the {config.num_layers} layers of "
                f"{config.prefix}, and no experts, routers, embeddings, output layer or tower"
            )
    return factors


def _refuse_unsupported(settings: Mapping[str, Any]) -> None:
    if (kind := settings.get("peft_type")) != "LORA":
        raise SetupError(f"the worker supports the peft_type LORA, not {kind}")
    if (bias := settings.get("bias")) not in (None, "none"):
        raise SetupError(f"the worker does not support trained biases (bias is {bias})")
    start = settings.get("init_lora_weights")
    if (start.lower() if isinstance(start, str) else start) not in _KEEP_THE_BASE:
        raise SetupError(
            f"the worker does not support init_lora_weights {start}, which alters the base "
            "weights. Save it as plain LoRA, with PEFT's path_initial_model_for_weight_conversion"
        )
    for key, value in settings.items():
        if value and key in _FEATURES:
            raise SetupError(f"the worker does not support {key} ({_FEATURES[key]})")
        if value and key not in _FOLLOWED | _IDLE:
            raise SetupError(
                f"the worker does not support the setting {key}. "
                f"If it does not change the result, take it out of {_CONFIG}"
            )


def _tensors(folder: Path) -> dict[str, Tensor]:
    safe, pickled = (folder / name for name in _WEIGHTS)
    if not (safe.exists() or pickled.exists()):
        raise SetupError(f"{folder} has neither {' nor '.join(_WEIGHTS)}")
    try:
        return load_file(safe) if safe.exists() else _unpickle(pickled)
    except (OSError, SafetensorError) as error:
        raise SetupError(f"cannot read the weights in {folder}: {error}") from error


def _unpickle(path: Path) -> dict[str, Tensor]:
    refusal = f"{path} is damaged, or holds more than named tensors"
    try:
        found = torch.load(path, "cpu", weights_only=True)
    except (pickle.UnpicklingError, EOFError, RuntimeError, LookupError, ValueError) as error:
        raise SetupError(refusal) from error
    if not (isinstance(found, dict) and all(isinstance(x, Tensor) for x in found.values())):
        raise SetupError(refusal)
    return {str(key): tensor.detach() for key, tensor in found.items()}


def _factors(
    settings: Mapping[str, Any], module: str, pair: Mapping[str, Tensor], rows: int, columns: int
) -> Factors:
    try:
        targeted = _targeted(settings, module)
        rank = _by_pattern(settings.get("rank_pattern"), module, settings.get("r", 8))
        alpha = _by_pattern(settings.get("alpha_pattern"), module, settings.get("lora_alpha", 8))
    except (re.error, TypeError) as error:
        raise SetupError(f"{_CONFIG} has a malformed target or pattern: {error}") from error
    if not targeted:
        raise SetupError(f"it holds tensors for {module}, which {_CONFIG} does not target")
    if type(rank) is not int or not 0 < rank <= MAX_RANK:
        raise SetupError(f"the rank of {module} must be from 1 to {MAX_RANK}, not {rank!r}")
    if type(alpha) not in (int, float) or not abs(alpha) < 1e9:
        raise SetupError(f"the lora_alpha of {module} must be a number below 1e9, not {alpha!r}")
    for letter, shape in (("A", (rank, columns)), ("B", (rows, rank))):
        if pair[letter].shape != shape:
            raise SetupError(
                f"the lora_{letter} of {module} has the shape {tuple(pair[letter].shape)}, "
                f"but this model and the rank {rank} imply {shape}"
            )
    scale = alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)
    return Factors(pair["A"], pair["B"], scale)


def _by_pattern(patterns: Any, module: str, default: Any) -> Any:
    """The value of the first pattern that matches whole parts at the end of the module's name."""
    keys = (key for key in patterns or () if re.search(rf"(?:^|\.)(?:{key})$", module))
    return next((patterns[key] for key in keys), default)


def _targeted(settings: Mapping[str, Any], module: str) -> bool:
    """PEFT would leave out the tensors of any other module."""

    def named(choice: Any) -> bool:
        if isinstance(choice, str):
            return choice == "all-linear" or re.fullmatch(choice, module) is not None
        return any(f".{module}".endswith(f".{name}") for name in choice)

    targets, layers = settings.get("target_modules"), settings.get("layers_to_transform")
    if named(settings.get("exclude_modules") or ()) or not named(targets or "all-linear"):
        return False
    if layers in (None, []) or isinstance(targets, str) or module in (targets or ()):
        return True
    return int(module.split(".")[-3]) in ([layers] if isinstance(layers, int) else layers)
