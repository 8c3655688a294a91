"""`--record DIR`: queues each finished sequence for a thread, so that no disk holds up a reply."""

import asyncio
import hashlib
import logging
import math
import tempfile
import threading
import time
from collections import deque
from pathlib import Path

from prometheus_client import Counter

from render_serve.protocol.conversation import Json
from render_serve.protocol.engine import IMPOSSIBLE
from render_serve.protocol.errors import SetupError
from render_serve.protocol.rollout import Rollout
from render_serve.records.lines import VERSION, Image, Line, Sampling
from render_serve.router.rollouts.record_file import Entry, RecordFile

log = logging.getLogger(__name__)

SEQUENCES = Counter(
    "render_serve_router_recorded_sequences",
    "Finished sequences under --record. All but 'written' are lost.",
    ["result"],
)

_RESULTS = ("written", "write_failed", "queue_full", "text_mode")
_QUEUE_BYTES = 256 << 20
_BATCH_BYTES = 8 << 20
_FLUSH_S = 10.0  # A disk that hangs must not keep the router from stopping.
_QUIET_S = 60.0  # Losses that follow one another within this time are one event in the log.


class Recorder:
    def __init__(self, directory: str | Path) -> None:
        if not directory:  # Such as an unset variable. It would mean the working directory.
            raise SetupError("--record needs a folder, and got an empty name")
        self._directory = Path(directory).absolute()
        try:
            self._directory.mkdir(0o700, parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=self._directory, buffering=0) as trial:
                trial.write(b"\n")
        except OSError as error:
            cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
            raise SetupError(f"--record: cannot write to {self._directory}: {cause}") from error
        self._queue: deque[Entry] = deque()
        self._queued = self._queued_bytes = 0  # With those that are being written.
        self._changed = threading.Condition()
        self._is_stopping = False
        self._thread = threading.Thread(target=self._run, name="record", daemon=True)
        self._file: RecordFile | None = None
        self._error: str | None = None
        self._counts = dict.fromkeys(_RESULTS, 0)
        self._lost_at: dict[str, float] = {}
        for result in _RESULTS:
            SEQUENCES.labels(result)  # An alert on an increase needs the zero before it.

    def start(self) -> None:
        self._thread.start()

    async def stop(self) -> None:
        with self._changed:
            self._is_stopping = True
            self._changed.notify()
        if self._thread.is_alive():
            await asyncio.to_thread(self._thread.join, _FLUSH_S)
        if self._queued:
            log.error("%d sequences had not reached %s at the stop", self._queued, self._directory)

    def record(self, rollout: Rollout) -> None:
        if not rollout.output.token_ids:
            return
        entry = Entry(_line(rollout), rollout.request.token_ids)
        with self._changed:
            if has_room := self._queued_bytes < _QUEUE_BYTES:
                self._queue.append(entry)
                self._queued += 1
                self._queued_bytes += _cost(entry)
                self._changed.notify()
        if not has_room:
            self._lose("queue_full", 1, "they finish faster than the disk takes them")

    def missed_text_mode(self) -> None:
        self._lose("text_mode", 1, "a worker in text mode gives no token IDs. See /workers")

    def describe(self) -> Json:
        file = self._file
        return {
            "file": file and file.path.name,
            "error": self._error,
            "queued": self._queued,
            **self._counts,
        }

    def _run(self) -> None:
        while True:
            batch, size = list[Entry](), 0
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._is_stopping)
                while self._queue and size < _BATCH_BYTES:
                    batch.append(self._queue.popleft())
                    size += _cost(batch[-1])
            if not batch:
                break
            self._write(batch)
            with self._changed:
                self._queued -= len(batch)
                self._queued_bytes -= size
        self._close()

    def _write(self, batch: list[Entry]) -> None:
        if self._file and not self._file.is_in_place():
            self._close()
        before = self._file.lines if self._file else 0
        try:
            self._file = self._file or RecordFile(self._directory)
            self._file.append(batch)
        except Exception as error:  # noqa: BLE001  Whatever it is, later lines are still wanted.
            written = self._file.lines - before if self._file else 0
            self._close()  # It remembers lines that it does not hold.
            self._error = (isinstance(error, OSError) and error.strerror) or repr(error)
            self._lose("write_failed", len(batch) - written, f"{self._error}. Requests go on")
        else:
            written, self._error = len(batch), None
            if self._file.is_full:
                self._close()
        self._count("written", written)

    def _close(self) -> None:
        file, self._file = self._file, None
        try:
            if file:
                file.close()
        except OSError as error:
            log.error("the end of %s may be lost: %s", file and file.path, error.strerror)

    def _count(self, result: str, count: int) -> None:
        self._counts[result] += count
        SEQUENCES.labels(result).inc(count)

    def _lose(self, result: str, count: int, cause: str) -> None:
        now = time.monotonic()
        if now - self._lost_at.get(result, -math.inf) > _QUIET_S:
            log.error("sequences are not being recorded in %s: %s", self._directory, cause)
        self._lost_at[result] = now
        self._count(result, count)


def _cost(entry: Entry) -> int:
    """Roughly the memory that it holds."""
    return (
        1024 + entry.prompt.nbytes + 72 * len(entry.line.sampled_ids) + 256 * len(entry.line.images)
    )


def _line(rollout: Rollout) -> Line:
    request, output = rollout.request, rollout.output
    sampling, salt = request.sampling, request.cache_salt
    logprobs = [max(position.chosen.logprob, IMPOSSIBLE) for position in output.logprobs or ()]
    has_logprobs = len(logprobs) == len(output.token_ids) and math.isfinite(sum(logprobs))
    return Line(
        version=VERSION,
        id="",
        base=None,
        base_tokens=0,
        time=round(time.time(), 6),
        reply_id=rollout.reply_id,
        choice=output.index,
        finish_reason=output.finish_reason or "abort",
        tenant=hashlib.sha256(b"tenant:" + salt.encode()).hexdigest()[:32] if salt else None,
        model=request.model or "",
        adapter=request.adapter,
        fingerprint=request.fingerprint,
        weights=rollout.weights,
        adapter_weights=rollout.adapter_weights,
        sampling=Sampling(
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            min_p=sampling.min_p,
            presence_penalty=sampling.presence_penalty,
            frequency_penalty=sampling.frequency_penalty,
            repetition_penalty=sampling.repetition_penalty,
            min_tokens=sampling.min_tokens,
            has_logit_bias=bool(sampling.logit_bias),
            has_grammar=bool(sampling.structured_outputs or sampling.own_syntax),
        ),
        logprobs_mode=sampling.logprobs_mode if has_logprobs else None,
        prompt_ids=[],
        sampled_ids=list(output.token_ids),
        logprobs=logprobs if has_logprobs else None,
        images=tuple(Image(each.start, each.end, each.file.digest) for each in request.images),
    )
