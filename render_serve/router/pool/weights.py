"""Finds out whether a model's workers have the same weights, and says so if they do not."""

import asyncio
import contextlib
import contextvars
import logging
import secrets
import time
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from prometheus_client import Gauge

from render_serve.backends import spot_check
from render_serve.backends.backend import Backend
from render_serve.backends.client import WorkerFault
from render_serve.backends.connections import Connections
from render_serve.backends.exchange import Exchange
from render_serve.backends.profile import Grade, Profile
from render_serve.backends.spot_check import TOLERANCE, Reading, distance
from render_serve.backends.streams import next_delta
from render_serve.fingerprint.differences import printable
from render_serve.pipeline.model import ServedModel
from render_serve.protocol.conversation import Json
from render_serve.protocol.engine import TokenRequest
from render_serve.protocol.errors import ServeError
from render_serve.protocol.rendered import Feature, TokenIds
from render_serve.router.pool.weight_verdicts import Evidence, Verdict, judge, vote
from render_serve.router.pool.worker import Inspected, Worker
from render_serve.router.router_options import RouterOptions

log = logging.getLogger(__name__)

MISMATCHES = Gauge(
    "render_serve_router_weight_mismatches",
    "Workers whose weights are not those of most, by logprobs, report or adapter_report.",
    ["model", "found_by"],
)

_AT_ONCE = 8  # Workers. Each gets one prompt at a time.
_TIMEOUT_S = 120.0  # For all of a worker's prompts, which wait in its queue like any others.
_FIRST_RETRY_S = 30.0
_MOST_DOUBLINGS = 7  # Of the wait for a retry, to about an hour.
_FAILURES_TO_FORGET = 3  # So that an alarm does not come and go with a worker's load.
_MOST_NAMED = 8  # In a line of the log, and of one worker's adapters.
_ADVICE = {
    "logprobs": "Their logprobs differ by more than dtypes and engines explain. Unless this is a "
    "rollout, see which checkpoint and quantisation each has loaded, and give a fine-tune its own "
    "--served-model-name",
    "report": "They report different weights, and no spot check can tell. If the files differ, "
    "give each checkpoint its own --served-model-name",
    "adapter_report": "They report different paths or files for one adapter. If the files differ, "
    "load the same ones on each, or use two names",
}


@dataclass(eq=False, slots=True)
class _Group:
    """Workers whose readings are near its first one."""

    first: Reading
    number: int


@dataclass(slots=True)
class _Check:
    """What came of a worker's spot checks."""

    backend: Backend | None = None  # The last one asked. Each inspection makes another.
    due_at: float = 0.0
    group: _Group | None = None
    span: float = 0.0  # From the group's first reading.
    failures: int = 0  # In a row.
    detail: str = ""


_UNCHECKED = _Check()


