"""Follows one worker's KV events over ZMQ, and fills the gap when some are missed."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast
from urllib.parse import urlsplit

import zmq
import zmq.asyncio

from render_serve.backends.client import WorkerFault
from render_serve.backends.profile import EventSource
from render_serve.protocol.worker import END_OF_REPLAY
from render_serve.router import metrics
from render_serve.router.kv.events import BadEvents, EventBatch, decode_batch, decode_events, unpack
from render_serve.router.kv.index import KvIndex, WorkerCache

log = logging.getLogger(__name__)

_REPLAY_TIMEOUT_S = 2.0
# To wake for each batch would cost more than the batch, so they are read in rounds. Predictions
# cover the delay, which is far less than `EVENT_LAG_S`.
_ROUND_S = 0.1
_QUIET_ROUNDS = 5  # After these, a batch that the worker has counted is taken for lost.
_TURN_S = 0.0005
_MAX_MESSAGE = 1 << 28
_NOBLOCK = int(zmq.NOBLOCK)
_Socket = TypeVar("_Socket", bound="zmq.Socket[Any]")


def reachable(endpoint: str, worker_url: str) -> str | None:
    """Where to connect, given where the worker is bound. None if that is out of reach."""
    if not endpoint.startswith("tcp://"):
        return None
    bound, _, port = endpoint.removeprefix("tcp://").rpartition(":")
    host = urlsplit(worker_url).hostname or ""
    if bound in ("*", "0.0.0.0", "::", "[::]"):
        return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
    # Another machine's loopback port would be some other publisher here.
    return None if _is_loopback(bound.strip("[]")) and not _is_loopback(host) else endpoint


def _is_loopback(host: str) -> bool:
    return host in ("localhost", "::1") or host.startswith("127.")


def _connected(socket: _Socket, endpoint: str) -> _Socket:
    socket.setsockopt(zmq.LINGER, 0)
    socket.setsockopt(zmq.IPV6, "[" in endpoint)
    socket.setsockopt(zmq.MAXMSGSIZE, _MAX_MESSAGE)
    socket.setsockopt(zmq.TCP_KEEPALIVE, 1)
    try:
        socket.connect(endpoint)
    except zmq.ZMQError:
        socket.close()
        raise
    return socket


def _waiting_message(socket: "zmq.Socket[bytes]") -> list[bytes]:
    try:
        frame = socket.recv(_NOBLOCK, copy=False)
    except zmq.Again:
        return []
    frames = [frame.bytes]
    while frame.more:
        frame = socket.recv(_NOBLOCK, copy=False)
        frames.append(frame.bytes)
    return frames


@dataclass(eq=False)
class EventSubscriber:
    _context: zmq.asyncio.Context
    _source: EventSource
    _index: KvIndex
    _cache: WorkerCache
    _snapshot: Callable[[], Awaitable[bytes]]
    _boot_id: str | None = None
    _next, _last_live, _complained = 0, -1, False
    published = 0  # The worker's own count of batches, which shows a lost last one.

    async def run(self) -> None:
        """Until cancelled."""
        try:
            context = cast("zmq.Context[zmq.Socket[bytes]]", self._context)
            plain = context.socket(zmq.SUB, socket_class=zmq.Socket)  # It is never awaited.
            with _connected(plain, self._source.endpoint) as socket:
                socket.subscribe(self._source.topic)
                if not await self._load_snapshot():
                    await self._replay()
                while True:
                    published = self.published
                    for _ in range(_QUIET_ROUNDS):
                        await asyncio.sleep(_ROUND_S)
                        if await self._read_waiting(socket):
                            break
                    else:
                        if self._next < published:
                            await self._fill_gap(published)
        except zmq.ZMQError as error:
            log.warning("cannot read KV events at %s: %s", self._source.endpoint, error)
        finally:
            self._cache.following = False

    async def _read_waiting(self, socket: "zmq.Socket[bytes]") -> bool:
        """False if no message was waiting."""
        heard, since = False, time.monotonic()
        while frames := _waiting_message(socket):
            heard = True
            await self._receive(frames)
            if time.monotonic() - since > _TURN_S:  # A backlog must not starve requests.
                await asyncio.sleep(0)
                since = time.monotonic()
        return heard

    async def _receive(self, frames: Sequence[bytes]) -> None:
        if len(frames) != 3 or len(frames[1]) != 8:
            self._lose("a message must have a topic, a sequence number and a payload")
            return
        sequence, batch = int.from_bytes(frames[1]), self._decode(frames[2])
        if batch.boot_id and self._boot_id:
            restarted = batch.boot_id != self._boot_id
        else:
            restarted = sequence <= self._last_live
        self._last_live, self._boot_id = sequence, batch.boot_id or self._boot_id
        if restarted:
            metrics.KV_GAPS.labels("restart").inc()
            self._index.clear(self._cache)
            self._next = self.published = 0
        if sequence > self._next:
            await self._fill_gap(sequence)
        if sequence == self._next:
            self._apply(batch)

    async def _fill_gap(self, sequence: int) -> None:
        """Brings the index up to this batch, one way or another."""
        outcome = "replay"
        if not await self._replay() or self._next < sequence:
            outcome = "snapshot" if await self._load_snapshot() else "lost"
        if self._next < sequence:
            self._index.drop_events(self._cache, lost=True)
            self._next = sequence
        metrics.KV_GAPS.labels(outcome).inc()

    async def _replay(self) -> bool:
        if self._source.replay_endpoint is None:
            return False
        with _connected(self._context.socket(zmq.DEALER), self._source.replay_endpoint) as socket:
            await socket.send_multipart([b"", self._next.to_bytes(8)])
            while await socket.poll(int(_REPLAY_TIMEOUT_S * 1000)):
                # Older releases put no topic before these two frames.
                *_, number, payload = [b"", *await socket.recv_multipart()]
                if number == END_OF_REPLAY or len(number) != 8:
                    return number == END_OF_REPLAY
                sequence, batch = int.from_bytes(number), self._decode(payload)
                if batch.boot_id and self._boot_id and batch.boot_id != self._boot_id:
                    return False
                if sequence > self._next:  # The batches between are no longer kept.
                    if self._source.snapshots:
                        return False
                    self._index.drop_events(self._cache, lost=True)
                    self._next = sequence
                if sequence == self._next:
                    self._apply(batch)
                await asyncio.sleep(0)
        return False

    async def _load_snapshot(self) -> bool:
        if not self._source.snapshots:
            return False
        try:
            match unpack(await self._snapshot()):
                case {"boot_id": str(boot_id), "next_event_seq": int(sequence), "events": items}:
                    events = decode_events(items)
                case _:
                    raise BadEvents("it lacks boot_id, next_event_seq or events")
        except (WorkerFault, BadEvents) as error:
            log.warning("no KV snapshot for %s: %s", self._source.endpoint, error)
            return False
        self._index.drop_events(self._cache)
        for start in range(0, len(events), 256):
            self._index.apply(self._cache, events[start : start + 256])
            await asyncio.sleep(0)
        self._boot_id, self._next, self._cache.following = boot_id, sequence, True
        return True

    def _apply(self, batch: EventBatch) -> None:
        self._index.apply(self._cache, batch.events)
        self._cache.following = True
        self._next += 1

    def _decode(self, payload: bytes) -> EventBatch:
        try:
            return decode_batch(payload)
        except BadEvents as error:
            self._lose(str(error))
            return EventBatch([])

    def _lose(self, cause: str) -> None:
        metrics.KV_GAPS.labels("undecodable").inc()
        self._index.drop_events(self._cache, lost=True)
        if not self._complained:
            self._complained = True
            log.warning("unreadable KV events at %s, so predicting: %s", self._source[0], cause)
