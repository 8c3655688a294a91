"""The sampler on the Triton and torch kernels, against the host's."""

from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from render_serve.bench.gpu_check.inputs import Cases
from render_serve.engine_worker.sampling.grammar import Grammar
from render_serve.engine_worker.sampling.sampler import Picks, draw
from render_serve.engine_worker.sampling.state import SamplingState
from render_serve.kernels.select import select_kernels
from render_serve.protocol.engine import SamplingParams

_SETTINGS: list[dict[str, Any]] = [
    {"temperature": 0, "logit_bias": {7: 50.0}},
    {"temperature": 1.3, "min_tokens": 9},
    {"temperature": 0.7, "top_p": 0.9},
    {"top_k": 20, "repetition_penalty": 3.0, "logit_bias": {2: 9.0, 3: 9.0}},
    {"min_p": 0.05, "top_p": 0.5, "presence_penalty": -2.0, "frequency_penalty": -1.5},
    {"top_k": 700, "top_p": 0.8},
]


def sampling_checks(device: torch.device) -> Cases:
    yield "sampler", partial(_check_draws, device, "triton", 5003, 1)
    yield "sampler, logits that are not finite", partial(_check_overflow, device)
    if device.type == "cuda":
        for name, size in product(("triton", "torch"), (49152, 151936, 262144)):
            yield f"sampler, {name}, {size} tokens", partial(_check_draws, device, name, size, 8)


class _FixedGrammar(Grammar):
    def __init__(self, mask: bytes) -> None:
        self._mask, self._tokens, self.active = mask, [], True

    def allowed(self) -> bytes:
        return self._mask


def sampling_state(seed: int, size: int, masked: bool = False, **params: Any) -> SamplingState:
    """After a prompt of 2,500 distinct tokens. If `masked`, a grammar allows half the tokens."""
    mask = np.random.default_rng(seed).bytes(-(-size // 32) * 4)
    sampling = SamplingParams(seed=-seed, **params)
    prompt = np.arange(0, 5000, 2, dtype=np.uint32) % size
    state = SamplingState(sampling, prompt, range(99), _FixedGrammar(mask) if masked else None)
    for token in (2, 5, 5, 5, 301):
        state.advance(token)
    return state


def _without_waiting(logits: Tensor, states: list[SamplingState], name: str) -> Picks:
    kernels = select_kernels(name, logits.device, torch.float32)
    if logits.is_cuda:
        torch.cuda.set_sync_debug_mode("error")
    try:
        draws = draw(logits, states, kernels)
    finally:
        if logits.is_cuda:
            torch.cuda.set_sync_debug_mode("default")
    picks = draws.result()
    for token, marked in zip(draws.tokens.tolist(), picks.tokens, strict=True):
        if not 0 <= token < logits.shape[1] or marked not in (token, -1):
            raise AssertionError(f"the device has the token {token}, and the host {marked}")
    return picks


def _check_draws(device: torch.device, name: str, size: int, repeats: int) -> str:
    """Peaked rows, and flat ones that are masked and rounded to bfloat16, so full of ties."""
    cases = list(product(_SETTINGS, (False, True))) * repeats
    report = {"logprobs": 3, "logprobs_mode": "processed_logprobs"}
    states = [
        sampling_state(row, size, flat, **settings, **report)
        for row, (settings, flat) in enumerate(cases)
    ]
    logits = torch.randn((len(states), size), generator=torch.Generator().manual_seed(0)) * 3
    logits[1::2] = (logits[1::2] / 6).bfloat16()
    got = _without_waiting(logits.to(device, copy=True), states, name)
    wanted = _without_waiting(logits, states, "torch")
    if got.tokens != wanted.tokens:
        raise AssertionError(f"drew {got.tokens}, not {wanted.tokens}")
    for row, ours in got.logprobs.items():
        theirs = wanted.logprobs[row]
        pairs = zip([ours.chosen, *ours.top], [theirs.chosen, *theirs.top], strict=True)
        if not all(abs(a.logprob - b.logprob) < 1e-3 for a, b in pairs):
            raise AssertionError(f"row {row} has the logprobs {ours}, not {theirs}")
    return f"{len(states)} draws equal the host's"


def _check_overflow(device: torch.device) -> str:
    cases = list(product((torch.nan, torch.inf, -torch.inf), _SETTINGS[0::5]))
    logits = torch.tensor([[value] * 600 for value, _ in cases])
    logits[1::2, 1:] = -torch.inf  # One bad logit spoils a row too.
    states = [sampling_state(0, 600, **settings) for _, settings in cases]
    with np.errstate(all="ignore"):
        tokens = _without_waiting(logits.to(device), states, "triton").tokens
    if tokens != [-1] * len(cases):
        raise AssertionError(f"drew {tokens}")
    return f"{len(cases)} rows are marked"
