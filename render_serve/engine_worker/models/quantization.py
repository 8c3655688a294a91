"""Reads `quantization_config`, and refuses whatever is neither FP8 nor gpt-oss's MXFP4.

Which tensors are 8-bit, and how many scales each has, is read from the tensors themselves. So
lists of ignored layers need no matching here.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from render_serve.protocol.errors import SetupError

Block: TypeAlias = tuple[int, int]  # The outputs and the inputs that share a scale.

STORAGE_KEYS = ("quantization_config", "compression_config", "quantization")

_MODELOPT = ("FP8", "W8A16_FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO")
_FLOAT_FORMATS = (None, "float-quantized", "naive-quantized", "mixed-precision", "mxfp8-quantized")


@dataclass(frozen=True, slots=True)
class Storage:
    """How a checkpoint holds its weights."""

    kind: Literal["plain", "fp8", "mxfp4"] = "plain"
    blocks: tuple[Block, ...] = ()  # Beside whole tensors and single rows.


def read_storage(settings: Mapping[str, Any], model_type: str) -> Storage:
    if "quantization" in settings:
        raise _refusal("of MLX")
    # The first releases of compressed-tensors wrote the second key.
    if not (found := settings.get("quantization_config") or settings.get("compression_config")):
        return Storage()
    found = _object(found)
    method = found.get("quant_method")
    if method == "mxfp4" and model_type == "gpt_oss":
        return Storage("mxfp4")
    if method in ("fp8", "fbgemm_fp8"):
        for key in ("fmt", "expert_dtype", "store_dtype"):
            if found.get(key) not in (None, "e4m3", "fp8"):
                raise _refusal(f"fp8 with the {key} {found[key]}")
        # transformers assumes this size if the key is left out.
        size = found.get("weight_block_size", [128, 128])
        return Storage("fp8", () if size is None else (_block(size),))
    if method == "compressed-tensors":
        return _compressed_tensors(found)
    if method == "modelopt":
        algorithm = str(_object(found.get("quantization", found)).get("quant_algo")).upper()
        if algorithm not in _MODELOPT:
            raise _refusal(f"modelopt {algorithm}")
        return Storage("fp8", ((128, 128),))
    raise _refusal(method or found)


def _compressed_tensors(found: Mapping[str, Any]) -> Storage:
    if (sparse := _object(found.get("sparsity_config")).get("format", "dense")) != "dense":
        raise _refusal(f"compressed-tensors with {sparse} sparsity")
    for key in ("transform_config", "moe_sparsity_config"):
        if found.get(key):
            raise _refusal(f"compressed-tensors with a {key}")
    groups = [_object(group) for group in _object(found.get("config_groups")).values()]
    schemes = [_object(group["weights"]) for group in groups if group.get("weights")]
    blocks = []
    for scheme in schemes:
        kind, strategy = f"{scheme.get('type')}{scheme.get('num_bits')}", scheme.get("strategy")
        if kind != "float8":
            raise _refusal(f"compressed-tensors with {kind} weights")
        if not scheme.get("symmetric", True):
            raise _refusal("compressed-tensors with asymmetric weights")
        if strategy == "block":
            blocks.append(_block(scheme.get("block_structure")))
        elif strategy == "group":
            blocks.append(_block([1, scheme.get("group_size")]))
        elif strategy not in ("tensor", "channel"):
            raise _refusal(f"compressed-tensors with the strategy {strategy}")
    if not schemes:
        return Storage()  # Only its KV cache was calibrated.
    if found.get("format") not in _FLOAT_FORMATS:
        raise _refusal(f"compressed-tensors in the format {found['format']}")
    return Storage("fp8", tuple(dict.fromkeys(blocks)))


def _block(size: object) -> Block:
    match size:
        case [int(rows), int(columns)] if rows > 0 and columns > 0 and columns % 32 == 0:
            return rows, columns
    raise _refusal(f"fp8 in blocks of {size}, whose width must be a multiple of 32")


def _object(value: object) -> Mapping[str, Any]:
    if value is not None and not isinstance(value, dict):
        raise SetupError(f"config.json has {value!r} where quantization_config needs an object")
    return value or {}


def _refusal(what: object) -> SetupError:
    return SetupError(
        f"the worker does not support the quantisation {what}. "
        "It reads unquantised weights, FP8 (E4M3), and MXFP4 for gpt-oss"
    )
