import math

import numpy as np
import pytest

from render_serve import Renderer
from render_serve.backends.spot_check import TOLERANCE, distance, likeliest, prompts
from render_serve.protocol.engine import IMPOSSIBLE, Logprob, PositionLogprobs
from tests.support.data import GPT2, SMOL, model_folder


def position(values):
    best = np.argsort(-values)[:20]
    top = [Logprob(int(token), float(values[token]), rank) for rank, token in enumerate(best, 1)]
    return PositionLogprobs(top[0], top)


def reading(logits):
    return [likeliest(position(row)) for row in logits]


def random_logits(seed, tokens=200):
    return np.random.default_rng(seed).normal(0, 3, (32, tokens))


@pytest.mark.parametrize("seed", range(5))
def test_it_is_the_total_variation_where_every_token_is_listed(seed):
    a, b = random_logits(seed, 20), random_logits(seed + 100, 20)
    p, q = (np.exp(each) / np.exp(each).sum(1, keepdims=True) for each in (a, b))
    halves = np.abs(p - q).sum(1).reshape(2, 16).mean(1) / 2
    assert distance(reading(a), reading(b)) == pytest.approx(halves.max())


def test_logits_read_as_their_logprobs_do():
    logits = random_logits(0)
    logprobs = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    assert distance(reading(logits + 900), reading(logprobs)) == pytest.approx(0, abs=1e-9)


def test_a_flip_of_the_best_token_or_of_the_last_one_listed_is_nothing():
    a = np.tile(-np.arange(40) / 1000, (32, 1))
    b = a.copy()
    b[:, [0, 1, 19, 20]] = a[:, [1, 0, 20, 19]]
    assert distance(reading(a), reading(b)) < 0.001


def test_a_new_favourite_counts_though_the_other_tokens_keep_their_order():
    a = random_logits(0)
    b = a.copy()
    b[np.arange(32), a.argmin(1)] = a.max(1) + 2
    assert distance(reading(a), reading(b)) == distance(reading(b), reading(a)) > 0.5


def test_a_certain_first_token_does_not_dilute_the_other_prompts():
    a, b = random_logits(0), random_logits(0) + random_logits(1) / 5
    b[16:] = a[16:]
    before = distance(reading(a), reading(b))
    a[16:, 0] = b[16:, 0] = 60
    assert distance(reading(a), reading(b)) == before > TOLERANCE


@pytest.mark.parametrize("value", [IMPOSSIBLE, -math.inf, math.inf, math.nan])
def test_a_list_that_is_cut_or_makes_no_sense_is_no_reading(value):
    chosen, top = position(random_logits(0)[0])
    assert likeliest(PositionLogprobs(chosen, [*top[:-1], top[-1]._replace(logprob=value)])) is None


def test_prompts_are_chats_of_a_fixed_date(granite):
    texts = [granite.tokenizer.decode(ids.tolist()) for ids in prompts(granite.served_as())]
    assert len(set(texts)) == 32
    assert all("March 07, 2025" in text for text in texts)
    assert texts[0] == texts[16] + "How about"


@pytest.mark.parametrize(
    ("name", "options"),
    [(GPT2, {}), (SMOL, {"chat_template": "Be good. " * 200 + "{{ messages[0].content }}"})],
)
def test_prompts_are_plain_without_a_template_or_with_a_long_one(name, options):
    renderer = Renderer.from_pretrained(model_folder(name), **options)
    first = prompts(renderer.served_as())[0]
    assert renderer.tokenizer.decode(first.tolist()) == "Suggest a name for a bakery.\nHow about"
