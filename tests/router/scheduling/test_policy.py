from hypothesis import given
from hypothesis import strategies as st

from benchmarks.routing_sim import formulas, workloads
from benchmarks.routing_sim import worker as model
from benchmarks.routing_sim.replay import Setting, replay
from render_serve.router.scheduling.policy import Candidate, choose, kv_cost

COUNTS = st.integers(1, 100_000)
OFFERS = st.builds(Candidate, COUNTS, COUNTS, st.integers(0, 500), st.just(0), st.integers(0, 500))


@given(OFFERS, st.sampled_from(Candidate._fields[:3]))
def test_more_work_or_load_always_costs_more_and_there_is_no_cliff(offer, name):
    more = offer._replace(**{name: getattr(offer, name) + 1})
    assert kv_cost(offer) < kv_cost(more) < 2 * kv_cost(offer)


def test_a_hot_prefix_spreads_once_its_holder_is_busy_enough():
    def chosen(requests):
        return choose(kv_cost, [Candidate(500, 0, requests), Candidate(6500, 0, 2)], [0, 0])

    assert [chosen(requests) for requests in (2, 20, 200)] == [0, 0, 1]


def test_a_prefix_in_wide_use_is_copied_sooner():
    def chosen(sharers):
        return choose(
            kv_cost,
            [Candidate(500, 4000, 5, 0, sharers), Candidate(6500, 0, 2, 0, sharers)],
            [0, 0],
        )

    assert (chosen(0), chosen(50)) == (0, 1)


def test_a_tie_goes_to_the_worker_that_has_waited_longest():
    assert choose(kv_cost, [Candidate(9, 0, 0)] * 3, [5, 3, 4]) == 1


def test_the_simulator_gives_the_time_that_its_constants_imply():
    requests = [workloads.Request(n, tuple(range(8)), 4000, 10) for n in range(1, 5)]
    result = replay(Setting(requests, 2, 0.01), formulas.ours("kv"))
    assert result.hit_rate == 7 * 512 / 4000
    assert abs(result.mean_ttft - (model.STEP_S + (4000 - 7 * 512) * model.PREFILL_S)) < 1e-9


def test_the_policy_beats_round_robin_on_simulated_shared_prefixes():
    setting = Setting(workloads.shared_prefix(2, 400, seed=0), 2, 0.5)
    ours, plain = (replay(setting, formulas.ours(name)) for name in ("kv", "round-robin"))
    assert ours.hit_rate > plain.hit_rate
    assert ours.mean_ttft < 0.8 * plain.mean_ttft
