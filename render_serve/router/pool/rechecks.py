"""Has stock workers render a sample of live requests, and demotes one that disagrees."""

import asyncio
import contextvars
import dataclasses
import json
import logging
import random

from render_serve.backends.client import ProbeError
from render_serve.backends.grading import BASIC
from render_serve.backends.live_check import ONLY_AS_PLAIN_CHAT, check_live
from render_serve.pipeline.model import ServedModel
from render_serve.pipeline.probes import Probe
from render_serve.protocol.engine import Origin
from render_serve.protocol.rendered import Feature
from render_serve.render import budget
from render_serve.router import metrics
from render_serve.router.pool.worker import Inspected, Worker

log = logging.getLogger(__name__)

_UNEXPLAINED = (
    "rendered a live request neither as we do nor as we predict, but agreed on it as a plain chat: "
    "it has a habit that we do not know, or its template differs on names, parts or system turns"
)
_MAX_BYTES = 32 << 20  # A re-check reads and renders a request again, outside its budget.


class Rechecks:
    def __init__(self, model: ServedModel, rate: float) -> None:
        self._model = model
        self._rate = rate
        self._running: dict[Worker, asyncio.Task[None]] = {}  # At most one for each worker.

    def consider(self, worker: Worker, known: Inspected, origin: Origin | None) -> None:
        if not known.profile.features or origin is None or budget.spent() > _MAX_BYTES:
            return
        if origin.needs_ids:  # The engine knows nothing of that field, such as a prefix.
            return
        if origin.trimmed or (known.predicted and Feature.TRUNCATION in origin.features):
            return
        if worker not in self._running and random.random() < self._rate:
            task = self._running[worker] = asyncio.create_task(
                self._run(worker, known, origin), context=contextvars.Context()
            )
            task.add_done_callback(lambda _: self._running.pop(worker))

    async def close(self) -> None:
        for task in self._running.values():
            task.cancel()
        await asyncio.gather(*self._running.values(), return_exceptions=True)

    async def _run(self, worker: Worker, known: Inspected, origin: Origin) -> None:
        feature = Feature.IMAGES if Feature.IMAGES in origin.features else None
        probe = Probe("live", feature, origin.path, json.loads(origin.body))
        try:
            outcome = await check_live(
                self._model, known.backend, known.predicted, probe, origin.date
            )
        except ProbeError:
            metrics.RECHECKS.labels("failed").inc()
            return
        found = outcome.difference
        result = "agreed" if outcome.agrees else "disagreed" if found else "skipped"
        if outcome.probe.name == ONLY_AS_PLAIN_CHAT:
            result = ONLY_AS_PLAIN_CHAT
            if worker.unexplained is not known.backend:  # Once for each inspection.
                worker.unexplained = known.backend
                log.warning("worker %s %s", worker.url, _UNEXPLAINED)
        metrics.RECHECKS.labels(result).inc()
        if found is None or not worker.known or worker.known.backend is not known.backend:
            return
        # Blame the rarest traits. If the fault is more basic, a plainer request will show it.
        blamed = origin.features - BASIC or origin.features - {Feature.TEXT} or {Feature.TEXT}
        why = (
            f"a live request differed at token {found.position}, so requests with "
            f"{', '.join(sorted(blamed))} get no token IDs until it restarts"
        )
        metrics.MISMATCHES.labels("recheck").inc()
        log.warning("worker %s is demoted: %s", worker.url, why)
        worker.demotions |= dict.fromkeys(blamed, why)
        worker.known = demoted(worker.known, worker.demotions)


def demoted(known: Inspected, demotions: dict[Feature, str]) -> Inspected:
    profile = known.profile
    if not demotions or not profile.features:
        return known
    lines = dict.fromkeys([*profile.explanation.splitlines(), *demotions.values()])
    return known._replace(
        profile=dataclasses.replace(
            profile,
            features={**profile.features, **dict.fromkeys(demotions, False)},
            escapes=profile.escapes and Feature.CONTROL_TEXT not in demotions,
            explanation="\n".join(lines),
        )
    )
