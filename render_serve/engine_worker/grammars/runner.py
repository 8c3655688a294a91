"""Gives each distinct grammar one process, which all of its sequences share.

So a request gets one process's share of memory and CPU, whatever its `n`, and even when a router
sends its sequences one by one. A process holds nothing that a replay of tokens cannot rebuild.
"""

import logging
import threading
import time
from collections import deque
from concurrent.futures import Future
from typing import Literal, NamedTuple
from weakref import WeakValueDictionary

from render_serve.engine_worker.grammars.limits import Limits
from render_serve.engine_worker.grammars.matching import Move, Source, Work
from render_serve.engine_worker.grammars.processes import Crashed, Evicted, ForkServer, Process

logger = logging.getLogger(__name__)

_ATTEMPTS = 3
_POLL_SECONDS = 0.05
# A grammar that compiles for longer may be large, so its process is not kept while unused.
_SMALL_GRAMMAR_SECONDS = 0.2


class Failure(NamedTuple):
    kind: Literal["invalid", "mismatch", "crashed", "evicted", "lost"]
    cause: str


_LOST = Failure("lost", "its process cannot be kept running")


class Question(NamedTuple):
    """Which tokens may follow the first `length` of `tokens`?"""

    tokens: list[int]
    length: int
    answer: "Future[bytes | Failure]"


class Runners:
    """Only so many runners have a process, and a thread that talks to it. The rest queue."""

    def __init__(self, server: ForkServer, limits: Limits) -> None:
        self.limits = limits
        self.server = server
        self.lock = threading.RLock()
        self.queue: deque[Runner] = deque()
        self._free = limits.processes
        self._known: WeakValueDictionary[tuple[Source, str | None], Runner] = WeakValueDictionary()

    def find(self, source: Source, salt: str | None) -> "Runner":
        with self.lock:
            return self._known.setdefault((source, salt), Runner(self, source))

    def start(self, runner: "Runner") -> None:
        """Call it with the lock."""
        if self._free:
            threading.Thread(target=self._serve, args=[runner], name="grammar", daemon=True).start()
            self._free -= 1
        else:
            self.queue.append(runner)

    def _serve(self, runner: "Runner") -> None:
        while True:
            runner.serve()
            with self.lock:
                if not self.queue:
                    self._free += 1
                    return
                runner = self.queue.popleft()


