"""The clock here is a count of the model's work, so no test depends on the machine's speed."""

import pytest

from tests.support.engines import request, run, tiny_engine, tiny_model

BYSTANDER = request([5, 6], max_tokens=250, ignore_eos=True)
PROMPT = [3 + index % 250 for index in range(700)]


class Timed:
    """An engine whose model takes 1 ms for a token, and twice that at depth 200."""

    def __init__(self, monkeypatch, slowness=1.0, **options):
        self.now, self.slowness, self.sizes = 0.0, slowness, []
        model = tiny_model(max_position_embeddings=1024)
        self.engine = tiny_engine(2000, model, clock=lambda: self.now, **options)
        forward = model.forward

        def timed(token_ids, batch, caches):
            self.sizes.append(len(token_ids))
            self.now += self.slowness * float((1 + batch.positions / 200).sum()) / 1000
            return forward(token_ids, batch, caches)

        monkeypatch.setattr(model, "forward", timed)

    def beside_a_stream(self, *requests, bystander=BYSTANDER):
        """Their tokens, and the time of each step. The stream must get a token in every one."""
        stream = self.engine.add(bystander)
        while not self.engine.step():
            pass
        tokens, times = {self.engine.add(one): [] for one in requests}, []
        while self.engine.scheduler.waiting or len(self.engine.scheduler.running) > 1:
            began, outputs = self.now, dict(self.engine.step())
            times.append(self.now - began)
            assert outputs.pop(stream).token_ids
            for job, delta in outputs.items():
                tokens[job] += delta.token_ids
        self.engine.abort(stream)
        return list(tokens.values()), times


def test_a_long_prompt_takes_short_steps_beside_a_stream_and_whole_chunks_alone(monkeypatch):
    timed = Timed(monkeypatch, enable_prefix_caching=False)
    (tokens,), times = timed.beside_a_stream(request(PROMPT))
    assert 0.1 < max(times) < 0.25
    timed.sizes.clear()
    assert run(timed.engine, request(PROMPT))[0].tokens == tokens
    assert timed.sizes[:2] == [512, 188]


@pytest.mark.parametrize("context", [[5, 6], [*PROMPT, 5, 6]], ids=["cheaper", "costlier"])
def test_the_sequences_of_one_prompt_take_turns_while_another_runs_in_every_step(
    monkeypatch, context
):
    timed = Timed(monkeypatch)
    one = request(PROMPT, max_tokens=4, ignore_eos=True)
    (alone,) = run(timed.engine, one)
    tokens, times = timed.beside_a_stream(
        *[one] * 63, bystander=request(context, max_tokens=250, ignore_eos=True)
    )
    assert tokens == [alone.tokens] * 63
    assert max(times) < 0.25  # One token for each takes 0.28.


@pytest.mark.parametrize(("slowness", "budget"), [(0.001, 20), (100, 512)])
def test_steps_stay_within_the_token_budget_and_a_slow_model_still_batches(
    monkeypatch, slowness, budget
):
    timed = Timed(monkeypatch, slowness, max_num_batched_tokens=budget)
    timed.beside_a_stream(request(PROMPT[:200]))
    assert 20 <= max(timed.sizes) <= min(budget, 100)
