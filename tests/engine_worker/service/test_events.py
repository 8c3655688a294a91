import subprocess
from pathlib import Path

import msgspec
import numpy as np
import pytest
import zmq
import zmq.asyncio

from render_serve.engine_worker.engine_options import WorkerOptions
from render_serve.engine_worker.service import events
from render_serve.fingerprint.blocks import block_hashes, root_hash
from render_serve.protocol.errors import SetupError
from tests.support.engines import generate, request, tiny_engine
from tests.support.stock_servers import vllm_program


@pytest.fixture
def connect():
    context = zmq.asyncio.Context()
    sockets = []

    def connect(kind, endpoint):
        sockets.append(context.socket(kind))
        sockets[-1].connect(endpoint)
        return sockets[-1]

    yield connect
    context.destroy(linger=0)


async def replay(connect, info, start=0):
    """The payloads from `start` on, by sequence number."""
    dealer, payloads = connect(zmq.DEALER, info["replay_endpoint"]), {}
    await dealer.send_multipart([b"not a request"])
    await dealer.send_multipart([b"", start.to_bytes(8, "big")])
    while (frames := await dealer.recv_multipart()) != [b"", b"", b"\xff" * 8, b""]:
        assert frames[:2] == [b"", info["topic"].encode()]
        payloads[int.from_bytes(frames[2], "big")] = frames[3]
    return payloads


def follow(wire):
    """Rebuilds the cache as a router would: {hash: (salt, all tokens up to the block's end)}."""
    cache = {}
    for event in wire:
        if event["type"] == "AllBlocksCleared":
            cache.clear()
        elif event["type"] == "BlockRemoved":
            for digest in event["block_hashes"]:
                del cache[digest]
        else:
            size, parent = event["block_size"], event["parent_block_hash"]
            root = (event.get("extra_keys", [[None]])[0][0], [])
            salt, tokens = root if parent is None else cache[parent]
            for index, digest in enumerate(event["block_hashes"]):
                cache[digest] = salt, tokens + event["token_ids"][: (index + 1) * size]
    return cache


async def churn(worker):
    """Stores, branches, evicts and truncates."""
    for tokens, salt in (
        (range(10, 30), None),
        ([*range(10, 18), *range(40, 50)], None),
        (range(60, 80), None),
        (range(10, 25), "tenant"),
    ):
        await generate(worker, request(tokens, cache_salt=salt, ignore_eos=True))
    await worker.truncate_cache(np.arange(10, 25, dtype=np.uint32), 8, "tenant")
    return await worker.snapshot()


async def test_the_events_and_the_snapshot_both_rebuild_the_cache(start, connect):
    engine = tiny_engine(14)
    worker = await start(engine, kv_events_topic="kv")
    info = worker.describe()["engine"]
    assert info["kv_events"]["endpoint"].startswith("tcp://127.0.0.1:")
    snapshot = await churn(worker)
    payloads = await replay(connect, info["kv_events"])
    assert list(payloads) == list(range(snapshot["next_event_seq"]))
    assert worker.load()["next_event_seq"] == len(payloads)
    batches = [msgspec.msgpack.decode(payload) for payload in payloads.values()]
    assert {batch[3] for batch in batches} == {info["boot_id"], snapshot["boot_id"]}
    cache = follow(event for batch in batches for event in batch[1])
    assert cache == follow(snapshot["events"])
    assert cache.keys() == {entry.hash for entry in engine.pool.cached()}
    assert sorted(len(tokens) for salt, tokens in cache.values() if salt == "tenant") == [4, 8]
    for digest, (salt, tokens) in cache.items():
        assert block_hashes(np.array(tokens, np.uint32), 4, root_hash(salt))[-1] == digest
    assert list(await replay(connect, info["kv_events"], 3)) == list(payloads)[3:]


async def test_a_subscriber_gets_the_batches_that_are_replayed(connect, monkeypatch):
    monkeypatch.setattr(events, "_REPLAY_BATCHES", 50)
    publisher = events.EventPublisher(WorkerOptions(kv_events_topic="kv"), "boot")
    subscriber = connect(zmq.SUB, publisher.info["endpoint"])
    subscriber.subscribe("kv")
    while not await subscriber.poll(50):  # A subscription takes effect after a moment.
        publisher.publish([])
    topic, seq, payload = await subscriber.recv_multipart()
    assert topic == b"kv"
    assert (await replay(connect, publisher.info))[int.from_bytes(seq, "big")] == payload
    for _ in range(60):
        publisher.publish([])
    assert min(await replay(connect, publisher.info)) == publisher.next_seq - 50
    publisher.close()


async def test_a_busy_or_malformed_endpoint_is_named(start):
    taken = (await start(tiny_engine())).describe()["engine"]["kv_events"]["endpoint"]
    with pytest.raises(SetupError, match=r"--kv-events-replay-endpoint .* in use"):
        events.EventPublisher(WorkerOptions(kv_events_replay_endpoint=taken), "boot")
    with pytest.raises(SetupError, match="--kv-events-endpoint 5557"):
        events.EventPublisher(WorkerOptions(kv_events_endpoint="5557"), "boot")


async def test_events_can_be_turned_off(start):
    engine = tiny_engine(14)
    worker = await start(engine, kv_events=False)
    assert follow((await churn(worker))["events"])
    assert worker.describe()["engine"]["kv_events"] is None
    assert engine.pool.events is None


DECODE_AS_VLLM = """
import sys, msgspec
from vllm.distributed.kv_events import KVEventBatch
for line in sys.stdin:
    for event in msgspec.msgpack.decode(bytes.fromhex(line), type=KVEventBatch).events:
        print("event", msgspec.json.encode(event).decode())
"""


@pytest.mark.slow
async def test_vllms_own_types_decode_every_event(start, connect):
    vllm = vllm_program()
    worker = await start(tiny_engine(14))
    await churn(worker)
    payloads = (await replay(connect, worker.describe()["engine"]["kv_events"])).values()
    done = subprocess.run(
        [Path(vllm).with_name("python"), "-c", DECODE_AS_VLLM],
        input="\n".join(payload.hex() for payload in payloads),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    lines = [line[6:] for line in done.stdout.splitlines() if line.startswith("event ")]
    ours = [event for payload in payloads for event in msgspec.msgpack.decode(payload)[1]]
    assert [msgspec.json.decode(line) for line in lines] == ours
    assert {event["type"] for event in ours} == {"BlockStored", "BlockRemoved", "AllBlocksCleared"}
