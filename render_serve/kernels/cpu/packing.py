"""Rearranges weights into the panels that src/gemm.h describes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from render_serve.kernels.interface import Lora

Allocate = Callable[[Sequence[int], torch.dtype], Tensor]

_ELEMENTS_AT_ONCE = 1 << 20  # Bounds the copies made to convert and pad.
_RANK_STEP = 4  # The widest tile's vectors.
_CACHE_LINE = 64
_FP8_FACTOR = 256  # What src/fp8.h divides each weight by.


def _empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype)


@dataclass(frozen=True, slots=True)
class Packer:
    """`parts` is 2 for a gated weight, whose halves share each panel, and otherwise 1."""

    panel: int
    dtype: torch.dtype
    fp8_interleaved: bool  # As in src/fp8.h.

    def weight(self, weight: Tensor, parts: int, allocate: Allocate) -> Tensor:
        """[out, in] to int32 [panels, words, panel]. An 8-bit weight's words are int16."""
        fp8 = weight.dtype is torch.float8_e4m3fn
        dtype, word = (torch.uint8, torch.int16) if fp8 else (self.dtype, torch.int32)
        weight = weight.view(dtype) if fp8 else weight
        per_word, columns = word.itemsize // dtype.itemsize, self.panel // parts
        outputs, inputs = len(weight) // parts, weight.shape[1]
        words = -(-inputs // per_word)
        packed = allocate((-(-outputs // columns), words, parts, columns), word)
        step = max(1, _ELEMENTS_AT_ONCE // (columns * inputs))
        for part, rows in enumerate(weight.chunk(parts)):
            for first in range(0, len(packed), step):
                source = rows[first * columns : (first + step) * columns].to("cpu", dtype)
                padding = (0, -inputs % per_word, 0, -len(source) % columns)
                source = F.pad(source, padding) if any(padding) else source
                if fp8 and self.fp8_interleaved:
                    source = source.reshape(-1, 2, 4, 4, words * per_word).transpose(1, 2)
                as_words = source.reshape(-1).view(word).view(-1, columns, words)
                packed[first : first + step, :, part] = as_words.transpose(1, 2)
        return packed.flatten(2)

    def bias(self, bias: Tensor | None, parts: int) -> Tensor | None:
        """[..., out] to float32 [..., panels * panel]."""
        if bias is None:
            return None
        columns = self.panel // parts
        halves = bias.to("cpu", torch.float32).reshape(*bias.shape[:-1], parts, -1)
        padded = F.pad(halves, (0, -halves.shape[-1] % columns))
        panels = padded.view(*halves.shape[:-1], -1, columns)
        return panels.transpose(-3, -2).flatten(-3).contiguous()

    def scales(self, scales: Tensor | None, parts: int) -> Tensor | None:
        """[..., out, groups] to float32 [..., panels, groups, panel]."""
        if scales is None:
            return None
        rows = self.bias(scales.mT * _FP8_FACTOR, parts)
        assert rows is not None
        return rows.view(*rows.shape[:-1], -1, self.panel).transpose(-3, -2).contiguous()

    def lora(self, lora: Lora, allocate: Allocate) -> Lora:
        """Keeps only the rows that each projection uses. `ranks` becomes src/lora.c's `Part`s."""
        inputs, columns = lora.down.shape[-1], [0, *accumulate(lora.sizes)]
        parts, downs, ups, rows, words = [], [], [], 0, 0
        for adapter, most in enumerate(lora.ranks.tolist()):
            for index, size in enumerate(lora.sizes):
                up = lora.up[adapter, columns[index] : columns[index + 1], :most]
                used = up.any(0).to("cpu")
                down, up = lora.down[adapter, index, :most].cpu()[used], up.cpu()[:, used]
                spare = -len(down) % _RANK_STEP
                parts.append((len(down) + spare, rows, words, columns[index], size))
                if len(down):
                    downs.append(F.pad(down, (0, 0, 0, spare)))
                    ups.append(self.weight(F.pad(up, (0, spare)), 1, _empty).flatten())
                    rows, words = rows + len(downs[-1]), words + len(ups[-1])
        stride = inputs + -inputs % (_CACHE_LINE // self.dtype.itemsize)
        down, up = allocate((rows or 1, stride), self.dtype), allocate([words or 1], torch.int32)
        if downs:
            down[:, :inputs], down[:, inputs:], up[:] = torch.cat(downs), 0, torch.cat(ups)
        table = torch.tensor(parts).view(len(lora.ranks), len(lora.sizes), -1)
        return Lora(down[:, :inputs], up, table, lora.sizes)
