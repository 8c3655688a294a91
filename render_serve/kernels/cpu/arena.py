"""Memory on huge pages. Decoding reads every weight once, so it would miss the TLB on each page."""

import contextlib
import math
import mmap
import weakref
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_CHUNK = 64 << 20
_ALIGNMENT = 4096


def _map(size: int) -> memoryview:
    try:
        mapping = mmap.mmap(-1, size + 2 * _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot allocate {size >> 20} MiB of memory") from error
    with contextlib.suppress(OSError):  # The system may have been built without huge pages.
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(mapping)[-np.frombuffer(mapping, np.uint8).ctypes.data % _HUGE_PAGE :]


class Arena:
    """Hands out zeroed tensors. Small ones share a mapping, which goes when the last one does.

    Memory becomes resident only when it is touched.
    """

    def __init__(self) -> None:
        self._free = memoryview(b"")

    def take(self, size: int) -> memoryview:
        if size > _CHUNK // 2:
            return _map(size)[:size]
        if size > len(self._free):
            self._free = _map(_CHUNK)
        taken, self._free = self._free[:size], self._free[size + -size % _ALIGNMENT :]
        return taken

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        memory = self.take(math.prod(shape) * dtype.itemsize)
        return torch.frombuffer(memory, dtype=dtype).view(*shape)


class Recycler:
    """Activations for a recorded program. Once a tensor and its views are dropped, nothing later in
    the program can name them, so the next tensor of that size takes their place and stays in cache.
    """

    def __init__(self) -> None:
        self._arena = Arena()
        self._dropped: defaultdict[int, list[memoryview]] = defaultdict(list)
        self._all: list[memoryview] = []  # The program holds only addresses.

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        dropped = self._dropped[size]
        if not dropped:
            dropped.append(self._arena.take(size))
            self._all += dropped
        memory = dropped.pop()
        owner = np.frombuffer(memory, np.uint8)
        weakref.finalize(owner, dropped.append, memory)
        return torch.from_numpy(owner).view(dtype).view(*shape)
