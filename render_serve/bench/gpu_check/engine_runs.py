"""The whole engine on the Triton kernels, against the reference on small models."""

from dataclasses import replace
from functools import partial
from typing import Any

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
)
from render_serve.engine_worker.core.engine import Engine
from render_serve.engine_worker.core.graphs import DecodeGraphs
from render_serve.engine_worker.core.out_of_memory import StepOutOfMemory
from render_serve.engine_worker.engine_options import EngineOptions
from render_serve.engine_worker.models.loader import random_model
from render_serve.engine_worker.sampling.adjustments import adjust
from render_serve.engine_worker.sampling.sampler import pick_batched, pick_on_host
from render_serve.engine_worker.sampling.state import SamplingState
from render_serve.kernels.select import select_kernels
from render_serve.protocol.engine import SamplingParams
from render_serve.protocol.images import ImageFile, ImageSpan


def engine_checks(device: torch.device) -> Cases:
    yield "sampler", partial(_check_sampler, device)
    yield "engine, gpt-oss, float32", partial(_check_engine, TINY_GPT_OSS, device, torch.float32)
    yield "engine, images, float32", partial(_check_images, TINY_IDEFICS3, device, torch.float32)
    if device.type == "cuda":
        yield "engine, SmolVLM", partial(_check_images, SMOLVLM_PART, device, torch.bfloat16)
        yield "engine, Qwen3, bfloat16", partial(_check_engine, TINY_QWEN3, device, torch.bfloat16)
        yield "engine, a full GPU", partial(_check_full_gpu, device)


def _check_sampler(device: torch.device) -> str:
    settings: list[dict[str, Any]] = [
        {"temperature": 0, "logit_bias": {7: 50.0}},
        {"temperature": 0.7, "top_p": 0.9},
        {"top_k": 20, "repetition_penalty": 3.0},
        {"min_p": 0.05, "top_p": 0.5, "min_tokens": 1},
    ]
    prompt = np.arange(0, 5000, 2, dtype=np.uint32)
    states = [
        SamplingState(SamplingParams(seed=row, **settings[row % 4]), prompt, range(1000))
        for row in range(32)
    ]
    host = torch.randn((len(states), 5003), generator=torch.Generator().manual_seed(0)) * 3
    moved = host.to(device, copy=True)
    for logits in (host, moved):
        adjust(logits, list(enumerate(states)))
    got, wanted = pick_batched(moved, states)[0], pick_on_host(host, states)[0]
    if got != wanted:
        raise AssertionError(f"drew {got}, not {wanted}")
    return f"{len(got)} draws equal the host's"


def _check_engine(config: Config, device: torch.device, dtype: torch.dtype) -> str:
    """Generates with chunks, shared prefixes and padded graphs; the reference scores the result."""
    length, count, new = (1300, 40, 40) if device.type == "cuda" else (18, 3, 3)
    options = EngineOptions(kv_cache_memory_bytes=64 << 20, max_num_seqs=48)
    model = random_model(config, select_kernels("triton", device, dtype))
    engine = Engine(model, replace(options, max_num_batched_tokens=length - 2))
    if device.type == "cpu":  # The same padded inputs, run eagerly.
        engine.graphs = DecodeGraphs(model, engine.caches, 4, 400, lambda step: step)
    stem = np.random.default_rng(0).integers(0, 300, length).tolist()
    prompts = [[*stem, *[row] * (row * 37 % (length // 5))] for row in range(count)]
    requests = [
        request(prompt, max_tokens=new + row, logprobs=0, temperature=row % 2, seed=row)
        for row, prompt in enumerate(prompts)
    ]
    made = run(engine, requests, staggered=True)
    if engine.pool.available != engine.pool.num_blocks:
        raise AssertionError("blocks were lost")

    plain = Engine(random_model(config, select_kernels("torch", "cpu", torch.float32)), options)
    errors = []
    for prompt, deltas in zip(prompts, made, strict=True):
        ours = [item.chosen for delta in deltas for item in delta.logprobs or ()]
        whole = request([*prompt, *(x.token_id for x in ours)], max_tokens=0, prompt_logprobs=0)
        scores = run(plain, [whole])[0][0].prompt_logprobs or ()
        theirs = [item.chosen for item in scores[len(prompt) :] if item]
        errors += [abs(a.logprob - b.logprob) for a, b in zip(ours, theirs, strict=True)]
    if not np.max(errors) <= (1e-3 if dtype == torch.float32 else 0.15):
        raise AssertionError(f"logprobs are off by up to {np.max(errors):.2g}")
    if engine.graphs is None:
        raise AssertionError("no graphs were captured")
    return f"{len(errors)} logprobs within {max(errors):.1e}"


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
        engine = Engine(model, options, cutter=NoiseCutter(tower.image_size))
        if kernels.name == "triton" and device.type == "cpu":
            engine.graphs = DecodeGraphs(model, engine.caches, 1, 400, lambda step: step)
        image = ImageSpan(ImageFile("", 1, 1, ""), 1, len(prompt), tower.image_token_id, (), "")
        one = request(prompt, max_tokens=2, logprobs=0, prompt_logprobs=0, logit_bias={7: 100.0})
        first, second = run(engine, [replace(one, images=[image])])[0]
        items = [*(first.prompt_logprobs or ()), *(first.logprobs or ()), *(second.logprobs or ())]
        scores.append([item.chosen.logprob for item in items if item])
    error = np.abs(np.subtract(scores[0], scores[1])).max()
    if not error <= (1e-3 if dtype == torch.float32 else 0.15):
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
