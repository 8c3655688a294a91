"""Rotary position embeddings and the ways that models stretch them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from render_serve.protocol.errors import SetupError

Parameters = Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Rope:
    frequencies: tuple[float, ...]  # Radians for each position, one for each pair of channels.
    magnitude: float
    positions: int

    def table(self, positions: int) -> Tensor:
        """[positions, head_dim] in float32, cosines first."""
        frequencies = torch.tensor(self.frequencies, dtype=torch.float32)
        table = torch.arange(positions, dtype=torch.float32)[:, None] * frequencies.repeat(2)
        cos, sin = table.chunk(2, dim=1)
        cos.cos_()
        sin.sin_()
        return table.mul_(self.magnitude)


def read_rope(settings: Parameters, head_dim: int, positions: int) -> Rope:
    """Takes `rope_parameters`, or the older `rope_theta` and `rope_scaling`."""
    keys = ("rope_scaling", "rope_parameters", "rope_fallback")
    given: Parameters = next((settings[key] for key in keys if settings.get(key)), {})
    try:
        parameters = {
            "rope_theta": settings.get("rope_theta", 10000.0),
            "partial_rotary_factor": settings.get("partial_rotary_factor", 1.0),
            "original_max_position_embeddings": positions,
            **{key: value for key, value in {**given}.items() if value is not None},
        }
        kind = parameters.get("rope_type", parameters.get("type", "default"))
        if kind not in _SCALINGS:
            raise SetupError(
                f"the worker does not support the RoPE scaling {kind}. "
                f"It supports {', '.join(_SCALINGS)}"
            )
        if parameters["partial_rotary_factor"] not in (None, 1):
            raise SetupError("the worker does not support a partial_rotary_factor")
        if any(isinstance(value, dict) for value in parameters.values()):
            raise SetupError("the worker does not support RoPE settings that differ by layer")
        plain = 1.0 / parameters["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim)
        frequencies, magnitude = _SCALINGS[kind](plain, parameters)
        if not frequencies.isfinite().all():
            raise ValueError("they give frequencies that are not finite")
        if kind == "yarn":
            # Qwen's instructions add the scaling and leave max_position_embeddings as it was.
            stretched = parameters["original_max_position_embeddings"] * parameters["factor"]
            positions = max(positions, int(stretched))
    except KeyError as error:
        raise SetupError(f"the RoPE settings in config.json lack {error}") from error
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise SetupError(f"the RoPE settings in config.json are not valid: {error}") from error
    return Rope(tuple(frequencies.tolist()), magnitude, positions)


def _blend(plain: Tensor, factor: float, slowed_share: Tensor) -> Tensor:
    return torch.lerp(plain, plain / factor, slowed_share.clamp(0, 1))


def _llama3(plain: Tensor, parameters: Parameters) -> tuple[Tensor, float]:
    """Slows the channels that turn few times over the trained context."""
    turns = plain * parameters["original_max_position_embeddings"] / math.tau
    few, many = parameters["low_freq_factor"], parameters["high_freq_factor"]
    return _blend(plain, parameters["factor"], (many - turns) / (many - few)), 1.0


def _yarn(plain: Tensor, parameters: Parameters) -> tuple[Tensor, float]:
    """As llama3, but with a ramp over the channel index, and sharper attention."""
    factor, pairs = parameters["factor"], len(plain)

    def pair_that_turns(times: float) -> float:
        wavelength = parameters["original_max_position_embeddings"] / times
        return pairs * math.log(wavelength / math.tau, parameters["rope_theta"])

    def sharpening(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first = pair_that_turns(parameters.get("beta_fast") or 32)
    last = pair_that_turns(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    magnitude = sharpening(1)
    if parameters.get("mscale") and parameters.get("mscale_all_dim"):
        magnitude = sharpening(parameters["mscale"]) / sharpening(parameters["mscale_all_dim"])
    ramp = (torch.arange(pairs) - first) / (last - first or 0.001)
    return _blend(plain, factor, ramp), float(parameters.get("attention_factor", magnitude))


_SCALINGS: dict[str, Callable[[Tensor, Parameters], tuple[Tensor, float]]] = {
    "default": lambda plain, _: (plain, 1.0),
    "linear": lambda plain, parameters: (plain / parameters["factor"], 1.0),
    "llama3": _llama3,
    "yarn": _yarn,
}
