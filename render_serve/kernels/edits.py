"""Changes to the logits that can change the likeliest token: bias, penalties and bans."""

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from render_serve.kernels.transfers import upload

Words: TypeAlias = "bytes | array[Any]"  # Of 32 bits each.


class Edit(NamedTuple):
    """What happens to one row, in this order. Any part may be empty, and none repeats a token."""

    row: int
    biased: Words
    biases: Words  # Float32.
    seen: Words
    counts: Words  # Float32: how often each seen token is in the output. Empty if that is free.
    banned: Words
    allowed: Words  # A bit for each token, lowest first.
    penalties: bytes  # Float32: repetition, frequency and presence.


def apply_edits(logits: Tensor, edits: Sequence[Edit]) -> None:
    """Only `allowed` touches more than a few columns."""
    size, device = logits.shape[1], logits.device

    def cells(parts: Sequence[tuple[int, Words]]) -> Tensor:
        found = [np.frombuffer(tokens, np.int32) + np.int64(row * size) for row, tokens in parts]
        return upload(np.concatenate(found, dtype=np.int64), device)

    if some := [edit for edit in edits if edit.biased]:
        index = cells([(edit.row, edit.biased) for edit in some])
        biases = upload(_floats([edit.biases for edit in some]), device)
        logits.put_(index, logits.take(index) + biases)
    if some := [edit for edit in edits if edit.seen]:
        index = cells([(edit.row, edit.seen) for edit in some])
        lengths = [memoryview(edit.seen).nbytes // 4 for edit in some]
        repetition, frequency, presence = _floats([e.penalties for e in some]).reshape(-1, 3).T
        values, factors = logits.take(index), upload(repetition.repeat(lengths), device)
        values = torch.where(values > 0, values / factors, values * factors)
        if any(edit.counts for edit in some):
            counts = _floats([e.counts or bytes(4 * n) for e, n in zip(some, lengths, strict=True)])
            costs = frequency.repeat(lengths) * counts + presence.repeat(lengths) * (counts > 0)
            values -= upload(costs, device)
        logits.put_(index, values)
    if banned := [(edit.row, edit.banned) for edit in edits if edit.banned]:
        logits.view(-1).index_fill_(0, cells(banned), -torch.inf)
    for edit in edits:
        if edit.allowed:
            bits = ~np.frombuffer(edit.allowed, np.uint8)
            refused = np.unpackbits(bits, count=size, bitorder="little").view(np.bool_)
            logits[edit.row].masked_fill_(upload(refused, device), -torch.inf)


def _floats(parts: Sequence[Words]) -> npt.NDArray[np.float32]:
    return np.frombuffer(bytearray().join(parts), np.float32)
