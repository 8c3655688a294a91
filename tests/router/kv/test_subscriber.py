import asyncio
import time

import msgspec
import numpy as np
import pytest
import zmq.asyncio

from render_serve.backends.profile import EventSource
from render_serve.router.kv.index import KvIndex
from render_serve.router.kv.predictions import PromptKeys
from render_serve.router.kv.subscriber import EventSubscriber, reachable
from tests.support.fake_vllm import FakeVllm
from tests.support.fake_workers import FakeOurs
from tests.support.fleet import ids_request, until
from tests.support.kv_events import Publisher, check_index, handles, removed, stored

A, B, C = (list(range(start, start + 32)) for start in (0, 100, 200))


class Rig:
    def __init__(self):
        self.context = zmq.asyncio.Context()
        self.index = KvIndex(1000, 600, time.monotonic)
        self.cache = self.index.add()
        self.in_snapshot, self.tasks = [], []

    def publisher(self, **settings):
        self.source = Publisher(self.context, **settings)
        self.tasks.append(self.source.task)
        return self.source

    async def follow(self, replay=True, snapshots=False):
        source = self.source
        where = EventSource(
            source.endpoint, source.replay_endpoint if replay else None, "", snapshots
        )
        self.feed = EventSubscriber(self.context, where, self.index, self.cache, self._snapshot)
        self.tasks.append(asyncio.create_task(self.feed.run()))
        await source.subscribed()

    async def _snapshot(self):
        position = {"boot_id": self.source.boot_id, "next_event_seq": self.source.next}
        return msgspec.msgpack.encode({**position, "events": [*map(stored, self.in_snapshot)]})

    async def holds(self, *expected):
        def held(prompt):
            return self.index.overlaps(PromptKeys(np.array(prompt), None), [self.cache]) == [32]

        await until(lambda: list(filter(held, (A, B, C))) == list(expected))
        check_index(self.index)


@pytest.fixture
async def rig():
    rig = Rig()
    yield rig
    for task in rig.tasks:
        assert task.cancel(), "it ended by itself"
    await asyncio.wait(rig.tasks)
    rig.context.destroy(linger=0)


@pytest.mark.parametrize("topic_in_replay", [True, False])
async def test_history_and_gaps_are_replayed(rig, topic_in_replay):
    source = rig.publisher(topic_in_replay=topic_in_replay)
    await source.publish(stored(A))
    await rig.follow()
    await rig.holds(A)
    await source.publish(stored(B), removed(handles(A, 16)), lost=True)
    await source.publish(stored(C))
    await rig.holds(B, C)
    assert rig.index.is_precise(rig.cache)


@pytest.mark.parametrize("replay", [True, False])
async def test_a_gap_that_cannot_be_mended_leaves_nothing_stale(rig, replay):
    source = rig.publisher()
    await rig.follow(replay)
    await source.publish(stored(A))
    await rig.holds(A)
    await source.publish(removed(handles(A, 16)), lost=True)
    source.kept.clear()
    await source.publish(stored(C))
    await rig.holds(C)
    assert not rig.index.is_precise(rig.cache)


async def test_a_snapshot_starts_the_index_and_mends_what_replay_cannot(rig):
    source = rig.publisher()
    source.boot_id, source.next, rig.in_snapshot = "one", 50, [A]
    await rig.follow(snapshots=True)
    await rig.holds(A)
    source.next, rig.in_snapshot = 90, [B, C]
    await source.publish(stored(C))
    await rig.holds(B, C)
    assert rig.index.is_precise(rig.cache)


async def test_a_backlog_is_read_in_turns_with_other_work(rig):
    source, seen = rig.publisher(), set()
    await rig.follow(replay=False)
    for n in range(900):
        await source.publish(stored([n] * 16))
    async with asyncio.timeout(10):
        while rig.index.blocks < 900:
            seen.add(rig.index.blocks)
            await asyncio.sleep(0)
    assert len(seen) > 3
    assert rig.index.is_precise(rig.cache)


async def test_a_lost_last_batch_is_noticed_from_the_workers_count(rig):
    source = rig.publisher()
    await rig.follow()
    await until(lambda: source.replays)
    await source.publish(stored(A), lost=True)
    rig.feed.published = source.next
    await rig.holds(A)


@pytest.mark.parametrize("boot_ids", [(None, None), ("one", "two")])
async def test_a_restart_empties_the_cache(rig, boot_ids):
    source = rig.publisher()
    source.boot_id = boot_ids[0]
    await rig.follow()
    await source.publish(stored(A))
    await rig.holds(A)
    source.restart(boot_ids[1])
    # A boot ID shows a restart even when the numbers go on as if there had been none.
    await source.publish(stored(B), lost=boot_ids[1] is not None)
    await source.publish(stored(C))
    await rig.holds(B, C)


async def test_unreadable_events_are_reported_once_and_survived(rig, caplog):
    source = rig.publisher()
    await rig.follow(replay=False)
    await source.publish(stored(A))
    for _ in range(2):
        await source.publish(payload=b"\xc1")
    await source.publish(stored(B))
    await rig.holds(B)
    assert caplog.text.count("unreadable KV events") == 1


async def test_the_router_follows_the_endpoints_that_vllm_reports(rig, fleet):
    source = rig.publisher()
    cold, warm = await fleet.add(FakeVllm), await fleet.add(FakeVllm)
    bound = {"endpoint": source.endpoint, "replay_endpoint": source.replay_endpoint}
    warm.event_sources = {"0": {k: v.replace("127.0.0.1", "*") for k, v in bound.items()}}
    await source.publish(stored(A), stored(B, first=1))
    digest = fleet.renderer.fingerprint.digest
    await fleet.route(*(f"{worker.url},digest={digest}" for worker in (cold, warm)))
    await until(lambda: fleet.row(warm)["cache"]["source"] == "events")
    assert await fleet.served_by(ids_request([*A, 1])) == warm.url
    extra = warm.token_requests[0]["sampling_params"]["extra_args"]
    assert extra == {"kv_cache_report_mode": "full"}


async def test_truncation_skips_a_worker_known_not_to_hold_the_blocks(rig, fleet):
    source, worker = rig.publisher(), await fleet.add(FakeOurs)
    router = await fleet.route(f"{worker.url},events={source.endpoint}")
    await source.subscribed()
    await source.publish(stored(A))
    await until(lambda: router.index.blocks)
    for prompt, keep in ((B, 0), (A, 32), (A, 16)):
        await router.truncate_cache(np.array(prompt, np.uint32), keep, None)
    assert [body["keep"] for body, _ in worker.truncations] == [16]


@pytest.mark.parametrize(
    ("bound", "url", "expected"),
    [
        ("tcp://*:5557", "http://gpu:8000", "tcp://gpu:5557"),
        ("tcp://0.0.0.0:1", "http://[fd00::1]:8000", "tcp://[fd00::1]:1"),
        ("tcp://127.0.0.1:1", "http://localhost:8000", "tcp://127.0.0.1:1"),
        ("tcp://127.0.0.1:1", "http://gpu:8000", None),
        ("ipc:///tmp/events", "http://gpu:8000", None),
    ],
)
def test_endpoints_are_seen_from_the_router(bound, url, expected):
    assert reachable(bound, url) == expected
