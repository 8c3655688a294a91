from hypothesis import given
from hypothesis import strategies as st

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


def test_a_long_document_waits_for_its_holder_where_a_short_one_is_copied():
    def chosen(length):
        holder = Candidate(100, 4 * length, 4)
        return choose(kv_cost, [holder, Candidate(length + 100, 0, 0)], [0, 0])

    assert (chosen(1000), chosen(30_000)) == (1, 0)


def test_a_long_prompt_that_nobody_holds_takes_the_short_queue_though_more_requests_run_there():
    assert choose(kv_cost, [Candidate(30_000, 60_000, 8), Candidate(30_000, 5000, 20)], [0, 0]) == 1


def test_waiting_for_its_own_prefix_keeps_a_request_with_its_siblings():
    def chosen(shared):
        first = Candidate(20, 4200, 6, shared, 6)
        return choose(kv_cost, [first, Candidate(4116, 0, 0, 0, 6)], [0, 0])

    assert (chosen(4096), chosen(0)) == (0, 1)


def test_a_tie_goes_to_the_worker_that_has_waited_longest():
    assert choose(kv_cost, [Candidate(9, 0, 0)] * 3, [5, 3, 4]) == 1