class WeightChecks:
    """It changes no worker's state or traffic, since a rollout of new weights is legitimate."""

    def __init__(
        self,
        model: ServedModel,
        workers: Sequence[Worker],
        connections: Connections,
        options: RouterOptions,
    ) -> None:
        self._model, self._workers, self._connections = model, workers, connections
        self._interval = options.spot_check_interval
        self._prompts: Sequence[TokenIds] = ()
        # A stream may ask about a worker that has left the pool.
        self._checks: weakref.WeakKeyDictionary[Worker, _Check] = weakref.WeakKeyDictionary()
        self._groups_made = 0
        self._verdicts: dict[Worker, Verdict] = {}
        self._gaps: dict[_Group, float] = {}  # From each odd group to the largest other one.
        self._odd_adapters: dict[Worker, list[str]] = {}
        self._alarms: dict[str, frozenset[str]] = {}  # The odd URLs, by what found them.
        self._wake = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._is_reading = self._is_closed = False

    def pool_changed(self) -> None:
        if self._is_closed:
            return
        if self._task is None and self._askable():
            self._task = asyncio.create_task(self._run(), context=contextvars.Context())
        self._wake.set()
        if not self._is_reading:
            self._judge()

    def describe(self, worker: Worker) -> Json:
        verdict, check = self._verdicts.get(worker, Verdict()), self._checks.get(worker, _UNCHECKED)
        group = check.group if verdict.by == "logprobs" else None
        return {
            "verdict": verdict.standing,
            "found_by": verdict.by,
            "reported": worker.known and worker.known.profile.weights,
            "group": group and group.number,
            "distance": group and round(self._gaps.get(group, check.span), 3),
            "detail": self._obstacle(worker.known) or check.detail,
            "odd_adapters": self._odd_adapters.get(worker, [])[:_MOST_NAMED],
        }

    def differ(self, a: Worker, b: Worker) -> bool:
        """Whether their last spot checks disagree. False if either has none."""
        one, other = self._checks.get(a, _UNCHECKED).group, self._checks.get(b, _UNCHECKED).group
        return one is not other and None not in (one, other)

    async def close(self) -> None:
        self._is_closed = True
        # A cancellation that meets a timeout can be lost, so it is repeated.
        while self._task and self._task.cancel():
            await asyncio.wait([self._task], timeout=1)

    def _serving(self) -> dict[Worker, Inspected]:
        up = (w for w in self._workers if w.in_service)
        return {w: w.known for w in up if w.known and w.known.profile.grade != Grade.OTHER_MODEL}

    def _obstacle(self, known: Inspected | None) -> str:
        """Why a worker gets no spot check."""
        if known is None:
            return ""
        profile = known.profile
        if not self._interval:
            return "--spot-check-interval is 0"
        if profile.capabilities.isdisjoint(("logprobs", spot_check.SOME_LOGPROBS)):
            return "its engine is not asked for logprobs"
        # An ID past the embeddings kills some engines.
        is_shown = self._model.renderer.digest in profile.digests
        return "" if is_shown and profile.features.get(Feature.TEXT, True) else "it gets no IDs"

    def _askable(self) -> dict[Worker, Inspected]:
        able = {w: known for w, known in self._serving().items() if not self._obstacle(known)}
        return able if len(able) > 1 else {}

    def _due_at(self, worker: Worker, known: Inspected) -> float:
        check = self._checks.setdefault(worker, _Check())
        # The wait after a failure outlasts a restart, in case it was the check that caused it.
        return check.due_at if check.backend is known.backend or check.failures else 0.0

    async def _run(self) -> None:
        self._prompts = await asyncio.to_thread(spot_check.prompts, self._model)
        while True:
            self._wake.clear()
            times = {w: self._due_at(w, known) for w, known in self._askable().items()}
            now = time.monotonic()
            if due := {worker for worker, due_at in times.items() if due_at <= now}:
                self._is_reading, groups = True, self._groups_made
                await self._check_all([worker for worker in times if worker in due])
                if self._groups_made > groups:
                    # The others may have been updated in place too, since they were last asked.
                    rest = (worker for worker in times if worker not in due)
                    await self._check_all([w for w in rest if not self._checks[w].failures])
                self._is_reading = False
                self._judge()
                continue
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(times.values()) - now if times else None):
                    await self._wake.wait()

    async def _check_all(self, workers: Iterable[Worker]) -> None:
        waiting = iter(workers)

        async def take_turns() -> None:
            for worker in waiting:
                known = worker.known
                if worker.in_service and known and not self._obstacle(known):
                    await self._check(worker, known)

        await asyncio.gather(*(take_turns() for _ in range(_AT_ONCE)))

    async def _check(self, worker: Worker, known: Inspected) -> None:
        check, backend = self._checks[worker], known.backend
        # Blocks that it cached before an update of its weights would hide that update.
        salt = secrets.token_hex(8) if "cache_salt" in known.profile.capabilities else None
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                found = await take_reading(
                    backend, self._connections, self._model, self._prompts, salt
                )
        except Exception as error:  # Whatever it is, the other workers are still to be checked.
            if not isinstance(error, WorkerFault | ServeError | TimeoutError):
                log.exception("cannot spot-check worker %s", worker.url)
            cause = error.summary if isinstance(error, WorkerFault) else str(error)
            check.detail = f"its spot check failed: {printable(cause[:200]) or 'no answer in time'}"
            if not check.failures:
                log.info("worker %s: %s", worker.url, check.detail)
            wait = min(self._interval, _FIRST_RETRY_S) * 2 ** min(check.failures, _MOST_DOUBLINGS)
            check.failures += 1
            if check.backend is not backend or check.failures >= _FAILURES_TO_FORGET:
                check.group = None
        else:
            check.group, check.span = self._group_for(found)
            check.failures, check.detail, wait = 0, "", self._interval
        check.backend, check.due_at = backend, time.monotonic() + wait

    def _group_for(self, reading: Reading) -> tuple[_Group, float]:
        """The nearest, so that a worker at the edge of the tolerance does not go to and fro."""
        spans = {group: distance(group.first, reading) for group in self._groups(self._workers)}
        nearest = min(spans, key=spans.__getitem__, default=None)
        if nearest is not None and spans[nearest] <= TOLERANCE:
            return nearest, spans[nearest]
        self._groups_made += 1
        return _Group(reading, self._groups_made), 0.0

    def _groups(self, workers: Iterable[Worker]) -> list[_Group]:
        """The largest first."""
        checks = filter(None, map(self._checks.get, workers))
        return [group for group, _ in Counter(c.group for c in checks).most_common() if group]

    def _judge(self) -> None:
        serving, askable, evidence = self._serving(), self._askable(), {}
        for worker, known in serving.items():
            check = self._checks.get(worker, _UNCHECKED)
            is_current = check.backend is known.backend
            if worker in askable and not (is_current or check.failures):
                continue  # Its spot check is about to outrank its report.
            group = check.group if is_current else None
            evidence[worker] = Evidence(known.backend.name, _report(known.profile), group)
        self._verdicts, self._odd_adapters = judge(evidence), _odd_adapters(serving)
        checked = {w: v for w, v in self._verdicts.items() if v.by == "logprobs"}
        groups = self._groups(checked)
        self._gaps = {
            group: distance(group.first, groups[group is groups[0]].first)
            for group in self._groups(w for w, verdict in checked.items() if verdict.is_odd)
        }
        for by in ("logprobs", "report"):
            self._announce(by, [w for w, v in self._verdicts.items() if v.is_odd and v.by == by])
        self._announce("adapter_report", list(self._odd_adapters))

    def _announce(self, by: str, odd: Sequence[Worker]) -> None:
        name, urls = self._model.names[0], frozenset(worker.url for worker in odd)
        MISMATCHES.labels(name, by).set(len(odd))
        if urls == self._alarms.get(by, frozenset()):
            return
        self._alarms[by] = urls
        if not odd:
            log.info("no workers of %s are found to differ by %s any more", name, by)
            return
        named = ", ".join(worker.url for worker in odd[:_MOST_NAMED])
        more = f" and {len(odd) - _MOST_NAMED} more" if len(odd) > _MOST_NAMED else ""
        log.warning(
            "the workers of %s do not all have the same weights, and all get its requests: look "
            "at %s%s in GET /workers. %s",
            *(name, named, more, _ADVICE[by]),
        )


