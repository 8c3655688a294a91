"""Publishes changes to the KV cache over ZMQ, in vLLM's format, and replays them on request."""

import threading
import time
from collections import deque
from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np
import zmq

from render_serve.engine_worker.engine_options import WorkerOptions
from render_serve.engine_worker.service.messages import Block, Change
from render_serve.fingerprint.blocks import IMAGE_UUID_PREFIX
from render_serve.protocol.errors import SetupError
from render_serve.protocol.worker import END_OF_REPLAY, KvEventsInfo

_REPLAY_BATCHES = 10_000
_REPLAY_BYTES = 32 << 20
# Routers read the medium as a cache tier, and "GPU" is the tier that the model computes from.
_MEDIUM = "GPU"


def wire_events(changes: Iterable[Change]) -> list[dict[str, Any]]:
    """Keeps the order, and joins each run of removals, and each chain of stores, into one."""
    runs: list[list[Any]] = []
    last: Change | None = None
    for change in changes:
        if isinstance(change, int):
            goes_on = isinstance(last, int)
        else:
            goes_on = isinstance(last, tuple) and last[0] == change[1]
        if not goes_on:
            runs.append([])
        runs[-1].append(last := change)
    return [_removed(run) if isinstance(run[0], int) else _stored(run) for run in runs]


def _removed(hashes: list[int]) -> dict[str, Any]:
    return {"type": "BlockRemoved", "block_hashes": hashes, "medium": _MEDIUM}


def _stored(chain: list[Block]) -> dict[str, Any]:
    hashes, (parent, *_), packed, (salt, *_), (adapter, *_), images = zip(*chain, strict=True)
    tokens = np.frombuffer(b"".join(packed), np.uint32)
    event = {
        "type": "BlockStored",
        "block_hashes": list(hashes),
        "parent_block_hash": parent,
        "token_ids": tokens.tolist(),
        "block_size": len(tokens) // len(chain),
        "lora_id": None,
        "medium": _MEDIUM,
        "lora_name": adapter,
    }
    # As in vLLM: the adapter's name, a pair for each image, and in a prompt's first block its salt.
    named = [] if adapter is None else [adapter]
    keys: list[list[Any]] = [
        [*named, *([f"uuid:{IMAGE_UUID_PREFIX}{digest}", at] for digest, at in overlapped)]
        for overlapped in images
    ]
    if parent is None and salt is not None:
        keys[0].append(salt)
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
