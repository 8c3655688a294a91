"""The CPU that it takes to follow the KV events of a busy fleet."""

import argparse
import asyncio
import multiprocessing
import random
import time
from collections import deque
from multiprocessing.connection import Connection

import zmq
import zmq.asyncio

from render_serve.backends.profile import EventSource
from render_serve.router.kv.index import KvIndex
from render_serve.router.kv.subscriber import EventSubscriber
from render_serve.router.router_options import RouterOptions
from tests.support.kv_events import batch

WORKERS, SECONDS, STEPS_PER_PROMPT = 64, 8, 50
BLOCK, SEQUENCES, PROMPT_BLOCKS, CACHE_BLOCKS = 16, 32, 128, 8192


class Engine:
    """Events as vLLM writes them, with one for each block that it evicts.

    Each step fills two blocks of its 32 sequences, and every 50th brings a new prompt.
    """

    def __init__(self, seed: int) -> None:
        self._rng = random.Random(seed)
        self._running: deque[list[int]] = deque()
        self._free: deque[int] = deque()  # A finished sequence goes last block first.
        self.blocks = 0

    def fill(self) -> bytes:
        return batch(*(self._admit() for _ in range(CACHE_BLOCKS // PROMPT_BLOCKS)))

    def step(self, admits: bool) -> bytes:
        stores = [self._store(names, 1) for names in self._rng.sample(self._running, 2)]
        stores += [self._admit()] if admits else []
        gone = [self._free.popleft() for _ in range(self.blocks - CACHE_BLOCKS)]
        self.blocks -= len(gone)
        removal = {"type": "BlockRemoved", "medium": "GPU", "group_idx": 0}
        return batch(*(removal | {"block_hashes": [name]} for name in gone), *stores)

    def _admit(self) -> dict:
        if len(self._running) == SEQUENCES:
            self._free.extend(reversed(self._running.popleft()))
        self._running.append([])
        return self._store(self._running[-1], PROMPT_BLOCKS)

    def _store(self, names: list[int], count: int) -> dict:
        parent, new = (
            names[-1] if names else None,
            [self._rng.getrandbits(64) for _ in range(count)],
        )
        names += new
        self.blocks += count
        return {
            "type": "BlockStored",
            "block_hashes": new,
            "parent_block_hash": parent,
            "token_ids": memoryview(self._rng.randbytes(2 * BLOCK * count)).cast("H").tolist(),
            "block_size": BLOCK,
            "lora_id": None,
            "medium": "GPU",
            "lora_name": None,
            "extra_keys": [None] * count,
            "group_idx": 0,
            "kv_cache_spec_kind": "full_attention",
        }


def publish(pipe: Connection, rate: int) -> None:
    """The workers' steps are spread evenly over time, and each batch is sent by itself."""
    context, engines = zmq.Context(), [Engine(n) for n in range(WORKERS)]
    sockets = [context.socket(zmq.XPUB) for _ in engines]
    pipe.send([socket.bind_to_random_port("tcp://127.0.0.1") for socket in sockets])
    for socket, engine in zip(sockets, engines, strict=True):
        socket.recv()
        socket.send_multipart([b"", bytes(8), engine.fill()])
    messages = [
        (sockets[n], [b"", step.to_bytes(8), engine.step((step + n) % STEPS_PER_PROMPT == 0)])
        for step in range(1, rate * SECONDS + 1)
        for n, engine in enumerate(engines)
    ]
    pipe.send(None)
    pipe.recv()
    start = time.monotonic()
    for at, (socket, frames) in enumerate(messages):
        time.sleep(max(0, start + at / (WORKERS * rate) - time.monotonic()))
        socket.send_multipart(frames)
    pipe.send(None)
    pipe.recv()


async def events(args: argparse.Namespace) -> None:
    """64 workers, each of which publishes --batches a second. ZMQ's own thread is counted."""
    spawn, options = multiprocessing.get_context("spawn"), RouterOptions()
    (pipe, theirs), rate = spawn.Pipe(), args.batches
    spawn.Process(target=publish, args=(theirs, rate), daemon=True).start()
    index = KvIndex(options.max_index_blocks, options.prediction_ttl, time.monotonic)
    context, ports = zmq.asyncio.Context(), pipe.recv()
    sources = [EventSource(f"tcp://127.0.0.1:{port}", None, "", False) for port in ports]
    caches = [index.add() for _ in sources]
    feeds = [
        EventSubscriber(context, source, index, cache, None)
        for source, cache in zip(sources, caches, strict=True)
    ]
    tasks = [asyncio.create_task(feed.run()) for feed in feeds]
    await asyncio.to_thread(pipe.recv)
    while index.blocks < WORKERS * CACHE_BLOCKS:
        await asyncio.sleep(0.1)
    pipe.send(None)
    start = time.process_time()
    await asyncio.to_thread(pipe.recv)
    while any(feed._next <= rate * SECONDS for feed in feeds):
        await asyncio.sleep(0.01)
    cpu = time.process_time() - start
    pipe.send(None)
    assert index.blocks == WORKERS * CACHE_BLOCKS
    assert all(map(index.is_precise, caches))
    each = cpu / (WORKERS * rate * SECONDS) * 1e6
    print(f"{cpu / SECONDS:.3f} of a core, {each:.0f} us for each batch")
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    context.destroy(linger=0)
