import math
import random
from collections import Counter

import numpy as np
import pytest
import torch

from render_serve.engine_worker.sampling.sampler import draw, settings_of
from render_serve.engine_worker.sampling.state import SamplingState
from render_serve.kernels.draws import GROUP, draw_batched, race_times
from render_serve.kernels.reference import TorchKernels
from render_serve.protocol.engine import SamplingParams

VOCAB = 600
EOS = 2


class BatchedKernels(TorchKernels):
    """Draws as the torch kernels do on a GPU."""

    def draw(self, logits, settings):
        return draw_batched(logits, settings)


HOST, BATCHED = (
    kind(torch.device("cpu"), torch.float32) for kind in (TorchKernels, BatchedKernels)
)
on_both = pytest.mark.parametrize("kernels", [HOST, BATCHED], ids=["host", "batched"])


def sample(logits, states, kernels=HOST):
    return draw(logits, states, kernels).result()


def state(prompt=(1,), output=(), **sampling):
    made = SamplingState(SamplingParams(**sampling), np.array(prompt, np.uint32), [EOS])
    for token in output:
        made.advance(token)
    return made


def random_logits(seed, rows=1, scale=3.0):
    return torch.randn((rows, VOCAB), generator=torch.Generator().manual_seed(seed)) * scale


def reference(logits, params, prompt, output):
    """The distribution to draw from, as {token: probability}, written the slow way."""
    scores, counts = dict(enumerate(logits.tolist())), Counter(output)
    for token, bias in params.logit_bias.items():
        scores[token] += bias
    for token in {*prompt, *output}:
        scores[token] *= params.repetition_penalty ** (-1 if scores[token] > 0 else 1)
    for token, count in counts.items():
        scores[token] -= params.presence_penalty + params.frequency_penalty * count
    if len(output) < params.min_tokens:
        del scores[EOS]
    ranked = sorted(scores, key=scores.get, reverse=True)
    weights = {t: math.exp((scores[t] - scores[ranked[0]]) / params.temperature) for t in ranked}
    ranked = [token for token in ranked if weights[token] >= params.min_p][: params.top_k or None]
    kept, wanted, mass = [], params.top_p * sum(weights[token] for token in ranked), 0.0
    for token in ranked:
        if not kept or mass < wanted or params.top_p == 1:
            kept.append(token)
            mass += weights[token]
    return {token: weights[token] / mass for token in kept}


def random_case(seed):
    rng = random.Random(seed)
    choices = {
        "temperature": [0.5, 1.0, 1.7],
        "top_p": [1.0, 0.95, 0.5, 0.0],
        "top_k": [0, 0, 1, 40, 10**9],
        "min_p": [0.0, 0.0, 0.05],
        "repetition_penalty": [1.0, 1.5, 0.8],
        "presence_penalty": [0.0, 1.0],
        "frequency_penalty": [0.0, -0.5, 0.7],
        "min_tokens": [0, 1000],
        "logit_bias": [{}, {EOS: 9.0, 5: -3.0}],
    }
    sampling = {name: rng.choice(values) for name, values in choices.items()}
    return rng.choices(range(VOCAB), k=200), rng.choices(range(100), k=150), sampling


@on_both
def test_a_mixed_batch_equals_the_plain_reference(kernels):
    cases = [random_case(seed) for seed in range(120)]
    states = [
        state(
            prompt, output, seed=row, logprobs=128, logprobs_mode="processed_logprobs", **sampling
        )
        for row, (prompt, output, sampling) in enumerate(cases)
    ]
    logits = torch.cat([random_logits(0, 80), random_logits(1, 40, scale=0.3)])
    tokens, logprobs = sample(logits.clone(), states, kernels)
    for row, (prompt, output, _) in enumerate(cases):
        wanted = reference(logits[row], states[row].params, prompt, output)
        got = {item.token_id: math.exp(item.logprob) for item in logprobs[row].top}
        assert got == pytest.approx(dict(list(wanted.items())[:128]), rel=1e-3)
        # The race, run the slow way on the reference's distribution, has the same winner.
        times = race_times(settings_of([states[row]]), VOCAB)[0]
        shares = np.array([wanted.get(token, 0) for token in range(3 * GROUP)]).reshape(3, GROUP)
        group = (shares.sum(1) / times[GROUP:]).argmax()
        assert tokens[row] == group * GROUP + (shares[group] / times[:GROUP]).argmax()


def test_filters_equal_transformers():
    from transformers.generation import logits_process as hf

    prompt, logits = list(range(0, VOCAB, 3)), random_logits(2, 20)
    processors = [
        hf.RepetitionPenaltyLogitsProcessor(1.3),
        hf.TemperatureLogitsWarper(1.4),
        hf.MinPLogitsWarper(0.01),
        hf.TopKLogitsWarper(30),
        hf.TopPLogitsWarper(0.85),
    ]
    wanted = hf.LogitsProcessorList(processors)(torch.tensor([prompt] * 20), logits.clone())
    settings = {"repetition_penalty": 1.3, "temperature": 1.4, "min_p": 0.01, "top_k": 30}
    one = state(prompt, top_p=0.85, logprobs=128, logprobs_mode="processed_logprobs", **settings)
    got = torch.full_like(logits, -torch.inf)
    for row, report in sample(logits, [one] * 20)[1].items():
        for item in report.top:
            got[row, item.token_id] = item.logprob
    torch.testing.assert_close(got, wanted.log_softmax(1))