def _report(profile: Profile) -> str | None:
    """Ours ends in the dtype, which makes no other weights."""
    if profile.ours and profile.weights:
        return profile.weights.rsplit("-", 1)[0]
    return profile.weights


def _odd_adapters(serving: dict[Worker, Inspected]) -> dict[Worker, list[str]]:
    """No adapter is spot-checked: that would load each one, and push out those in use."""
    paths: defaultdict[tuple[str, str], dict[Worker, str]] = defaultdict(dict)
    for worker, known in serving.items():
        for name, path in known.profile.adapters.items():
            if path is not None:
                paths[known.backend.name, name][worker] = path
    odd = defaultdict(list)
    for (_, name), reported in paths.items():
        for worker, standing in vote(reported).items():
            if standing != "agrees":
                odd[worker].append(name)
    return dict(odd)


async def take_reading(
    backend: Backend,
    connections: Connections,
    model: ServedModel,
    prompts: Sequence[TokenIds],
    cache_salt: str | None = None,
) -> Reading:
    """One prompt at a time. Raises `WorkerFault` or `ServeError`."""
    reading: list[dict[int, float]] = []
    for ids in prompts:
        request = TokenRequest(
            request_id=f"spot-check-{secrets.token_hex(8)}",
            token_ids=ids,
            sampling=spot_check.SAMPLING,
            fingerprint=model.renderer.digest,
            cache_salt=cache_salt,
        )
        call = backend.call(request, True)
        with contextlib.closing(Exchange(connections)) as exchange:
            url, reuse = backend.url + call.path, backend.reuses_connections
            await exchange.send(url, call.body, {}, reuse=reuse)
            if exchange.status != 200:
                raise await exchange.error()
            delta = await next_delta(exchange, call.decoder)
            positions = delta.logprobs
            while delta.finish_reason is None:
                delta = await next_delta(exchange, call.decoder)
                positions = positions or delta.logprobs
        if (found := spot_check.likeliest(positions[0]) if positions else None) is None:
            raise WorkerFault("failed", "it gives too few logprobs")
        reading.append(found)
    return reading
