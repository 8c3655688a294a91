"""SHAKE-128 (FIPS 202) on the device, so that a seed gives the random numbers of the host.

Its permutations follow one another, so latency is what counts: a warp holds one state, a lane in
each thread, and the lanes meet by shuffles.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators

from functools import cache

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from render_serve.kernels.transfers import upload

RATE = tl.constexpr(21)  # The lanes of 64 bits that each permutation gives.


@cache
def constants(device: torch.device) -> Tensor:
    """Each lane's rotation, and from index 32 each round's constant."""
    table = [0] * 56
    x, y, register = 1, 0, 1
    for step in range(24):
        table[x + 5 * y] = (step + 1) * (step + 2) // 2 % 64
        x, y = y, (2 * x + 3 * y) % 5
        for bit in range(7):
            table[32 + step] |= (register & 1) << (2**bit - 1)
            register = (register << 1) ^ (0x171 if register & 0x80 else 0)
    return upload(np.array(table, np.uint64).view(np.int64), device)


@triton.jit
def _before_pi(x, y):
    return (x + 3 * y) % 5 + 5 * (x % 5)


@triton.jit
def squeeze(first, second, table, out, live, BLOCKS: tl.constexpr, ROWS: tl.constexpr):
    """Stores BLOCKS * RATE lanes for keys of two. All but `table` are [ROWS, 1]."""
    lane = tl.broadcast_to(tl.arange(0, 32)[None, :], (ROWS, 32))
    x, y = lane % 5, lane // 5 % 5
    turn = tl.load(table + lane).to(tl.uint64)
    back = (64 - turn) & 63
    padding = tl.where(lane == 2, 0x1F, 0).to(tl.uint64) | ((lane == RATE - 1).to(tl.uint64) << 63)
    state = tl.where(lane == 0, first, tl.where(lane == 1, second, 0)).to(tl.uint64) | padding
    up, up2, up4 = (lane + 5) % 25, (lane + 10) % 25, (lane + 20) % 25
    left, right = (x + 4) % 5, (x + 1) % 5
    own, next1, next2 = _before_pi(x, y), _before_pi(x + 1, y), _before_pi(x + 2, y)
    up3, leads = (lane + 15) % 25, lane == 0
    for block in range(BLOCKS):
        for step in range(24):
            constant = tl.load(table + (32 + step)).to(tl.uint64)
            parity = state ^ tl.gather(state, up, 1) ^ tl.gather(state, up2, 1)
            parity ^= tl.gather(state, up3, 1) ^ tl.gather(state, up4, 1)
            state ^= tl.gather(parity, left, 1) ^ tl.gather(
                (parity << 1) | (parity >> 63), right, 1
            )
            state = (state << turn) | (state >> back)
            last = tl.gather(state, next2, 1)
            state = tl.gather(state, own, 1) ^ last ^ (tl.gather(state, next1, 1) & last)
            state = tl.where(leads, state ^ constant, state)
        tl.store(out + block * RATE + lane, state.to(tl.int64), live & (lane < RATE))
