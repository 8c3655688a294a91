"""Where a model's tensors come from: safetensors files, or a random generator."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from render_serve.engine_worker.models.matrices import Matrix, plain, scaled
from render_serve.engine_worker.models.quantization import Block
from render_serve.protocol.errors import SetupError
from render_serve.render.loading.model_files import read_json

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_FP8 = torch.float8_e4m3fn
_SCALES = (*_FLOATS, _FP8, torch.float8_e8m0fnu, torch.uint8)


class Weights(ABC):
    @abstractmethod
    def read(self, name: str, *shape: int, packed: bool = False) -> Tensor:
        """A floating-point tensor, or bytes if `packed`. Raises `SetupError` on any mismatch."""

    def read_row(self, name: str, index: int, *shape: int, packed: bool = False) -> Tensor:
        """One entry along the first axis of a tensor that has `shape`."""
        return self.read(name, *shape, packed=packed)[index]

    def read_matrix(self, name: str, *shape: int, index: int | None = None) -> Matrix:
        """A matrix, or that at `index` of a stack of them. It stays 8-bit if it is stored so."""
        return self.read(name, *shape) if index is None else self.read_row(name, index, *shape)

    @abstractmethod
    def first(self, *names: str) -> str:
        """Of several spellings, the one that is stored. Without any, the first."""


class Checkpoint(Weights):
    """Maps a file anew for each tensor, so that its pages leave memory when the tensor does."""

    def __init__(self, folder: Path, blocks: Sequence[Block], dtype: torch.dtype) -> None:
        """`read` expands an 8-bit matrix to `dtype`."""
        self._folder = folder
        self._blocks = blocks
        self._dtype = dtype
        self._files: dict[str, Path] = {}
        for path in self._shards():
            with self._open(path) as file:
                self._files.update(dict.fromkeys(file.keys(), path))
        self._unread = set(self._files)

    def _shards(self) -> list[Path]:
        index = self._folder / "model.safetensors.index.json"
        if (single := self._folder / "model.safetensors").exists():
            return [single]
        if index.exists():
            shards = read_json(index).get("weight_map")
            if not isinstance(shards, dict):
                raise SetupError(f"{index} has no weight_map")
            return [self._folder / name for name in sorted(set(map(str, shards.values())))]
        if paths := sorted(self._folder.glob("model*.safetensors")):
            return paths
        raise SetupError(
            f"{self._folder} has no model*.safetensors files. The worker reads no other format"
        )

    @staticmethod
    def _open(path: Path) -> Any:
        try:
            return safe_open(path, "pt")
        except (OSError, SafetensorError) as error:
            raise SetupError(f"cannot read the weights in {path}: {error}") from error

    def first(self, *names: str) -> str:
        return next((name for name in names if name in self._files), names[0])

    def read(self, name: str, *shape: int, packed: bool = False) -> Tensor:
        if len(shape) == 2 and name.endswith(".weight"):
            return plain(self.read_matrix(name, *shape), self._dtype)
        return self._tensor(name, (torch.uint8,) if packed else _FLOATS, shape)

    def read_matrix(self, name: str, *shape: int, index: int | None = None) -> Matrix:
        tensor = self._tensor(name, (*_FLOATS, _FP8), shape)
        matrix = tensor if index is None else tensor[index]
        if matrix.dtype != _FP8:
            return matrix
        # Despite its name, the second is a factor too.
        scales = self._tensor(self.first(f"{name}_scale", f"{name}_scale_inv"), _SCALES)
        if index is not None and scales.numel() > 1:
            if len(scales) != len(tensor):
                raise SetupError(f"{name} has {len(tensor)} experts, and scales for {len(scales)}")
            scales = scales[index]
        zero = f"{name}_zero_point"
        if zero in self._files and self._tensor(zero, _SCALES).float().any():
            raise SetupError(f"the worker does not support {zero}, unless it is zero")
        return scaled(name, matrix, scales, self._blocks)

    def _tensor(
        self, name: str, dtypes: Sequence[torch.dtype], shape: tuple[int, ...] | None = None
    ) -> Tensor:
        if name not in self._files:
            raise SetupError(f"the weights in {self._folder} lack the tensor {name}")
        try:
            with self._open(self._files[name]) as file:
                tensor: Tensor = file.get_tensor(name)
        except SafetensorError as error:
            raise SetupError(f"cannot read {name}: {error}") from error
        if tensor.dtype not in dtypes:
            raise SetupError(f"the worker does not support {name} stored as {tensor.dtype}")
        if shape is not None and tensor.shape != shape:
            raise SetupError(
                f"{name} has the shape {tuple(tensor.shape)}, but config.json implies {shape}"
            )
        self._unread.discard(name)
        return tensor

    def unread(self) -> list[str]:
        return sorted(self._unread)


class RandomWeights(Weights):
    """Keeps activations near unit size. Large tensors repeat a pattern, which is quick to make."""

    _PERIOD = 1_000_003  # A prime, so that no two rows of a matrix line up.

    def __init__(self, device: torch.device, dtype: torch.dtype, seed: int = 0) -> None:
        self._device = device
        self._dtype = dtype
        self._generator = torch.Generator().manual_seed(seed)

    def first(self, *names: str) -> str:
        return names[0]

    def read(self, name: str, *shape: int, packed: bool = False) -> Tensor:
        count = torch.Size(shape).numel()
        if count <= self._PERIOD:
            noise = torch.randn(count, generator=self._generator)
        else:
            start = int(torch.randint(self._PERIOD, (), generator=self._generator))
            noise = self._pattern.roll(start)
        noise = noise * shape[-1] ** -0.5 if len(shape) > 1 else noise * 0.1 + ("norm" in name)
        noise = noise.to(self._device, self._dtype)
        return noise.repeat(-(-count // len(noise)))[:count].view(shape)

    @cached_property
    def _pattern(self) -> Tensor:
        return torch.randn(self._PERIOD, generator=self._generator).to(self._device)

    def read_row(self, name: str, index: int, *shape: int, packed: bool = False) -> Tensor:
        return self.read(name, *shape[1:])
