"""Publishes changes to the KV cache over ZMQ, in vLLM's format, and replays them on request."""

import itertools
import threading
import time
from collections import deque
from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np
import zmq

from render_serve.engine_worker.core.block_pool import CachedBlock, CacheEvent
from render_serve.engine_worker.engine_options import WorkerOptions
from render_serve.fingerprint.blocks import IMAGE_UUID_PREFIX
from render_serve.protocol.errors import SetupError
from render_serve.protocol.worker import END_OF_REPLAY, KvEventsInfo

_REPLAY_BATCHES = 10_000
_REPLAY_BYTES = 32 << 20
# Routers read the medium as a cache tier, and "GPU" is the tier that the model computes from.
_MEDIUM = "GPU"


def wire_events(events: Iterable[CacheEvent]) -> list[dict[str, Any]]:
    """Keeps the order, and joins each run of removals, and each chain of stores, into one."""
    wire: list[dict[str, Any]] = []
    for stored, run in itertools.groupby(events, key=lambda event: event.stored):
        entries = [event.entry for event in run]
        if not stored:
            hashes = [entry.hash for entry in entries]
            wire.append({"type": "BlockRemoved", "block_hashes": hashes, "medium": _MEDIUM})
            continue
        starts = [i for i, e in enumerate(entries) if i == 0 or e.parent is not entries[i - 1]]
        wire += [_stored(entries[a:b]) for a, b in itertools.pairwise([*starts, len(entries)])]
    return wire


def _stored(chain: list[CachedBlock]) -> dict[str, Any]:
    first = chain[0]
    tokens = np.frombuffer(b"".join(entry.tokens for entry in chain), np.uint32)
    event = {
        "type": "BlockStored",
        "block_hashes": [entry.hash for entry in chain],
        "parent_block_hash": first.parent.hash if first.parent else None,
        "token_ids": tokens.tolist(),
        "block_size": len(tokens) // len(chain),
        "lora_id": None,
        "medium": _MEDIUM,
        "lora_name": None,
    }
    keys: list[list[Any]] = [
        [[f"uuid:{IMAGE_UUID_PREFIX}{digest}", at] for digest, at in entry.images]
        for entry in chain
    ]
    if first.parent is None and first.salt is not None:
        keys[0].append(first.salt)
    if any(keys):
        event["extra_keys"] = [block or None for block in keys]
    return event


class EventPublisher:
    """One thread at a time may publish. Replays have a thread of their own."""

    def __init__(self, options: WorkerOptions, boot_id: str) -> None:
        """Binds both sockets. Raises `SetupError`."""
        self.next_seq = 0
        self._boot_id = boot_id
        self._topic = options.kv_events_topic.encode()
        self._history: deque[tuple[int, bytes]] = deque()
        self._history_bytes = 0
        self._lock = threading.Lock()
        self._context = zmq.Context()
        try:
            self._live = self._bind(zmq.PUB, options.kv_events_endpoint, "--kv-events-endpoint")
            replay = self._bind(
                zmq.ROUTER, options.kv_events_replay_endpoint, "--kv-events-replay-endpoint"
            )
        except SetupError:
            self._context.destroy()
            raise
        self.info = KvEventsInfo(
            endpoint=self._live.getsockopt_string(zmq.LAST_ENDPOINT),
            replay_endpoint=replay.getsockopt_string(zmq.LAST_ENDPOINT),
            topic=options.kv_events_topic,
        )
        threading.Thread(target=self._replay, args=(replay,), name="replay", daemon=True).start()
        # For subscribers that know no boot ID, and remember an earlier process on these ports.
        self.publish([{"type": "AllBlocksCleared"}])

    def publish(self, events: list[dict[str, Any]]) -> None:
        """Never blocks: a subscriber that is too far behind misses the batch and sees the gap."""
        payload = msgspec.msgpack.encode([time.time(), events, 0, self._boot_id])
        with self._lock:
            self._history.append((self.next_seq, payload))
            self._history_bytes += len(payload)
            while len(self._history) > _REPLAY_BATCHES or self._history_bytes > _REPLAY_BYTES:
                self._history_bytes -= len(self._history.popleft()[1])
        self._live.send_multipart([self._topic, self.next_seq.to_bytes(8, "big"), payload])
        self.next_seq += 1

    def close(self) -> None:
        self.publish([{"type": "AllBlocksCleared"}])
        self._live.close(linger=200)
        self._context.term()

    def _bind(self, kind: int, endpoint: str, flag: str) -> "zmq.Socket[bytes]":
        socket: zmq.Socket[bytes] = self._context.socket(kind)
        socket.setsockopt(zmq.LINGER, 0)
        socket.setsockopt(zmq.SNDHWM, 2 * _REPLAY_BATCHES)
        socket.setsockopt(zmq.MAXMSGSIZE, 4096)
        socket.setsockopt(zmq.IPV6, "[" in endpoint)
        try:
            socket.bind(endpoint)
        except zmq.ZMQError as error:
            socket.close()
            raise SetupError(f"cannot bind {flag} {endpoint}: {error.strerror}") from error
        return socket

    def _replay(self, socket: "zmq.Socket[bytes]") -> None:
        try:
            while True:
                frames = socket.recv_multipart()
                if len(frames) != 3 or len(frames[2]) != 8:
                    continue
                start = int.from_bytes(frames[2], "big")
                with self._lock:
                    batches = [batch for batch in self._history if batch[0] >= start]
                for seq, payload in batches:
                    number = seq.to_bytes(8, "big")
                    socket.send_multipart([frames[0], b"", self._topic, number, payload])
                socket.send_multipart([frames[0], b"", b"", END_OF_REPLAY, b""])
        except zmq.ContextTerminated:
            socket.close()
