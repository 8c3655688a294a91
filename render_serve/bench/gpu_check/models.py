"""The models that the engine runs with random weights, and how requests are put to it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from render_serve.engine_worker.core.engine import Engine
from render_serve.engine_worker.core.graphs import StepGraphs
from render_serve.engine_worker.core.job import Job
from render_serve.engine_worker.core.pictures import Cutter, Pixels
from render_serve.engine_worker.engine_options import EngineOptions
from render_serve.engine_worker.models.model import Model
from render_serve.protocol.engine import SamplingParams, TokenDelta, TokenRequest
from render_serve.protocol.errors import ServeError
from render_serve.protocol.images import ImageSpan

Config = Mapping[str, Any]


def _config(
    model_type: str, layers: int, hidden: int, width: int, heads: tuple[int, int, int], **more: Any
) -> Config:
    names = ("num_attention_heads", "num_key_value_heads", "head_dim")
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": width}
    fixed = {"model_type": model_type, "vocab_size": 300, "max_position_embeddings": 16384}
    return fixed | sizes | dict(zip(names, heads, strict=True)) | more


_MOE = {"num_local_experts": 4, "num_experts_per_tok": 2}
TINY_GPT_OSS = _config("gpt_oss", 2, 32, 32, (2, 1, 16), sliding_window=9, **_MOE)
TINY_LLAMA = _config("llama", 1, 32, 32, (2, 1, 16))
TINY_QWEN3 = _config("qwen3", 2, 256, 512, (8, 2, 128))
TINY_QWEN3_MOE = _config("qwen3_moe", 2, 64, 64, (4, 2, 32), **_MOE)
LLAMA_1B = _config("llama", 16, 2048, 8192, (32, 8, 64), vocab_size=128256)
LLAMA_8B = _config("llama", 32, 4096, 14336, (32, 8, 128), vocab_size=128256)
QWEN3_30B_PART = _config(
    "qwen3_moe", 4, 2048, 768, (32, 4, 128),
    vocab_size=151936, num_local_experts=128, num_experts_per_tok=8,
)  # fmt: skip


def _with_tower(text: Config, scale: int, **sizes: int) -> Config:
    fixed = {"model_type": "idefics3", "image_token_id": 299, "scale_factor": scale}
    return fixed | {"text_config": text, "vision_config": sizes}


TINY_IDEFICS3 = _with_tower(
    TINY_LLAMA, 2, num_hidden_layers=1, hidden_size=32, intermediate_size=32,
    num_attention_heads=2, image_size=8, patch_size=2,
)  # fmt: skip
SMOLVLM_PART = _with_tower(
    _config("llama", 2, 576, 1536, (9, 3, 64)), 4, num_hidden_layers=2, hidden_size=768,
    num_attention_heads=12, image_size=512, patch_size=16,
)  # fmt: skip


class NoiseCutter:
    """Gives every image one tile of noise, so that the check needs no Pillow."""

    scale: Sequence[float] = (2 / 255,) * 3
    shift: Sequence[float] = (-1.0,) * 3

    def __init__(self, side: int) -> None:
        self._shape = (1, side, side, 3)

    def count(self, image: ImageSpan) -> int:
        return 1

    def check(self, image: ImageSpan) -> None:
        pass

    def cut(self, image: ImageSpan) -> Pixels:
        return np.random.default_rng(image.start).integers(0, 256, self._shape, np.uint8)


def start(model: Model, options: EngineOptions, cutter: Cutter | None = None) -> Engine:
    """In the interpreter too, steps overlap and are padded, though the graphs run eagerly."""
    engine = Engine(model, options, cutter=cutter)
    if model.kernels.name == "triton" and model.kernels.device.type == "cpu":
        engine.overlap = options.async_scheduling
        if not options.enforce_eager:
            engine.graphs = StepGraphs(model, engine.caches, 4, 16, 400, lambda step: step)
    return engine


def request(tokens: Any, adapter: str | None = None, **sampling: Any) -> TokenRequest:
    params = SamplingParams(ignore_eos=True, **sampling)
    token_ids = np.array(tokens, np.uint32)
    return TokenRequest(request_id="", token_ids=token_ids, sampling=params, adapter=adapter)


def run(
    engine: Engine, requests: list[TokenRequest], staggered: bool = False
) -> list[list[TokenDelta]]:
    """Staggered, two requests join each step, so that prompts run beside decoding."""
    deltas: dict[Job, list[TokenDelta]] = {}
    while (left := requests[len(deltas) :]) or engine.busy:
        deltas |= {engine.add(one): [] for one in (left[:2] if staggered else left)}
        for job, result in engine.step():
            if isinstance(result, ServeError):
                raise result
            deltas[job].append(result)
    return list(deltas.values())
