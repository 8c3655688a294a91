"""Compares each chat with its previous turn, for the reply's header and the count of losses."""

import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from render_serve.api.offload import offload
from render_serve.pipeline.field_paths import locate_path
from render_serve.pipeline.outlines import REPLY_CHARS, reply_gist
from render_serve.protocol.engine import TokenRequest
from render_serve.protocol.outline import BREAK_HEADER, Outline
from render_serve.router import metrics
from render_serve.router.breaks.causes import Blame, Changes, by_order, by_position
from render_serve.router.breaks.conversations import Conversations, Turn
from render_serve.router.breaks.prints import BLOCK, ENDING, Fork, compare
from render_serve.router.kv.index import KvIndex
from render_serve.router.kv.predictions import marked_tokens, marks_within
from render_serve.router.pool.worker import State, Worker
from render_serve.router.scheduling.lease import Lease

MAX_BYTES = 64 << 20

# Finding the messages' places takes a render. This much of it is about a tenth of a core.
_TOKENS_PER_S, _BURST_TOKENS = 200_000, 2_000_000
_TOKENS_PER_MESSAGE, _TOKENS_PER_RENDER = 100, 1000
# The reply waits for it: up to 0.1 s, and longer if the worker is busy with new tokens meanwhile.
_QUICK_TOKENS, _TOKENS_PER_NEW_TOKEN = 200_000, 20
_TELLING_CHARS = 16  # A shorter reply may be anyone's.
_KEY = os.urandom(16)


@dataclass(slots=True)
class Watched:
    """One request that a worker has accepted."""

    conversations: Conversations
    turn: Turn
    previous: Turn | None
    shared: int = 0  # The tokens that it has in common with the previous turn,
    held: int | None = None  # and those that that turn's worker was taken to hold. None: it left.
    blame: Blame | None = None

    @property
    def lost(self) -> int:
        """A prompt that has shrunk computes no more than its own length."""
        before = self.previous.print.length if self.previous else 0
        return min(before, self.turn.print.length) - self.shared

    @property
    def headers(self) -> dict[str, str]:
        if self.blame is None:
            return {}
        return {BREAK_HEADER: f"{self.blame.place}; lost={self.lost}; cause={self.blame.cause}"}

    def computed(self, lease: Lease, reported: int | None, last: Lease, is_split: bool) -> None:
        """`last` differs from `lease` after a failover.

        `reported` is that worker's count of cached tokens, or if `is_split` a prefill worker's.
        """
        previous, shared = self.previous, self.shared
        self.turn.worker, self.turn.as_text = last.worker.url, last.keys.as_text
        if previous is None:
            return
        cached = lease.overlap if reported is None else reported
        if self.blame:  # A retry finds the new tokens cached.
            _count(self.blame.cause, shared + self.lost - max(shared, cached))
        if previous.worker is None:
            return
        # Engines keep whole blocks, and the router predicts in larger steps.
        page = lease.worker.cache.page_size or BLOCK
        due, predictable = shared // page * page, marked_tokens(marks_within(shared)) // page * page
        missed = (predictable if reported is None else due) - cached
        if missed <= 0:
            return
        evicted, place = 0, (lease.worker.url, lease.keys.as_text)
        if place == (previous.worker, previous.as_text) and not is_split:
            evicted = missed
        elif self.held is not None and self.held < predictable:  # Staying would not have helped.
            evicted = min(due - self.held, missed)
        _count("eviction", evicted)
        _count("routing", missed - evicted)

    def answered(self, output: Sequence[int], token_bytes: Callable[[int], bytes]) -> None:
        """`output` is without the token that stopped it."""
        if not self.conversations.needs_answer(self.turn):
            return
        text, count = "", REPLY_CHARS // 4
        while len(text) <= REPLY_CHARS and count < 16 * REPLY_CHARS:
            text = b"".join(map(token_bytes, output[-count:])).decode(errors="ignore").rstrip()
            if count >= len(output):
                break
            count *= 2
        if len(text) >= _TELLING_CHARS:
            self.conversations.answered(self.turn, reply_gist(text))


def _count(cause: str, tokens: int) -> None:
    if tokens > 0:
        metrics.child(metrics.LOST_TOKENS, cause).inc(tokens)


class BreakWatch:
    def __init__(
        self, workers: Sequence[Worker], index: KvIndex, clock: Callable[[], float]
    ) -> None:
        """`workers` is the pool's own list."""
        self._workers, self._index, self._clock = workers, index, clock
        self._conversations = Conversations(MAX_BYTES)
        self._paid_until = 0.0

    async def watch(self, request: TokenRequest, lease: Lease) -> Watched | None:
        """None for all but the first sequence of a chat."""
        origin = request.origin
        if origin is None or (outline := origin.outline) is None or not origin.relayable:
            return None
        names = ascii((request.model, request.adapter, request.cache_salt)).encode()
        scope = hashlib.blake2s(names, digest_size=16, key=_KEY).digest()
        previous = self._conversations.previous(scope, outline)
        own, fork = compare(request.token_ids, request.images, previous.print if previous else None)
        turn = Turn.of(scope, outline, own, origin.date)
        self._conversations.add(turn, previous)
        watched = Watched(self._conversations, turn, previous)
        if previous is None:
            return watched
        watched.held = self._held(previous, lease)
        watched.shared = min(previous.print.length, turn.print.length)
        if fork:
            place, cause = await self._blame(previous, turn, outline, fork)
            watched.shared = fork.start
            watched.blame = Blame(locate_path(place, outline.sources), cause)
        return watched

    def _held(self, previous: Turn, lease: Lease) -> int | None:
        if previous.as_text != lease.keys.as_text:
            return None
        if previous.worker == lease.worker.url:  # The index holds this request's own by now.
            return lease.overlap
        for worker in self._workers:
            if worker.url == previous.worker and worker.state is State.UP:
                return self._index.hits(lease.keys, [worker.cache])[0]
        return None

    async def _blame(self, previous: Turn, turn: Turn, outline: Outline, fork: Fork) -> Blame:
        if outline.cut_by:
            return Blame(outline.cut_by, "client")
        changes = Changes.between(previous.hashes, turn.hashes, previous.date == turn.date)
        # Many templates do this on every turn, so it must take no render.
        if fork.start >= previous.print.length - ENDING > 0 and not any(changes):
            is_reply = outline.messages[previous.count].role == "assistant"
            return Blame(f"messages[{previous.count}]", "template" if is_reply else "client")
        # A clock breaks every turn in the same way, and one render has shown it.
        likeliest = by_order(changes)
        if previous.confirmed != (sign := hash((fork.start, likeliest))):
            spans = await offload(outline.find_spans) if self._can_render(turn, fork) else ()
            if not spans:
                return likeliest
            if (blame := by_position(changes, fork, spans, previous.count)) != likeliest:
                return blame
        turn.confirmed = sign
        return likeliest

    def _can_render(self, turn: Turn, fork: Fork) -> bool:
        now, length = self._clock(), turn.print.length
        tokens = length + len(turn.hashes.messages) * _TOKENS_PER_MESSAGE + _TOKENS_PER_RENDER
        if tokens > _QUICK_TOKENS + (length - fork.start) * _TOKENS_PER_NEW_TOKEN:
            return False
        until = max(self._paid_until, now) + tokens / _TOKENS_PER_S
        if until - now > _BURST_TOKENS / _TOKENS_PER_S:
            return False
        self._paid_until = until
        return True
