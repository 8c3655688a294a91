"""Watches each worker of the pool, from when it joins until it has drained."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import zmq.asyncio

from render_serve.backends.client import Transport, WorkerFault
from render_serve.backends.profile import (
    ESCAPED_IMAGES,
    IMAGES,
    KV_TRANSFER,
    Grade,
    LoadReport,
    Profile,
)
from render_serve.protocol.rendered import Feature
from render_serve.protocol.worker import SNAPSHOT_PATH
from render_serve.router import metrics
from render_serve.router.kv.index import KvIndex
from render_serve.router.kv.subscriber import EventSubscriber
from render_serve.router.pool.inspection import Inspector
from render_serve.router.pool.names import Names
from render_serve.router.pool.rechecks import demoted
from render_serve.router.pool.worker import Inspected, State, Uptime, Worker
from render_serve.router.router_options import RouterOptions, Target

log = logging.getLogger(__name__)

# For a worker that is absent or not ready, which is cheap to ask and may be about to start.
_STARTING_INTERVAL_S = 0.25
_FAILURES_TO_EJECT = 3
_EJECTION_INTERVALS = 5
_REPROBE_INTERVALS = 300
_LAST_GASP_S = 0.2  # A dead worker's connections have all broken by then.


@dataclass(frozen=True, kw_only=True)
class PoolContext:
    options: RouterOptions
    transport: Transport
    inspector: Inspector
    names: Names
    index: KvIndex
    zmq: zmq.asyncio.Context
    on_change: Callable[[], None]  # Workers have come or gone, or a state or profile has changed.
    has_other: Callable[[Worker], bool]  # Whether any other worker of its model is up.


class Monitor:
    def __init__(self, worker: Worker, shared: PoolContext) -> None:
        self._worker = worker
        self._shared = shared
        self._options = shared.options
        self._subscriber: EventSubscriber | None = None
        self._following: asyncio.Task[None] | None = None
        self._silences = 0
        self._reprobe_at = math.inf

    async def run(self) -> None:
        """Returns once the worker has been told to drain, and has."""
        worker = self._worker
        try:
            while worker.state is not State.DRAINING or worker.requests:
                worker.wake.clear()
                interval = await self._check()
                self._abort_silent_requests()
                self._shared.index.expire(worker.cache)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(interval):
                        await worker.wake.wait()
        finally:
            await self._unfollow()

    async def _check(self) -> float:
        """Returns the time until the next check."""
        worker, interval = self._worker, self._options.health_interval
        before, started = (worker.changes, worker.known), time.monotonic()
        try:
            await self._update()
        except WorkerFault as fault:
            streaming = any(exchange.heard_at > started for exchange in worker.exchanges)
            silent = fault.kind == "silent" and not streaming
            self._silences = self._silences + 1 if silent else 0
            # A worker too busy to answer a check is alive for as long as it sends tokens.
            if silent or fault.kind != "silent" or worker.state is not State.UP:
                worker.become(State.DOWN, fault.summary)
            if silent or fault.kind in ("unreachable", "broken") or (fault.status or 0) >= 500:
                self._note_outage(refuses=fault.kind == "unreachable")
            if fault.kind in ("unreachable", "broken", "silent", "busy"):
                interval = min(interval, _STARTING_INTERVAL_S)
        except Exception:
            log.exception("cannot check worker %s", worker.url)
            worker.become(State.DOWN, "checking it failed: see the router's log")
        else:
            self._silences = 0
            if worker.uptime.ended_at is not None:
                worker.uptime = Uptime()
            self._admit()
        worker.uptime.checked_at = started
        if (worker.changes, worker.known) != before:
            self._shared.on_change()
        return interval

    async def _update(self) -> None:
        worker = self._worker
        worker.stale |= time.monotonic() > self._reprobe_at
        if worker.known is not None and (not worker.stale or worker.state is State.DRAINING):
            if not self._restarted(await self._poll(worker.known)):
                await self._shared.names.follow(worker)
                return
            self._note_outage()
            worker.doubt("it restarted", stale=True)
        if worker.state is State.DRAINING:
            return
        # Inspection is slow to fail, so first see that something is there.
        status, _ = await self._shared.transport.fetch(worker.url + "/health")
        if status >= 500:
            raise WorkerFault("failed", "it is not healthy", status)
        worker.stale, worker.listed_at = False, time.monotonic()
        known = await self._shared.inspector.inspect(worker.target)
        report = await self._poll(known)
        if known.profile.boot_id not in (None, report.boot_id):
            raise WorkerFault("stale", "it restarted while it was inspected")
        await self._adopt(known, report)

    async def _poll(self, known: Inspected) -> LoadReport:
        worker = self._worker
        booked = worker.requests, worker.prefill_tokens
        try:
            report = await known.backend.poll()
        except WorkerFault:
            worker.other_requests = worker.other_tokens = 0
            raise
        worker.take_report(report, *booked)
        worker.boot_id = worker.boot_id or report.boot_id
        if self._subscriber is not None and not self._restarted(report):
            self._subscriber.published = report.next_event_seq
        return report

    def _restarted(self, report: LoadReport) -> bool:
        boots = report.boot_id, self._worker.boot_id
        return None not in boots and boots[0] != boots[1]

    async def _adopt(self, known: Inspected, report: LoadReport) -> None:
        worker = self._worker
        old = worker.known.profile if worker.known else None
        same_boot = report.boot_id is not None and report.boot_id == worker.boot_id
        if self._restarted(report):
            self._note_outage()
        same_use = same_boot and _use(worker.known) == _use(known)
        if not same_use:
            worker.demotions.clear()
        known = demoted(known, worker.demotions)
        profile = known.profile
        if not same_use or old is None or old.events != profile.events:
            await self._unfollow()
            self._shared.index.clear(worker.cache)
            worker.cache.own_adapter = known.backend.own_adapter
            self._follow(profile)
        worker.known, worker.boot_id = known, report.boot_id
        worker.cache.capacity = profile.cache_tokens
        wait = _REPROBE_INTERVALS * self._options.health_interval
        self._reprobe_at = time.monotonic() + wait if _lost_by_lateness(known) else math.inf
        if old is None or (old.model, _verdict(old)) != (profile.model, _verdict(profile)):
            _announce(worker.target, known.backend.name, profile)

    def _note_outage(self, refuses: bool = False) -> None:
        """A worker that drains looks as dead to a check, but its open requests carry on."""
        uptime, now = self._worker.uptime, time.monotonic()
        if uptime.ended_at is None:
            uptime.ended_at, uptime.refuses = now, refuses
        elif now > (gone_at := uptime.ended_at + _LAST_GASP_S):
            uptime.drains |= any(
                exchange.waiting_since is not None
                and (uptime.refuses or exchange.heard_at > gone_at)
                for exchange in self._worker.exchanges
            )

    def _admit(self) -> None:
        """Ejects for a while a worker that passes its checks but fails requests."""
        worker, now = self._worker, time.monotonic()
        if worker.failures >= _FAILURES_TO_EJECT and self._shared.has_other(worker):
            detail = f"it failed {worker.failures} requests in a row"
            worker.ejected_until = now + _EJECTION_INTERVALS * self._options.health_interval
            worker.failures = _FAILURES_TO_EJECT - 1
            worker.become(State.DOWN, detail)
        elif now < worker.ejected_until and self._shared.has_other(worker):
            worker.stale = False
        elif worker.state is State.CHECKING and worker.wake.is_set():
            return  # This check may be older than the doubt, and the next one starts at once.
        elif not worker.stale:  # It is stale again if a request got a 409 during the check.
            worker.become(State.UP)

    def _abort_silent_requests(self) -> None:
        overdue = time.monotonic() - self._options.worker_timeout
        for exchange in list(self._worker.exchanges):
            since = exchange.waiting_since
            if since is not None and (self._silences >= 2 or since < overdue):
                exchange.abort()

    def _follow(self, profile: Profile) -> None:
        if profile.events is None or profile.grade is Grade.OTHER_MODEL:
            return
        shared, url = self._shared, self._worker.url + SNAPSHOT_PATH
        self._subscriber = EventSubscriber(
            shared.zmq,
            profile.events,
            shared.index,
            self._worker.cache,
            lambda: shared.transport.get(url),
        )
        self._following = asyncio.create_task(self._subscriber.run())

    async def _unfollow(self) -> None:
        task, self._following, self._subscriber = self._following, None, None
        if task is not None:
            task.cancel()
            await asyncio.wait([task])


def _use(known: Inspected | None) -> tuple[str | None, str | None] | None:
    return known and (known.profile.model, known.backend.own_adapter)


def _lost_by_lateness(known: Inspected) -> bool:
    """Whether it may be refused images only because it was busy."""
    takes_all = known.profile.capabilities >= {IMAGES, ESCAPED_IMAGES}
    passed = known.profile.features.get(Feature.IMAGES, True)
    return known.backend.was_late and not (takes_all and passed)


def _verdict(profile: Profile) -> str:
    habits = "".join(f"\nhabit, {name}: it {habit}" for name, habit in profile.habits.items())
    return f"{profile.grade}{': ' if profile.explanation else ''}{profile.explanation}{habits}"


def _announce(target: Target, engine: str, profile: Profile) -> None:
    if profile.explanation:
        metrics.MISMATCHES.labels("inspection").inc()
    level = logging.WARNING if profile.explanation else logging.INFO
    what = f"{engine}, {profile.model}" if profile.model else engine
    log.log(level, "worker %s (%s) is %s", target.url, what, _verdict(profile))
    if target.role and profile.model and KV_TRANSFER not in profile.capabilities:
        fate = "gets no requests" if profile.prefills_only else "does all its own prefill"
        why = "only a vLLM with a NixlConnector can share a request"
        log.warning("worker %s has role=%s and %s: %s", target.url, target.role, fate, why)


class Pool:
    def __init__(self, workers: list[Worker], shared: PoolContext) -> None:
        """It keeps `workers` up to date, in place."""
        self._workers = workers
        self._shared = shared
        self._tasks: set[asyncio.Task[None]] = set()

    def reconcile(self, targets: Sequence[Target]) -> None:
        """A worker that is no longer listed gets nothing new, and leaves when it is idle."""
        staying = {w.target: w for w in self._workers if w.state is not State.DRAINING}
        leaving = staying.keys() - set(targets)
        for target in leaving:
            log.info("worker %s is draining", target.url)
            staying[target].become(State.DRAINING)
            staying[target].wake.set()
        for target in targets:
            if target not in staying:
                worker = Worker(target, self._shared.index.add())
                self._workers.append(worker)
                task = asyncio.create_task(self._watch(worker))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)
        if staying.keys() != set(targets):
            self._shared.on_change()

    async def close(self) -> None:
        # A cancellation that meets an HTTP client's own timeout can be lost, so it is repeated.
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks, timeout=1)

    async def _watch(self, worker: Worker) -> None:
        await Monitor(worker, self._shared).run()
        self._workers.remove(worker)
        self._shared.index.discard(worker.cache)
        self._shared.on_change()
        log.info("worker %s has left", worker.url)