class Runner:
    """One grammar and its sequences. Only `serve` blocks."""

    def __init__(self, runners: Runners, source: Source) -> None:
        self._runners = runners
        self._source = source
        self._changed = threading.Condition(runners.lock)
        self._sequences: set[int] = set()
        self._running: set[int] = set()  # Only these keep a matcher, and with it the process.
        self._questions: dict[int, Question] = {}
        self._serving = False
        self._wasted = False  # Whether the batch in progress may hold work for one who has left.
        self._small = False
        self._last_left = 0.0
        self._process: Process | None = None
        self._consumed: dict[int, int] = {}  # By each matcher that the process holds.
        # Sequences that were collected without leaving. A finalizer must take no lock.
        self.abandoned: deque[int] = deque()

    def ask(self, sequence: int, tokens: list[int], *, running: bool) -> Question:
        """Replaces the sequence's open question. `tokens` may only grow."""
        question = Question(tokens, len(tokens), Future())
        question.answer.set_running_or_notify_cancel()  # Now no waiter can cancel it.
        with self._changed:
            self._sequences.add(sequence)
            if running:
                self._running.add(sequence)
            self._questions[sequence] = question
            if not self._serving:
                try:
                    self._runners.start(self)
                    self._serving = True
                except RuntimeError:  # The container has no thread left.
                    self._fail_all(_LOST)
            self._changed.notify()
        return question

    def pause(self, sequence: int) -> None:
        with self._changed:
            self._running.discard(sequence)
            if not self._running:
                self._changed.notify()

    def leave(self, sequence: int) -> None:
        """Its open question may never be answered. Work that nobody waits for is killed."""
        with self._changed:
            self.pause(sequence)
            self._sequences.discard(sequence)
            self._wasted |= self._questions.pop(sequence, None) is not None
            self._last_left = time.monotonic()
            if self._process and self._wasted and not self._sequences:
                self._process.kill()

    def serve(self) -> None:
        losses = 0
        while batch := self._next_batch():
            try:
                self._work(batch)
                losses = 0
            except (OSError, ValueError) as error:
                self._close()
                if (losses := losses + 1) >= _ATTEMPTS:
                    logger.error("A grammar's process cannot be kept running: %s", error)
                    self._fail_all(_LOST)

    @property
    def _expired(self) -> bool:
        kept = self._runners.limits.idle_seconds if self._process and self._small else 0.0
        return not self._sequences and time.monotonic() >= self._last_left + kept

    def _next_batch(self) -> dict[int, Question]:
        """Empty once the process is given up."""
        with self._changed:
            self._wasted = False
            while True:
                while self.abandoned:
                    self.leave(self.abandoned.pop())
                if self._questions:
                    break
                if not self._running and (self._runners.queue or self._expired):
                    self._close()
                    self._serving = False
                    return {}
                self._changed.wait(1.0 if self._running else _POLL_SECONDS)
            questions = self._questions.copy()
        # One replay at a time, so that a crowd of them cannot hold up the running sequences.
        backlog = {key: one.length - self._consumed.get(key, 0) for key, one in questions.items()}
        order = sorted(backlog, key=backlog.__getitem__)
        return {key: questions[key] for key in order[: sum(n <= 1 for n in backlog.values()) + 1]}

    def _work(self, batch: dict[int, Question]) -> None:
        if self._process and self._process.ended:
            self._close()
        if (process := self._process or self._compile()) is None:
            return
        with self._changed:
            running = self._running.copy()
        dropped, moves = self._consumed.keys() - running, []
        self._consumed = {key: n for key, n in self._consumed.items() if key in running}
        for sequence, (tokens, length, _) in batch.items():
            fresh = tokens[self._consumed.get(sequence, 0) : length]
            moves.append(Move(sequence, fresh, sequence in running))
            if sequence in running:
                self._consumed[sequence] = length
        process.send(Work(dropped, moves))
        for sequence, question in batch.items():
            try:
                mask = process.receive()
            except (Crashed, Evicted) as error:
                # Answers come in order, so it was at this one. The rest get a new process.
                self._close()
                self._answer(sequence, question, _failure(error, "crashed"))
                return
            answer = Failure("mismatch", mask) if isinstance(mask, str) else mask
            self._answer(sequence, question, answer)

    def _compile(self) -> Process | None:
        """If there is no process to return, the open questions have been told why."""
        process = self._runners.server.fork()
        with self._changed:
            self._process = process
            if not self._sequences:
                process.kill()
        began = time.monotonic()
        try:
            process.send(self._source)
            if (cause := process.receive()) is None:
                self._small = time.monotonic() - began < _SMALL_GRAMMAR_SECONDS
                return process
            failure = Failure("invalid", cause)
        except (Crashed, Evicted) as error:
            failure = _failure(error, "invalid")
        self._close()
        self._fail_all(failure)
        return None

    def _close(self) -> None:
        with self._changed:
            process, self._process, self._consumed = self._process, None, {}
        if process:
            process.close()

    def _answer(self, sequence: int, question: Question, answer: bytes | Failure) -> None:
        with self._changed:
            if self._questions.get(sequence) is question:
                self._questions.pop(sequence, None)
        question.answer.set_result(answer)

    def _fail_all(self, failure: Failure) -> None:
        with self._changed:
            questions = self._questions.copy()
        for sequence, question in questions.items():
            self._answer(sequence, question, failure)


def _failure(error: Crashed | Evicted, kind: Literal["invalid", "crashed"]) -> Failure:
    if isinstance(error, Evicted):
        cause = "it is the largest, and this worker's grammars are out of memory"
        return Failure("evicted", f"{cause} (--max-grammar-memory)")
    logger.warning("An output constraint has failed: %s", error)
    return Failure(kind, str(error))
