"""Bias, penalties and bans in one upload and one launch, with a program for each row."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators

from collections.abc import Sequence

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from render_serve.kernels.edits import Edit
from render_serve.kernels.transfers import upload

_PARTS = tl.constexpr(len(Edit._fields) - 1)


@triton.jit
def _float(words):
    return words.to(tl.float32, bitcast=True)


@triton.jit
def _edit(logits, words, SIZE: tl.constexpr, STEP: tl.constexpr):
    """`words` starts with each edit's row and the starts of its parts, which lie end to end."""
    head = words + tl.program_id(0) * (_PARTS + 1)
    logits += tl.load(head).to(tl.int64) * SIZE
    biased, biases, seen = tl.load(head + 1), tl.load(head + 2), tl.load(head + 3)
    counts, banned, allowed = tl.load(head + 4), tl.load(head + 5), tl.load(head + 6)
    penalties = tl.load(head + 7)
    for first in range(0, biases - biased, STEP):
        index = first + tl.arange(0, STEP)
        live = index < biases - biased
        cells = logits + tl.load(words + biased + index, live, 0)
        bias = _float(tl.load(words + biases + index, live, 0))
        tl.store(cells, tl.load(cells, live, 0.0) + bias, live)
    tl.debug_barrier()  # Another thread may have the same token in the next part.
    repetition = _float(tl.load(words + penalties))
    frequency = _float(tl.load(words + penalties + 1))
    presence = _float(tl.load(words + penalties + 2))
    for first in range(0, counts - seen, STEP):
        index = first + tl.arange(0, STEP)
        live = index < counts - seen
        cells = logits + tl.load(words + seen + index, live, 0)
        count = _float(tl.load(words + counts + index, index < banned - counts, 0))
        value = tl.load(cells, live, 0.0)
        value = tl.where(value > 0, tl.div_rn(value, repetition), value * repetition)
        tl.store(cells, value - (frequency * count + tl.where(count > 0, presence, 0.0)), live)
    tl.debug_barrier()
    for first in range(0, allowed - banned, STEP):
        index = first + tl.arange(0, STEP)
        live = index < allowed - banned
        tl.store(logits + tl.load(words + banned + index, live, 0), float("-inf"), live)
    if penalties > allowed:
        for first in range(0, SIZE, 8 * STEP):
            token = first + tl.arange(0, 8 * STEP)
            bits = tl.load(words + allowed + token // 32, token < SIZE, -1)
            tl.store(logits + token, float("-inf"), ((bits >> (token % 32)) & 1) == 0)


def apply_edits(logits: Tensor, edits: Sequence[Edit]) -> None:
    heads = np.empty((len(edits), len(Edit._fields)), np.int32)
    parts = [part for edit in edits for part in edit[1:]]
    sizes = np.array([len(part) >> 2 if type(part) is bytes else len(part) for part in parts])
    heads[:, 0] = [edit.row for edit in edits]
    heads[:, 1:] = (sizes.cumsum() - sizes + heads.size).reshape(len(edits), -1)
    words = upload(np.frombuffer(bytearray().join([heads.data, *parts]), np.int32), logits.device)
    # A fused multiply-add would round the penalties otherwise than the host does.
    _edit[(len(edits),)](
        logits, words, SIZE=logits.shape[1], STEP=1024, num_warps=16, enable_fp_fusion=False
    )
