"""One worker as the router sees it, and the load that the router has booked on it."""

import asyncio
import logging
from collections import Counter
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple

from render_serve.backends.backend import Backend
from render_serve.backends.comparing import Source
from render_serve.backends.exchange import Exchange
from render_serve.backends.profile import KV_TRANSFER, LoadReport, Profile
from render_serve.protocol.rendered import Feature
from render_serve.router.kv.index import WorkerCache
from render_serve.router.router_options import Target

log = logging.getLogger(__name__)


class State(StrEnum):
    STARTING = "starting"
    UP = "up"
    CHECKING = "checking"  # A request gave cause for doubt, and a check is under way.
    DOWN = "down"
    DRAINING = "draining"


class Inspected(NamedTuple):
    backend: Backend
    profile: Profile
    predicted: Source | None = None  # What a stock engine may give in place of our IDs.


@dataclass(slots=True)
class Hits:
    """Token counts. The last two are over requests whose worker reported its hit."""

    routed: int = 0
    predicted: int = 0
    reported: int = 0
    cached: int = 0


@dataclass(slots=True, eq=False)
class Uptime:
    """A worker's time in service, up to the first check that fails or finds it restarted."""

    checked_at: float = 0.0  # When the last finished check began.
    ended_at: float | None = None
    refuses: bool = False  # It ended by refusing connections.
    drains: bool = False  # It went on serving its open requests after the end.
    blamed: bool = False  # A request has been found that may have ended it.


class Worker:
    def __init__(self, target: Target, cache: WorkerCache) -> None:
        self.target = target
        self.url = target.url
        self.cache = cache
        self.state = State.STARTING
        self.detail = ""
        self.uptime = Uptime()
        self.changes = 0  # Of state. One may be made and undone during a single check.
        self.known: Inspected | None = None
        self.boot_id: str | None = None
        self.listed_at = 0.0  # When it was last asked for its models.
        self.stale = True  # Whether `known` must be fetched again.
        self.demotions: dict[Feature, str] = {}  # What live requests disproved, and how.
        self.unexplained: Backend | None = None  # As inspected when a re-check last warned.
        self.wake = asyncio.Event()  # Set it for a check now.
        self.failures = 0  # Requests that it failed in a row.
        self.ejected_until = 0.0
        self.exchanges: set[Exchange] = set()
        self.requests = 0
        self.prefill_tokens = 0
        # What it reports beyond this router's bookings: other replicas, and direct callers.
        self.other_requests = 0
        self.other_tokens = 0
        self.last_used = 0
        self.hits = Hits()
        self.forwards: Counter[str] = Counter()

    @property
    def model(self) -> str | None:
        return self.known.profile.model if self.known else None

    @property
    def in_service(self) -> bool:
        """Up, or being checked after a failed request."""
        return self.state in (State.UP, State.CHECKING)

    def acts_as(self, role: str) -> bool:
        """Whether it has this role in split requests, and an engine that can play it."""
        able = self.known is not None and KV_TRANSFER in self.known.profile.capabilities
        return able and self.target.role == role

    def become(self, state: State, detail: str = "") -> None:
        if self.state is State.DRAINING:
            return
        if state is State.DOWN and self.state is State.STARTING:
            log.info("waiting for worker %s: %s", self.url, detail)
        elif state is State.DOWN and (self.state, self.detail) != (state, detail):
            log.warning("worker %s is down: %s", self.url, detail)
        elif state is State.UP and self.state in (State.DOWN, State.STARTING):
            log.info("worker %s is up", self.url)
        self.changes += state is not self.state
        self.state, self.detail = state, detail
        self.stale |= state is State.DOWN

    def doubt(self, detail: str, stale: bool = False) -> None:
        """Sends it nothing until it has been checked."""
        self.stale |= stale
        if self.state is State.UP:
            self.become(State.CHECKING, detail)
        self.wake.set()

    def note(self, subject: str, detail: str) -> None:
        """Logs it, and adds it to the explanation, once for each subject and inspection."""
        if (known := self.known) is None or subject in (said := known.profile.explanation):
            return
        log.warning("worker %s: %s: %s", self.url, subject, detail)
        explanation = f"{said}\n{subject}: {detail}".lstrip()
        self.known = known._replace(profile=replace(known.profile, explanation=explanation))

    def take_report(self, report: LoadReport, requests_before: int, tokens_before: int) -> None:
        """The report was made at some time during the poll, so own load is the larger end's."""
        self.other_requests = max(0, report.requests - max(requests_before, self.requests))
        own_tokens = max(tokens_before, self.prefill_tokens)
        self.other_tokens = max(0, report.prefill_tokens - own_tokens)
