"""Whether a model's workers have the same weights. `test_real_weights.py` has real ones."""

import asyncio
import logging

import numpy as np
import pytest

from render_serve.backends import spot_check
from render_serve.protocol.errors import Unavailable
from render_serve.router.pool import weights
from render_serve.router.pool.weight_verdicts import Evidence, judge
from tests.support.fake_vllm import FakeVllm
from tests.support.fake_workers import DONE, FakeOurs, error, event
from tests.support.fleet import ids_request, metric, tokens_of, until

HOUR = 3600
PROMPTS = 32


class Tuned(FakeVllm):
    """Its logprobs follow from `tune` and the prompt, with some noise of its own."""

    def __init__(self, renderer, tune=0, path="/weights", adapters=(), model="m"):
        super().__init__(renderer, model)
        self.tune, self.path, self.adapters = tune, path, dict(adapters)
        self.answer = None  # A status or "hang" in place of logprobs, or how few to list.
        self.asked, self.waiting = [], 0

    def status(self):
        status = super().status()
        cards = status["/v1/models"]["data"]
        cards[0]["root"] = self.path
        cards += [{"id": name, "root": root, "parent": "m"} for name, root in self.adapters.items()]
        return status

    async def _generate(self, request, body, prompt, params):
        if params.get("logprobs") is None:
            return await super()._generate(request, body, prompt, params)
        self.asked.append(body)
        if self.answer == "hang":
            self.waiting += 1
            await self.resume.wait()
        elif self.answer in (400, 500):
            return error(self.answer, "no\x1b[2J logprobs")
        values = np.random.default_rng([self.tune, *prompt]).normal(-5, 1, 20)
        values += np.random.default_rng(len(self.asked)).normal(0, 0.02, 20)
        listed = [
            {"token_id": int(token), "logprob": values[token], "rank": rank}
            for rank, token in enumerate(np.argsort(-values)[: 1 if self.answer == 1 else 20], 1)
        ]
        choice = {"token_ids": [listed[0]["token_id"]], "finish_reason": "length"}
        choice["logprobs"] = {"content": [listed[0] | {"top_logprobs": listed}]}
        return await self.stream(request, [event({"choices": [choice]}), DONE])


def vouched(fleet, worker):
    return f"{worker.url},digest={fleet.renderer.fingerprint.digest}"


@pytest.fixture
def route(fleet):
    async def route(*workers, interval=HOUR, **options):
        targets = (vouched(fleet, worker) for worker in workers)
        return await fleet.route(*targets, spot_check_interval=interval, **options)

    return route


@pytest.fixture
def listed(fleet, tmp_path):
    """Writes the list of workers, and returns its path."""

    def listed(*workers):
        (tmp_path / "new").write_text("".join(f"{vouched(fleet, w)}\n" for w in workers))
        return (tmp_path / "new").replace(tmp_path / "workers")

    return listed


def shown(fleet, key):
    return [row["weights"][key] for row in fleet.rows()]


async def verdicts(fleet, *expected):
    await until(lambda: shown(fleet, "verdict") == list(expected))


def gauge(found_by):
    return metric("weight_mismatches", model="m", found_by=found_by)


def alarms(caplog):
    mine = (record for record in caplog.records if record.name == weights.log.name)
    return [record.getMessage() for record in mine if record.levelno >= logging.WARNING]


async def test_a_fine_tune_at_the_same_path_is_the_odd_one_and_keeps_its_traffic(
    fleet, route, caplog
):
    workers = [await fleet.add(Tuned, tune=tune) for tune in (1, 0, 0)]
    await route(*workers, policy="round-robin")
    await verdicts(fleet, "differs", "agrees", "agrees")
    assert shown(fleet, "found_by") == ["logprobs"] * 3
    far, *near = shown(fleet, "distance")
    assert far > spot_check.TOLERANCE > max(near)
    odd, usual, also = shown(fleet, "group")
    assert odd != usual == also
    assert (gauge("logprobs"), gauge("report")) == (1, 0)
    assert f"look at {workers[0].url} in GET /workers" in alarms(caplog)[-1]
    assert "--served-model-name" in alarms(caplog)[-1]
    assert {await fleet.served_by(ids_request()) for _ in workers} == {w.url for w in workers}


async def test_a_fleet_of_two_is_split_until_one_is_mended_and_says_each_once(fleet, route, caplog):
    caplog.set_level(logging.INFO, weights.log.name)
    a, b = await fleet.add(Tuned), await fleet.add(Tuned, tune=1)
    await route(a, b, interval=0.01)
    await verdicts(fleet, "split", "split")
    assert gauge("logprobs") == 2
    assert min(shown(fleet, "distance")) > spot_check.TOLERANCE
    await until(lambda: min(len(a.asked), len(b.asked)) > 3 * PROMPTS)
    assert len(alarms(caplog)) == 1
    b.tune = 0
    await verdicts(fleet, "agrees", "agrees")
    assert gauge("logprobs") == 0
    assert caplog.text.count("any more") == 1


