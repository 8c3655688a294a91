"""The whole engine on the Triton kernels, with its default flags, on small models."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

from render_serve.bench.gpu_check.inputs import Cases
from render_serve.bench.gpu_check.models import (
    SMOLVLM_PART,
    TINY_GPT_OSS,
    TINY_IDEFICS3,
    TINY_QWEN3,
    Config,
    NoiseCutter,
    request,
    run,
    start,
)
from render_serve.bench.gpu_check.tokens import LOGPROB_TOLERANCE, check_tokens
from render_serve.engine_worker.core.engine import Engine
from render_serve.engine_worker.core.out_of_memory import StepOutOfMemory
from render_serve.engine_worker.engine_options import EngineOptions
from render_serve.engine_worker.models.loader import random_model
from render_serve.kernels.select import select_kernels
from render_serve.protocol.images import ImageFile, ImageSpan


def engine_checks(device: torch.device) -> Cases:
    yield "engine, gpt-oss, float32", partial(check_tokens, TINY_GPT_OSS, device, torch.float32)
    yield "engine, images, float32", partial(_check_images, TINY_IDEFICS3, device, torch.float32)
    if device.type == "cuda":
        yield "engine, SmolVLM", partial(_check_images, SMOLVLM_PART, device, torch.bfloat16)
        yield "engine, Qwen3, bfloat16", partial(check_tokens, TINY_QWEN3, device, torch.bfloat16)
        yield "engine, a full GPU", partial(_check_full_gpu, device)


def _check_images(config: Config, device: torch.device, dtype: torch.dtype) -> str:
    """The prompt ends inside its image, and that token runs alone, as a graph's steps do."""
    scores = []
    for kernels in (
        select_kernels("triton", device, dtype),
        select_kernels("torch", "cpu", torch.float32),
    ):
        model = random_model(config, kernels)
        tower = model.config.vision
        assert tower is not None
        prompt = [*range(17 - tower.tile_tokens % 16), *[tower.image_token_id] * tower.tile_tokens]
        options = EngineOptions(
            kv_cache_memory_bytes=16 << 20, max_num_seqs=2, max_num_batched_tokens=16
        )
        engine = start(model, options, NoiseCutter(tower.image_size))
        image = ImageSpan(ImageFile("", 1, 1, ""), 1, len(prompt), tower.image_token_id, (), "")
        one = request(prompt, max_tokens=2, logprobs=0, prompt_logprobs=0, logit_bias={7: 100.0})
        first, second = run(engine, [replace(one, images=[image])])[0]
        items = [*(first.prompt_logprobs or ()), *(first.logprobs or ()), *(second.logprobs or ())]
        scores.append([item.chosen.logprob for item in items if item])
    error = np.abs(np.subtract(scores[0], scores[1])).max()
    if not error <= LOGPROB_TOLERANCE[dtype]:
        raise AssertionError(f"logprobs are off by up to {error:.2g}")
    return f"{len(scores[0])} logprobs within {error:.1e}"


def _check_full_gpu(device: torch.device) -> str:
    """Torch's allocator is held to what it has, so other users of the GPU are not starved."""
    model = random_model(TINY_QWEN3, select_kernels("triton", device, torch.bfloat16))
    engine = Engine(model, EngineOptions(kv_cache_memory_bytes=64 << 20, max_num_seqs=8))
    engine.add(request([1] * 8000))
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.0, device)
    try:
        engine.step()
    except StepOutOfMemory as error:
        return str(error)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, device)
    raise AssertionError("a step ran without memory")
