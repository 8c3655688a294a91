"""Compiles the products of models with 8-bit weights and adapters, as `compile_for_h100` does."""

import json
import sys
from math import prod

import torch

from render_serve.engine_worker.core.sizing import new_caches, run_trial, warm_up
from render_serve.engine_worker.models.adapters import random_adapter
from render_serve.engine_worker.models.config import parse_config
from render_serve.engine_worker.models.model import Model
from render_serve.kernels.fp8 import Fp8
from render_serve.kernels.triton_backend import linear
from render_serve.kernels.triton_backend.backend import TritonKernels
from tests.kernels.triton_backend.compile_for_h100 import (
    META,
    MODELS,
    NoWeights,
    compile_only,
    describe,
)

STEPS = (3, 15, 17, 48, 65, 129, 200, 257, 384, 385, 511, 513, 1000, 1025, 1999)


class NoAttention(TritonKernels):
    def attention(self, q, *args, **kwargs):
        return q


class NoFp8Weights(NoWeights):
    def __init__(self, group):
        self._group = group

    def read_matrix(self, name, *shape, index=None):
        rows, inputs = shape[-2:]
        values = torch.empty((rows, inputs), device=META, dtype=torch.float8_e4m3fn)
        groups = -(-inputs // (self._group or inputs))
        return Fp8(values, torch.empty((rows, groups), device=META), self._group)


def main(capability, dtype, group, *names):
    compiled, grids = compile_only(int(capability)), []
    kernels = NoAttention(META, getattr(torch, dtype))
    launch = linear._multiply.run
    linear._multiply.run = lambda *args, **kwargs: (
        grids.append(prod(kwargs["grid"])),
        launch(*args, **kwargs),
    )
    late = []
    for name in names:
        config = parse_config(MODELS[name])
        adapters = [random_adapter(str(rank), rank, config, 0) for rank in (3, 40)]
        model = Model(config, NoFp8Weights(int(group)), kernels, adapters)
        caches = new_caches(model, 125, 16)
        warm_up(model, caches, 2001)
        warm = len(compiled)
        for tokens in STEPS:
            run_trial(model, caches, tokens)
        late += [kernel.name for kernel in list(compiled)[warm:]]
    facts = [{**describe(k), "converts": "e4m3x2" in k.asm["ptx"]} for k in compiled]
    print(json.dumps({"kernels": facts, "while_serving": late, "first_grids": grids[:4]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
