"""What the kernels that multiply matrices share."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators

from typing import NamedTuple

import triton
import triton.language as tl

INTERPRETED: bool = triton.knobs.runtime.interpret
_WIDEN = tl.constexpr(INTERPRETED)


class Tile(NamedTuple):
    """Every tile fits in 99 KB of shared memory, which all GPUs since Ampere have."""

    rows: int
    columns: int
    warps: int
    stages: int
    depth: int = 0


# Triton's own versions of these two take microseconds a call, which eager steps would feel.
def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


@triton.jit
def dot(a, b, total):
    """`total + a @ b`, in float32. Float32 inputs keep their precision, rather than TF32's."""
    if _WIDEN:  # The interpreter multiplies bfloat16 as if it were integers.
        a = a.to(tl.float32)
        b = b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="ieee")