@pytest.mark.parametrize("varying", ["seed", "position"])
def test_draws_follow_the_distribution(varying):
    shares = {0: 0.4, 1: 0.05, 255: 0.2, 256: 0.1, 300: 0.24, 599: 0.01}
    logits = torch.full((VOCAB,), -torch.inf)
    logits[list(shares)] = torch.tensor(list(shares.values())).log()
    states = [state(seed=number * (varying == "seed")) for number in range(10_000)]
    if varying == "position":
        for number, one in enumerate(states):
            one.position = number
    counts = Counter(sample(logits.repeat(len(states), 1), states).tokens)
    assert counts.keys() == shares.keys()
    expected = {token: share * len(states) for token, share in shares.items()}
    chi_square = sum((counts[token] - n) ** 2 / n for token, n in expected.items())
    assert chi_square < 20.5  # The 0.1% point for five degrees of freedom.


def test_a_draw_depends_on_its_own_seed_and_position_only():
    logits = random_logits(3, scale=0.1)

    def drawn(own, *others):
        return sample(logits.repeat(len(others) + 1, 1), [*others, own])[0][-1]

    alone = drawn(state([1, 2, 3], seed=-7))
    assert drawn(state([9], [9, 9], seed=-7), state(temperature=0), state(top_k=2)) == alone
    assert drawn(state([1, 2, 3], seed=8)) != alone
    assert drawn(state([1, 2], seed=-7)) != alone
    assert len({drawn(state()) for _ in range(8)}) > 1


@on_both
def test_a_seed_gives_the_tokens_of_earlier_releases(kernels):
    """A sequence may fail over between workers of two releases."""
    seeds = (0, -7, 2**63 - 1)
    states = [state([1] * length, seed=seed, top_p=0.9) for seed in seeds for length in (1, 300)]
    logits = torch.arange(float(VOCAB)).sin().repeat(len(states), 1)
    assert sample(logits, states, kernels).tokens == [90, 384, 409, 505, 321, 235]


@on_both
def test_each_row_reports_as_it_would_alone(kernels):
    processed = {"logprobs_mode": "processed_logprobs"}
    settings = [
        {"top_k": 3, "logprobs": 5, **processed},
        {"top_k": 3, "logprobs": 4, "logit_bias": {9: 30.0}},
        processed,
        {"temperature": 0, "top_k": 1, "logprobs": 2, "logit_bias": {9: 30.0}, **processed},
        {"logprobs": 0},
    ]
    logits, states = random_logits(5, 5), [state(seed=1, **one) for one in settings]
    alone = [sample(logits[[row]], [one], kernels) for row, one in enumerate(states)]
    tokens, logprobs = sample(logits, states, kernels)
    assert tokens == [one.tokens[0] for one in alone]
    assert logprobs == {row: one.logprobs[0] for row, one in enumerate(alone) if one.logprobs}
    assert {row: len(report.top) for row, report in logprobs.items()} == {0: 3, 1: 4, 3: 2, 4: 0}


def test_a_result_does_not_follow_the_states_after_its_draw():
    logits, one = random_logits(6), state(seed=1, presence_penalty=1.0, logprobs=2)
    wanted, draws = sample(logits.clone(), [one]), draw(logits, [one], HOST)
    one.advance(wanted.tokens[0])
    assert draws.result() == wanted


def test_min_tokens_ends_with_its_last_token():
    one, logits, tokens = state(temperature=0, min_tokens=2), random_logits(7), []
    logits[0, EOS] = 99
    for _ in range(3):
        tokens += sample(logits.clone(), [one]).tokens
        one.advance(tokens[-1])
    assert [one.stops_at(token) for token in tokens] == [False, False, True]


def test_the_torch_kernels_never_wait_for_a_device():
    """A meta tensor has no values, so reading one raises."""
    kernels = TorchKernels(torch.device("meta"), torch.float32)
    report = {"logprobs": 2, "logprobs_mode": "processed_logprobs"}
    states = [state(*case[:2], **case[2], **report) for case in map(random_case, range(20))]
    draws = draw(torch.empty((20, VOCAB), device="meta"), states, kernels)
    assert (draws.tokens.shape, draws.tokens.dtype) == ((20,), torch.int32)


def test_raw_logprobs_ignore_the_settings_and_rank_the_chosen_token():
    logits = random_logits(4, 3)
    wanted = logits.log_softmax(1)
    third = int(wanted[2].topk(3).indices[2])
    states = [
        state(temperature=0, logprobs=0),
        state(temperature=0),
        state(temperature=0.3, logit_bias={third: 100.0}, logprobs=2),
    ]
    tokens, logprobs = sample(logits, states)
    assert tokens == [int(wanted[0].argmax()), int(wanted[1].argmax()), third]
    assert logprobs.keys() == {0, 2}
    assert logprobs[0].top == []
    assert logprobs[2].chosen == pytest.approx((third, float(wanted[2, third]), 3))
    assert [item.logprob for item in logprobs[2].top] == wanted[2].topk(2).values.tolist()


@on_both
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 0.0])
def test_any_logits_give_a_token_of_the_vocabulary_and_bad_ones_are_marked(kernels, value):
    settings = [{}, {"top_p": 0.5}, {"top_k": 3, "top_p": 0.1}, {"min_p": 1.0}, {"temperature": 0}]
    logits = torch.full((6, VOCAB), value)
    logits[5] = 0
    draws = draw(logits, [state(logprobs=1, **one) for one in (*settings, {})], kernels)
    assert all(0 <= token < VOCAB for token in draws.tokens.tolist())
    assert [token < 0 for token in draws.result().tokens] == [value != 0] * 5 + [False]