async def test_other_paths_with_the_same_logprobs_raise_no_alarm_even_at_first(
    fleet, route, caplog
):
    a, b = await fleet.add(Tuned, path="/a"), await fleet.add(Tuned, path="/b")
    b.answer = "hang"
    await route(a, b)
    await until(lambda: b.waiting)
    assert shown(fleet, "verdict") == ["unknown"] * 2
    b.resume.set()
    await verdicts(fleet, "agrees", "agrees")
    assert shown(fleet, "reported") == ["vllm:/a", "vllm:/b"]
    assert not alarms(caplog)


async def test_what_is_asked_is_small_and_leaves_no_default_to_the_engine(fleet, route):
    a, b = await fleet.add(Tuned), await fleet.add(Tuned)
    await route(a, b)
    await verdicts(fleet, "agrees", "agrees")
    assert [body["token_ids"] for body in a.asked] == [body["token_ids"] for body in b.asked]
    assert len(a.asked) == PROMPTS
    assert a.asked[0]["cache_salt"] not in (None, b.asked[0]["cache_salt"])
    neutral = {"max_tokens": 1, "temperature": 0, "top_k": 0, "top_p": 1, "min_p": 0}
    for body in a.asked:
        assert body["sampling_params"].items() >= (neutral | {"repetition_penalty": 1}).items()
        assert "prompt_logprobs" not in body["sampling_params"]
        assert len(body["token_ids"]) < 64


async def test_only_a_newcomer_is_asked_and_a_lone_worker_never(fleet, route, listed):
    a, b, c = [await fleet.add(Tuned) for _ in range(3)]
    await route(worker_file=listed(a))
    await fleet.served_by(ids_request())
    assert (shown(fleet, "verdict"), a.asked) == (["unknown"], [])
    listed(a, b)
    await verdicts(fleet, "agrees", "agrees")
    listed(a, b, c)
    await verdicts(fleet, "agrees", "agrees", "agrees")
    assert [len(worker.asked) for worker in (a, b, c)] == [PROMPTS] * 3


async def test_an_update_of_all_in_place_is_no_alarm_when_a_newcomer_shows_it(
    fleet, route, listed, caplog
):
    a, b, c = [await fleet.add(Tuned, tune=tune) for tune in (0, 0, 1)]
    await route(worker_file=listed(a, b))
    await verdicts(fleet, "agrees", "agrees")
    a.tune = b.tune = 1
    listed(a, b, c)
    await verdicts(fleet, "agrees", "agrees", "agrees")
    assert not alarms(caplog)


async def test_a_restart_is_checked_and_a_worker_that_leaves_is_forgotten(fleet, route, listed):
    a, b, c = [await fleet.add(Tuned) for _ in range(3)]
    await route(worker_file=listed(a, b, c))
    await verdicts(fleet, "agrees", "agrees", "agrees")
    c.tune, c.boot_id = 1, "abc"
    await verdicts(fleet, "agrees", "agrees", "differs")
    listed(a, b)
    await verdicts(fleet, "agrees", "agrees")
    assert gauge("logprobs") == 0


@pytest.mark.parametrize(
    ("answer", "cause"),
    [(400, r"no\x1b[2J logprobs"), (500, "HTTP 500"), (1, "it gives too few logprobs")],
)
async def test_a_failed_check_is_unknown_and_does_not_count_against_the_worker(
    fleet, route, caplog, answer, cause
):
    a, b = await fleet.add(Tuned, path=None), await fleet.add(Tuned, tune=1)
    b.answer = answer
    router = await route(a, b, interval=0.001)
    changes = router.workers[1].changes
    await until(lambda: len(b.asked) > 4)
    assert shown(fleet, "verdict") == ["unknown"] * 2
    assert shown(fleet, "detail") == ["", f"its spot check failed: {cause}"]
    assert (router.workers[1].changes, router.workers[1].failures) == (changes, 0)
    assert not alarms(caplog)
    b.answer = None
    await verdicts(fleet, "split", "split")


async def test_a_restart_does_not_hasten_a_check_that_may_have_caused_it(
    fleet, route, listed, monkeypatch
):
    monkeypatch.setattr(weights, "_FIRST_RETRY_S", HOUR)
    a, b, c = [await fleet.add(Tuned) for _ in range(3)]
    b.answer = 500
    router = await route(worker_file=listed(a, b))
    await until(lambda: shown(fleet, "detail")[1])
    before, b.boot_id = router.workers[1].known, "abc"
    await until(lambda: router.workers[1].known is not before)
    listed(a, b, c)
    await until(lambda: shown(fleet, "found_by") == ["logprobs", "report", "logprobs"])
    assert len(b.asked) == 1


async def test_an_alarm_outlasts_two_failed_checks_but_not_three(fleet, route):
    class Failing(Tuned):
        """From its second check on. It notes what the router showed before each."""

        async def _generate(self, request, body, prompt, params):
            if len(self.asked) >= PROMPTS:
                self.answer = 500
                before.append(shown(fleet, "found_by")[1])
            return await super()._generate(request, body, prompt, params)

    before = []
    await route(await fleet.add(Tuned), await fleet.add(Failing, tune=1), interval=0.001)
    await until(lambda: len(before) > 3)
    assert before[:4] == ["logprobs", "logprobs", "logprobs", "report"]


