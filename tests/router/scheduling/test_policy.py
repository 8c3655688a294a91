from hypothesis import given
from hypothesis import strategies as st

from render_serve.router.scheduling.policy import Candidate, Fleet, choose, kv_cost

COUNTS = st.integers(1, 100_000)
REQUESTS = st.integers(0, 500)


@st.composite
def offers(draw):
    new = draw(COUNTS)
    unique, underway = draw(st.integers(0, new)), draw(st.integers(0, new))
    fleet = Fleet(unique, draw(st.integers(1, 64)), underway, draw(st.floats(0, 1)))
    context = draw(st.integers(0, 1_000_000))
    return Candidate(new, draw(COUNTS), draw(REQUESTS), 0, draw(REQUESTS), context, fleet)


@given(offers(), st.sampled_from([*Candidate._fields[:3], "context_tokens"]))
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


def test_siblings_part_once_their_own_tails_queue_up():
    def chosen(tails):
        first = Candidate(400, 2048 + 400 * tails, tails, 2048, tails)
        return choose(kv_cost, [first, Candidate(2448, 0, 1, 0, tails)], [0, 0])

    assert (chosen(1), chosen(4)) == (0, 1)


def test_a_prefix_is_copied_sooner_while_other_workers_are_idle():
    def chosen(queued):
        rest = [Candidate(2100, queued, 9)] * 6
        return choose(kv_cost, [Candidate(100, 6000, 2), Candidate(2100, 0, 2), *rest], [0] * 8)

    assert (chosen(1000), chosen(0)) == (0, 1)


def test_a_prefix_that_several_workers_hold_is_copied_sooner():
    def chosen(holders):
        offered = [Candidate(4100, 0, 2), *[Candidate(100, 10_000, 2)] * holders]
        return choose(kv_cost, offered, [0] * len(offered))

    assert (chosen(1), chosen(6)) == (1, 0)


def test_a_few_long_contexts_are_more_load_than_several_short_ones():
    long = Candidate(500, 0, 2, context_tokens=200_000)
    short = Candidate(500, 0, 6, context_tokens=600)
    assert choose(kv_cost, [long, short], [0, 0]) == 1


def test_a_tie_goes_to_the_worker_that_has_waited_longest():
    assert choose(kv_cost, [Candidate(9, 0, 0)] * 3, [5, 3, 4]) == 1
