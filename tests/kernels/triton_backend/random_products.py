"""Holds the kernels for 8-bit weights and adapters to the reference, at seeded random shapes."""

import random
from functools import partial

import torch

from render_serve.bench.gpu_check.comparing import compare
from render_serve.bench.gpu_check.inputs import MoeShape
from render_serve.bench.gpu_check.product_checks import check_adapters, check_experts, check_linear
from render_serve.bench.gpu_check.product_inputs import LayerShape
from render_serve.kernels.triton_backend import linear

SIZES = (40, 64, 72, 192, 200, 576, 1088)
GROUPS = (0, 32, 64, 96, 128, 256)


def checks(draw):
    yield partial(check_linear, outputs=530, size=64, group=64, steps=[513])
    yield partial(check_linear, outputs=530, size=40, group=0, steps=[513])
    yield partial(check_linear, outputs=20, size=4160, group=128, steps=[1, 65])
    yield partial(check_adapters, shape=LayerShape(24, (16, 130)), ranks=[1, 512], tokens=20)
    yield partial(check_adapters, shape=LayerShape(136, (16,)), ranks=[5, 40], tokens=1025)
    for _ in range(15):
        size, group, tokens = draw.choice(SIZES), draw.choice(GROUPS), draw.choice((3, 17, 70))
        outputs = draw.randint(8, 140)
        yield partial(check_linear, outputs=outputs, size=size, group=group, steps=[tokens])
        shape = MoeShape(3, 2, draw.choice(SIZES[:5]), draw.choice(SIZES[:5]), draw.random() < 0.5)
        yield partial(check_experts, shape=shape, group=group, tokens=tokens)
        sizes = tuple(draw.choice((8, 100, 128, 129, 256)) for _ in range(draw.randint(1, 4)))
        ranks = [draw.choice((0, 1, 7, 16, 33)) for _ in range(draw.randint(1, 4))]
        yield partial(check_adapters, shape=LayerShape(size, sizes), ranks=ranks, tokens=tokens)


if __name__ == "__main__":
    linear._SCRATCH_BYTES = 1 << 14  # So that small layers go through it in pieces.
    draw = random.Random(0)
    for check in checks(draw):
        dtype = draw.choice((torch.float32, torch.float16, torch.bfloat16))
        print(check, dtype, flush=True)
        compare(check, torch.device("cpu"), dtype)