async def test_few_are_asked_at_once_and_a_silent_one_is_hung_up_on(fleet, route, monkeypatch):
    monkeypatch.setattr(weights, "_AT_ONCE", 2)
    workers = [await fleet.add(Tuned) for _ in range(3)]
    for worker in workers:
        worker.answer = "hang"
    router = await route(*workers)
    await until(lambda: sum(worker.waiting for worker in workers) >= 2)
    await fleet.served_by(ids_request())
    assert sum(worker.waiting for worker in workers) == 2
    async with asyncio.timeout(60):
        await router.stop()
    monkeypatch.setattr(weights, "_TIMEOUT_S", 0.01)
    await route(*workers)
    await until(lambda: set(shown(fleet, "detail")) == {"its spot check failed: no answer in time"})
    assert [row["state"] for row in fleet.rows()] == ["up"] * 3


async def test_no_ids_go_to_a_worker_that_is_not_shown_to_match(fleet):
    a, b, other = [await fleet.add(Tuned) for _ in range(3)]
    foreign, mute = await fleet.add(Tuned, model="x"), await fleet.add(FakeOurs)
    mute.capabilities = ()
    targets = [vouched(fleet, worker) for worker in (a, b, foreign, mute)]
    await fleet.route(*targets, f"{other.url},digest={'0' * 64}", spot_check_interval=HOUR)
    await verdicts(fleet, "agrees", "agrees", "unknown", "unknown", "agrees")
    assert shown(fleet, "found_by")[-1] == "report"
    assert shown(fleet, "detail")[3:] == ["its engine is not asked for logprobs", "it gets no IDs"]
    assert other.asked == foreign.asked == mute.token_requests == []


async def test_without_the_spot_check_reports_are_compared_within_an_engine(fleet, route, caplog):
    stock = [await fleet.add(Tuned, path=path) for path in ("/a", "/a", "/b")]
    ours = [await fleet.add(FakeOurs, weights=f"1f-{dtype}") for dtype in ("float32", "bfloat16")]
    await route(*stock, *ours, interval=0)
    assert shown(fleet, "verdict") == ["agrees", "agrees", "differs", "agrees", "agrees"]
    assert (gauge("logprobs"), gauge("report")) == (0, 1)
    assert "They report different weights" in alarms(caplog)[-1]
    assert not any(worker.asked for worker in stock)


async def test_another_path_for_an_adapter_is_shown(fleet, route, caplog):
    paths = ({"acme": "/v1", "own": "/x"}, {"acme": "/v1"}, {"acme": "/v2"}, {"acme": None})
    await route(*[await fleet.add(Tuned, adapters=each) for each in paths], interval=0)
    assert shown(fleet, "odd_adapters") == [[], [], ["acme"], []]
    assert shown(fleet, "verdict") == ["agrees"] * 4
    assert gauge("adapter_report") == 1
    assert "one adapter" in alarms(caplog)[-1]


@pytest.mark.parametrize("tune", [0, 1])
async def test_a_stream_does_not_fail_over_to_other_weights_at_the_same_path(fleet, route, tune):
    workers = [await fleet.add(Tuned), await fleet.add(Tuned, tune=tune)]
    router = await route(*workers)
    await verdicts(fleet, *["split" if tune else "agrees"] * 2)
    for worker in workers:
        worker.faults.append((2, "hang"))
    stream = await router.generate(ids_request())
    first = next(worker for worker in workers if worker.url == stream.headers["x-render-worker"])
    for worker in workers:
        worker.faults.clear()
    deltas = aiter(stream)
    begun = (await anext(deltas)).token_ids
    await first.kill()
    if tune:
        with pytest.raises(Unavailable, match="failover failed"):
            await tokens_of(deltas)
    else:
        assert len([*begun, *await tokens_of(deltas)]) == 6
    await stream.aclose()


@pytest.mark.parametrize(
    ("workers", "expected"),
    [
        # A worker is its engine, its path and its group. Capitals are verdicts by logprobs.
        ("va1", "-"),
        ("va1 vb1 sc1", "A A A"),
        ("va1 va1 va2 va3", "A A D D"),
        ("va1 va1 va2 va2 va3", "S S S S S"),
        ("va. sb.", "- -"),
        ("va. v..", "- -"),
        ("va1 vb.", "s s"),
        ("va1 va1 vb2 va. vb. vc.", "A A D a d -"),
        ("va1 va1 vb. vb. vb.", "A A d d d"),
        ("va1 vb1 vc.", "A A -"),  # Paths differ here though the weights do not.
        ("va1 va1 va2 va.", "A A D -"),  # And here the other way round.
    ],
)
def test_logprobs_outrank_reports(workers, expected):
    evidence = [Evidence(*(None if c == "." else c for c in each)) for each in workers.split()]
    found = judge(dict(enumerate(evidence)))
    letters = {
        n: v.standing[0].upper() if v.by == "logprobs" else v.standing[0] for n, v in found.items()
    }
    assert [letters.get(n, "-") for n in range(len(evidence))] == expected.split()
