import math
import random
from collections import Counter

import numpy as np
import pytest
import torch

from render_serve.engine_worker.sampling.draws import GROUP, race_times
from render_serve.engine_worker.sampling.sampler import pick_batched, pick_on_host, sample
from render_serve.engine_worker.sampling.state import SamplingState
from render_serve.protocol.engine import SamplingParams

VOCAB = 600
EOS = 2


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


def test_a_mixed_batch_equals_the_plain_reference():
    cases = [random_case(seed) for seed in range(120)]
    states = [
        state(
            prompt, output, seed=row, logprobs=128, logprobs_mode="processed_logprobs", **sampling
        )
        for row, (prompt, output, sampling) in enumerate(cases)
    ]
    logits = torch.cat([random_logits(0, 80), random_logits(1, 40, scale=0.3)])
    adjusted = logits.clone()
    tokens, logprobs = sample(adjusted, states)
    assert pick_batched(adjusted, states)[0] == tokens
    for row, (prompt, output, _) in enumerate(cases):
        wanted = reference(logits[row], states[row].params, prompt, output)
        got = {item.token_id: math.exp(item.logprob) for item in logprobs[row].top}
        assert got == pytest.approx(dict(list(wanted.items())[:128]), rel=1e-3)
        # The race, run the slow way on the reference's distribution, has the same winner.
        times = race_times([states[row]], VOCAB)[0]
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
    states = [state(seed=0) for _ in range(10_000)]
    for number, one in enumerate(states):
        setattr(one, varying, number)
    counts = Counter(pick_on_host(logits.expand(len(states), -1), states)[0])
    assert counts.keys() == shares.keys()
    expected = {token: share * len(states) for token, share in shares.items()}
    chi_square = sum((counts[token] - n) ** 2 / n for token, n in expected.items())
    assert chi_square < 20.5  # The 0.1% point for five degrees of freedom.


def test_a_draw_depends_on_its_own_seed_and_position_only():
    logits = random_logits(3, scale=0.1)

    def draw(own, *others):
        return sample(logits.repeat(len(others) + 1, 1), [*others, own])[0][-1]

    alone = draw(state([1, 2, 3], seed=-7))
    assert draw(state([9], [9, 9], seed=-7), state(temperature=0), state(top_k=2)) == alone
    assert draw(state([1, 2, 3], seed=8)) != alone
    assert draw(state([1, 2], seed=-7)) != alone
    assert len({draw(state()) for _ in range(8)}) > 1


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


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("pick", [pick_on_host, pick_batched])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 0.0])
def test_any_logits_give_a_token_of_the_vocabulary(pick, value):
    settings = [{}, {"top_p": 0.5}, {"top_k": 3, "top_p": 0.1}, {"min_p": 1.0}, {"temperature": 0}]
    tokens, _ = pick(torch.full((5, VOCAB), value), [state(**one) for one in settings])
    assert all(0 <= token < VOCAB for token in tokens)
