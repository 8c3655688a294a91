"""Compiles for sm_90, with no GPU, each kernel that a model's steps would launch.

Tensors are on the meta device and go through Triton's own launcher up to the launch, so the
variants, with their specialised arguments, are the real ones. A meta tensor has no values, so
code that waited for the device would fail here. Prints one JSON line for each variant.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from render_serve.bench.gpu_check.inputs import padded
from render_serve.engine_worker.core.sizing import new_caches, warm_up
from render_serve.engine_worker.models.config import parse_config
from render_serve.engine_worker.models.model import Model
from render_serve.engine_worker.models.weights import Weights
from render_serve.kernels.batches import make_batch
from render_serve.kernels.interface import Routing
from render_serve.kernels.triton_backend.backend import TritonKernels
from tests.support.checkpoints import tiny_config

META = torch.device("meta")
KEYS = (
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
)


def config(model_type, *sizes, **more):
    return tiny_config(
        model_type, num_hidden_layers=1, **dict(zip(KEYS, sizes, strict=True)), **more
    )


MODELS = {
    "llama-8b": config("llama", 4096, 14336, 32, 8, 128),
    "gpt-oss-20b": config(
        "gpt_oss", 2880, 2880, 64, 8, 64,
        num_local_experts=32, num_experts_per_tok=4, sliding_window=128, swiglu_limit=7.0,
    ),
    "qwen3-30b": config(
        "qwen3_moe", 2048, 6144, 32, 4, 128,
        num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768,
    ),
    "mixtral": config("mixtral", 4096, 14336, 32, 8, 128, num_local_experts=8, sliding_window=4096),
    "qwen2-7b": config("qwen2", 3584, 18944, 28, 4, 128),
    "smollm2": config("llama", 576, 1536, 9, 3, 64),
    "granite-1b": config(
        "granitemoe", 1024, 512, 16, 8, 64, num_local_experts=32, num_experts_per_tok=8
    ),
    "odd-heads": config("llama", 3200, 8640, 32, 32, 100),
    "wide-heads": config("llama", 2048, 8192, 8, 1, 256),
    **{
        name: {"model_type": "idefics3", "scale_factor": scale,
               "text_config": config("llama", 576, 1536, 9, 3, 64),
               "vision_config": {"num_hidden_layers": 1, **tower}}
        for name, scale, tower in [
            ("smolvlm-256m", 4, {"hidden_size": 768, "num_attention_heads": 12,
                                 "image_size": 512, "patch_size": 16}),
            ("smolvlm-2b", 3, {"intermediate_size": 4304, "image_size": 384, "patch_size": 14}),
        ]
    },
}  # fmt: skip
STEPS = (
    *([(length - 1, length)] * count for length in (1, 1000) for count in (1, 3, 16, 200)),
    *([(0, count)] for count in (2, 33, 65, 257, 1025)),
    [(0, 2000), (999, 1000)],
)


class NoWeights(Weights):
    def first(self, *names):
        return names[0]

    def read(self, name, *shape, packed=False):
        return torch.empty(shape, device=META, dtype=torch.bfloat16)


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared": kernel.metadata.shared,
        "tensor_cores": "wgmma.mma_async" in ptx or "mma.sync" in ptx,
        "async_copies": len(re.findall(r"cp\.async\.cg", ptx)),
    }


def compile_only(capability=90):
    """From now on a launch only compiles. Each new variant joins the keys of the returned dict."""
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    compiled, run = {}, triton.JITFunction.run

    def launch(self, *args, warmup, **kwargs):
        compiled.setdefault(run(self, *args, warmup=True, **kwargs))

    triton.JITFunction.run = launch
    return compiled


def main(dtype, *names):
    compiled = compile_only()

    def report(model, while_serving=False):
        for kernel, seen in compiled.items():
            if not seen:
                compiled[kernel] = True
                facts = {"model": model, "while_serving": while_serving, **describe(kernel)}
                print(json.dumps(facts))

    kernels = TritonKernels(META, getattr(torch, dtype))
    for name in names or MODELS:
        model = Model(parse_config(MODELS[name]), NoWeights(), kernels)
        caches = new_caches(model, 125, 16)
        warm_up(model, caches, 2001)
        report(name)
        for spans in STEPS:
            batch = make_batch(spans, [range(125)] * len(spans), 16, META)
            for one in (batch, padded(batch, len(batch.slots) + 7, len(spans) + 2)):
                model.forward(one.positions, one, caches)
        if model.tower:
            model.tower.trial()
        report(name, while_serving=True)
    logits = torch.empty((len(batch.slots), 256), device=META, dtype=kernels.dtype)
    kernels.route(logits, Routing(8, "sigmoid", False, logits[0].float()), batch)
    report("sigmoid")


if __name__ == "__main__":
    main(*sys.argv[1:])
