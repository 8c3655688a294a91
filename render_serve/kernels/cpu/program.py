"""Encodes operations for the C library and runs them. src/program.h is the other side."""

import ctypes
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from render_serve.kernels.interface import Batch

Argument = Tensor | int | float | None

_OPERATION_BYTES = 192
_STEP = struct.Struct("15q")
_FAILURES = {
    1: (MemoryError, "the cpu kernels ran out of memory"),
    2: (IndexError, "a token ID is outside the vocabulary"),
    3: (IndexError, "a position is past the model's context length"),
    4: (IndexError, "a slot or block is outside the KV cache"),
    5: (ValueError, "a sequence's length, positions and block table disagree"),
    6: (IndexError, "a chosen expert or adapter does not exist"),
}


def address(tensor: Tensor, dtype: torch.dtype, count: int) -> int:
    """C cannot check what it is given, so anything unexpected stops here."""
    if (
        tensor.dtype is dtype
        and tensor.numel() == count
        and tensor.is_cpu
        and tensor.is_contiguous()
    ):
        return tensor.data_ptr()
    raise ValueError(
        f"expected {count} contiguous {dtype} on the CPU, "
        f"not {tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"
    )


def _pages(slots: Tensor, tables: Tensor, tokens: int, blocks: int) -> tuple[int, int]:
    return address(slots, torch.int32, tokens), address(tables, torch.int32, blocks)


class Runner:
    def __init__(self, library: ctypes.CDLL, threads: int) -> None:
        self._library = library
        self._threads = threads
        self._run = library["run_program"]
        self._run.argtypes = (ctypes.c_char_p, ctypes.c_int64, ctypes.c_char_p)

    def encode(self, name: str, arguments: Sequence[Argument]) -> bytes:
        """Floats become doubles, tensors their address, and None a null pointer."""
        function = ctypes.c_int64.from_buffer(getattr(self._library, f"op_{name}")).value
        layout = "".join(["d" if isinstance(x, float) else "q" for x in arguments])
        values = [x.data_ptr() if isinstance(x, Tensor) else x or 0 for x in arguments]
        return struct.pack(f"q{layout}", function, *values).ljust(_OPERATION_BYTES, b"\0")

    def run(self, code: bytes, tokens: int, batch: Batch | None, token_ids: Tensor | None) -> None:
        """Releases the interpreter lock until the last operation is done."""
        if tokens == 0:
            return
        ids = 0 if token_ids is None else address(token_ids, torch.int32, tokens)
        layout = [0] * 12
        if batch is not None:
            sequences, width = batch.block_tables.shape
            given, adapters = batch.embeddings, batch.adapters
            pages = window_pages = _pages(
                batch.slots, batch.block_tables, tokens, sequences * width
            )
            if batch.window_slots is not None and batch.window_tables is not None:
                window = batch.window_slots, batch.window_tables
                window_pages = _pages(*window, tokens, sequences * width)
            layout = [
                address(batch.positions, torch.int32, tokens),
                address(batch.query_starts, torch.int32, sequences + 1),
                address(batch.context_lens, torch.int32, sequences),
                0 if adapters is None else address(adapters, torch.int32, tokens),
                *pages,
                *window_pages,
                sequences,
                width,
                0 if given is None else address(given, torch.float32, given.numel()),
                0 if given is None else given.numel(),
            ]
        step = _STEP.pack(self._threads, tokens, ids, *layout)
        if status := self._run(code, len(code) // _OPERATION_BYTES, step):
            error, message = _FAILURES[status]
            raise error(message)
