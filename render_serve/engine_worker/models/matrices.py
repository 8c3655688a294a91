"""Converts and joins weight matrices, which may be plain or 8-bit."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from render_serve.engine_worker.models.quantization import Block
from render_serve.kernels.fp8 import Fp8
from render_serve.protocol.errors import SetupError

Matrix: TypeAlias = Tensor | Fp8

_LARGEST = torch.finfo(torch.float8_e4m3fn).max


def quantize(name: str, weight: Tensor, group: int = 0, powers_of_two: bool = False) -> Fp8:
    """Each scale maps its largest weight to E4M3's largest. Works on `weight`'s device.

    Scales that are `powers_of_two` keep the weights of a narrower format, such as MXFP4, exact.
    """
    rows, columns = weight.shape
    width = group or columns
    values = torch.empty((rows, columns), dtype=torch.float8_e4m3fn, device=weight.device)
    scales = torch.empty((rows, -(-columns // width)), dtype=torch.float32, device=weight.device)
    for span in _spans(weight):
        padded = F.pad(weight[span].float(), (0, -columns % width))
        groups = padded.reshape(len(padded), -1, width)
        scale = groups.abs().amax(2).clamp(min=1e-30) * (1 / _LARGEST)
        scales[span] = scale.log2().ceil().exp2() if powers_of_two else scale
        values[span] = (groups / scales[span, :, None]).flatten(1)[:, :columns]
    if not scales.isfinite().all():
        raise SetupError(f"{name} holds NaN or infinity, so it cannot be converted to FP8")
    return Fp8(values, scales, group)


def scaled(name: str, values: Tensor, scales: Tensor, blocks: Sequence[Block]) -> Fp8:
    """A checkpoint's 8-bit matrix, with its scales spread over the rows."""
    rows, columns = values.shape
    if values.view(torch.uint8).max() == 0xFF or values.view(torch.int8).max() == 0x7F:
        raise SetupError(f"{name} holds NaN")
    # Bytes are the exponents of powers of two.
    scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
    if not scales.isfinite().all():
        raise SetupError(f"the scales of {name} hold NaN or infinity")
    for height, width in ((rows, columns), (1, columns), *blocks):
        down, across = -(-rows // height), -(-columns // width)
        # Publishers drop the last axes if they are 1, and ModelOpt adds two.
        shape = (*scales.shape, 1, 1, 1, 1)[: max(4, scales.dim())]
        if shape in ((down, across, 1, 1), (down, 1, across, 1)):
            spread = scales.reshape(down, across)[torch.arange(rows) // height]
            return Fp8(values, spread, width if across > 1 else 0)
    raise SetupError(
        f"{name} has the shape {(rows, columns)} and scales of the shape {tuple(scales.shape)}, "
        "which fit neither the tensor, its rows nor the blocks that config.json names"
    )


def plain(matrix: Matrix, dtype: torch.dtype = torch.float32) -> Tensor:
    """An 8-bit matrix is expanded to `dtype`. Any other keeps its type."""
    if not isinstance(matrix, Fp8):
        return matrix
    values, scales, group = matrix
    expanded = torch.empty_like(values, dtype=dtype)
    for span in _spans(values):
        expanded[span] = Fp8(values[span], scales[span], group).expand()
    return expanded


def _spans(matrix: Tensor) -> list[slice]:
    """Rows whose float32 copy stays in a CPU's cache, or is small beside a GPU's memory."""
    rows, columns = matrix.shape
    step = max(1, (1 << (16 if matrix.is_cpu else 24)) // columns)
    return [slice(start, start + step) for start in range(0, rows, step)]


def alike(matrices: Sequence[Matrix]) -> list[Tensor] | list[Fp8]:
    """The same numbers in one form, for one kernel: all plain, or all with one size of group."""
    narrow = [matrix for matrix in matrices if isinstance(matrix, Fp8)]
    if len(narrow) < len(matrices):
        return [plain(matrix) for matrix in matrices]
    group = math.gcd(*(matrix.group for matrix in narrow))

    def regroup(matrix: Fp8) -> Fp8:
        columns = matrix.values.shape[1]
        starts = torch.arange(0, columns, group, device=matrix.scales.device)
        return Fp8(matrix.values, matrix.scales[:, starts // (matrix.group or columns)], group)

    return [matrix if matrix.group == group else regroup(matrix) for matrix in narrow]


def join(matrices: Sequence[Matrix]) -> Matrix:
    """One's rows after another's."""
    if len(matrices) == 1:
        return matrices[0]
    parts = alike(matrices)
    if narrow := [part for part in parts if isinstance(part, Fp8)]:
        values, scales, groups = zip(*narrow, strict=True)
        return Fp8(torch.cat(values), torch.cat(scales), groups[0])
    return torch.cat([plain(part) for part in parts])
