"""The whole engine on the Triton kernels: against the reference on small models, and timed."""

import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from render_serve.bench.gpu_check.inputs import Cases
from render_serve.engine_worker.core.engine import Engine
from render_serve.engine_worker.core.graphs import DecodeGraphs
from render_serve.engine_worker.core.job import Job
from render_serve.engine_worker.engine_options import EngineOptions
from render_serve.engine_worker.models.loader import random_model
from render_serve.engine_worker.sampling.adjustments import adjust
from render_serve.engine_worker.sampling.sampler import pick_batched, pick_on_host
from render_serve.engine_worker.sampling.state import SamplingState
from render_serve.kernels.select import select_kernels
from render_serve.protocol.engine import SamplingParams, TokenDelta, TokenRequest
from render_serve.protocol.errors import ServeError

Config = Mapping[str, Any]


def _config(
    model_type: str, layers: int, hidden: int, width: int, heads: tuple[int, int, int], **more: Any
) -> Config:
    names = ("num_attention_heads", "num_key_value_heads", "head_dim")
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": width}
    fixed = {"model_type": model_type, "vocab_size": 300, "max_position_embeddings": 16384}
    return fixed | sizes | dict(zip(names, heads, strict=True)) | more


_MOE = {"num_local_experts": 4, "num_experts_per_tok": 2}
_TINY_GPT_OSS = _config("gpt_oss", 2, 32, 32, (2, 1, 16), sliding_window=9, **_MOE)
_TINY_QWEN3 = _config("qwen3", 2, 256, 512, (8, 2, 128))
_LLAMA_8B = _config("llama", 32, 4096, 14336, (32, 8, 128), vocab_size=128256)
_QWEN3_30B_PART = _config(
    "qwen3_moe", 4, 2048, 768, (32, 4, 128),
    vocab_size=151936, num_local_experts=128, num_experts_per_tok=8,
)  # fmt: skip


def engine_checks(device: torch.device) -> Cases:
    yield "sampler", partial(_check_sampler, device)
    yield "engine, gpt-oss, float32", partial(_check_engine, _TINY_GPT_OSS, device, torch.float32)
    if device.type == "cuda":
        yield "engine, Qwen3, bfloat16", partial(_check_engine, _TINY_QWEN3, device, torch.bfloat16)


def engine_timings(device: torch.device) -> Cases:
    if device.type == "cpu":
        yield "engine speed, tiny", partial(_time, _TINY_GPT_OSS, device, 2, 1, (1,))
        return
    for name, config in (("Llama 8B", _LLAMA_8B), ("4 layers of Qwen3 30B", _QWEN3_30B_PART)):
        yield f"engine speed, {name}", partial(_time, config, device, 512, 32, (1, 32, 256))


def _request(tokens: Any, **sampling: Any) -> TokenRequest:
    params = SamplingParams(ignore_eos=True, **sampling)
    return TokenRequest(request_id="", token_ids=np.array(tokens, np.uint32), sampling=params)


def _run(engine: Engine, requests: list[TokenRequest]) -> list[list[TokenDelta]]:
    deltas: dict[Job, list[TokenDelta]] = {engine.add(request): [] for request in requests}
    while engine.busy:
        for job, result in engine.step():
            if isinstance(result, ServeError):
                raise result
            deltas[job].append(result)
    return list(deltas.values())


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
    length, count, new = (300, 11, 40) if device.type == "cuda" else (18, 3, 3)
    options = EngineOptions(kv_cache_memory_bytes=64 << 20, max_num_seqs=16)
    model = random_model(config, select_kernels("triton", device, dtype))
    engine = Engine(model, replace(options, max_num_batched_tokens=length - 2))
    if device.type == "cpu":  # The same padded inputs, run eagerly.
        engine.graphs = DecodeGraphs(model, engine.caches, 4, 400, capture=lambda step: step)
    stem = np.random.default_rng(0).integers(0, 300, length).tolist()
    prompts = [[*stem, *range(row)] for row in range(count)]
    made = _run(
        engine,
        [
            _request(prompt, max_tokens=new + row, logprobs=0, temperature=row % 2, seed=row)
            for row, prompt in enumerate(prompts)
        ],
    )
    if engine.pool.available != engine.pool.num_blocks:
        raise AssertionError("blocks were lost")

    plain = Engine(random_model(config, select_kernels("torch", "cpu", torch.float32)), options)
    errors = []
    for prompt, deltas in zip(prompts, made, strict=True):
        ours = [item.chosen for delta in deltas for item in delta.logprobs or ()]
        whole = _request([*prompt, *(x.token_id for x in ours)], max_tokens=0, prompt_logprobs=0)
        scores = _run(plain, [whole])[0][0].prompt_logprobs or ()
        theirs = [item.chosen for item in scores[len(prompt) :] if item]
        errors += [abs(a.logprob - b.logprob) for a, b in zip(ours, theirs, strict=True)]
    if not np.max(errors) <= (1e-3 if dtype == torch.float32 else 0.15):
        raise AssertionError(f"logprobs are off by up to {np.max(errors):.2g}")
    if engine.graphs is None:
        raise AssertionError("no graphs were captured")
    return f"{len(errors)} logprobs within {max(errors):.1e}"


def _time(
    config: Config, device: torch.device, length: int, steps: int, batches: tuple[int, ...]
) -> str:
    model = random_model(config, select_kernels("triton", device, torch.bfloat16))
    engine, rng = Engine(model, EngineOptions()), np.random.default_rng(0)
    lines = [f"the cache holds {engine.pool.num_blocks * engine.pool.block_size} tokens"]

    def prompts(count: int, **sampling: Any) -> list[TokenRequest]:
        rows = rng.integers(0, model.config.vocab_size, (count, length))
        return [_request(row, **sampling) for row in rows]

    many = min(batches[-1], 32)
    _run(engine, prompts(many, max_tokens=1))
    began = time.perf_counter()
    _run(engine, prompts(many, max_tokens=1))
    lines.append(f"prefill: {many * length / (time.perf_counter() - began):.0f} tokens/s")
    # Random weights give flat logits, which are the worst case for top-p.
    for name, sampling in (("greedy", {"temperature": 0}), ("top-p", {"top_p": 0.9})):
        for batch in batches:
            jobs = [engine.add(request) for request in prompts(batch, **sampling)]
            # A smaller GPU may not hold the whole batch: then it runs as many as fit.
            for _ in range(batch * length // engine.scheduler.token_budget + 2):
                engine.step()
            began = time.perf_counter()
            tokens = sum(len(engine.step()) for _ in range(steps))
            seconds = time.perf_counter() - began
            lines.append(
                f"decode, batch {batch}, {name}: {seconds / steps * 1e3:.2f} ms a step, "
                f"{tokens / seconds:.0f} tokens/s"
            )
            for job in jobs:
                engine.abort(job)
    return "\n        ".join(lines)
