"""Rearranges weights into the panels that src/gemm.h describes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

Allocate = Callable[[Sequence[int], torch.dtype], Tensor]

_ELEMENTS_AT_ONCE = 1 << 20  # Bounds the copies made to convert and pad.


@dataclass(frozen=True, slots=True)
class Packer:
    """`parts` is 2 for a gated weight, whose halves share each panel, and otherwise 1."""

    panel: int
    dtype: torch.dtype

    def weight(self, weight: Tensor, parts: int, allocate: Allocate) -> Tensor:
        """[out, in] to int32 [panels, words, panel]."""
        per_word, columns = 4 // self.dtype.itemsize, self.panel // parts
        outputs, inputs = len(weight) // parts, weight.shape[1]
        words = -(-inputs // per_word)
        packed = allocate((-(-outputs // columns), words, parts, columns), torch.int32)
        step = max(1, _ELEMENTS_AT_ONCE // (columns * inputs))
        for part, rows in enumerate(weight.chunk(parts)):
            for first in range(0, len(packed), step):
                source = rows[first * columns : (first + step) * columns].to("cpu", self.dtype)
                padding = (0, -inputs % per_word, 0, -len(source) % columns)
                source = F.pad(source, padding) if any(padding) else source
                as_words = source.reshape(-1).view(torch.int32).view(-1, columns, words)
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
