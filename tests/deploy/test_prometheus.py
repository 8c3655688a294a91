"""A real Prometheus, set up from deploy/monitoring, watches a healthy and a troubled fleet."""

import asyncio
import math
import shutil
import subprocess
from collections import deque
from functools import partial

import httpx
import pytest
import yaml

from tests.support.fake_vllm import FakeVllm
from tests.support.fake_workers import POISON
from tests.support.monitoring import (
    ALERTS,
    FOLDER,
    KEYS,
    TARGETS,
    Servers,
    chat,
    eventually,
    filled,
    program,
    promtool,
    reaches,
)
from tests.support.processes import free_port

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

RULES = " ".join(f"Rule {number}." for number in range(900))  # About 5,000 tokens.


class Prometheus:
    """The example configuration, with our addresses and a quicker pace. The rules are unchanged."""

    def __init__(self, folder, cleanup, routers, workers):
        folder = shutil.copytree(FOLDER, folder)
        for name, key in KEYS.items():
            (folder / name).write_text(key + "\n")
        path = folder / "prometheus.yaml"
        config = yaml.safe_load(path.read_text())
        config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        for scrape, fleets in zip(config["scrape_configs"], (routers, workers), strict=True):
            scrape["static_configs"] = [
                {"targets": [f"127.0.0.1:{s.port}" for s in servers], "labels": {"job": job}}
                for job, servers in fleets.items()
            ]
        path.write_text(yaml.safe_dump(config))
        assert (checked := promtool("check", "config", path)).returncode == 0, checked.stdout
        self._targets = sum(map(len, (*routers.values(), *workers.values())))
        address = f"127.0.0.1:{free_port()}"
        flags = (f"--config.file={path}", f"--web.listen-address={address}", "--log.level=warn")
        store = f"--storage.tsdb.path={folder / 'data'}"
        process = subprocess.Popen([program("prometheus"), store, *flags])
        cleanup.callback(process.wait)
        cleanup.callback(process.kill)
        self._client = httpx.AsyncClient(base_url=f"http://{address}")
        cleanup.push_async_callback(self._client.aclose)

    async def _get(self, route, **params):
        reply = await self._client.get(f"/api/v1/{route}", params=params)
        assert reply.status_code == 200, reply.text
        return reply.json()["data"]

    async def values(self, query):
        return [float(row["value"][1]) for row in (await self._get("query", query=query))["result"]]

    async def started(self):
        async def is_ready():
            try:
                return (await self._client.get("/-/ready")).status_code == 200
            except httpx.TransportError:
                return False

        await eventually(is_ready)
        await self.caught_up()

    async def caught_up(self):
        """Returns once each target has been scraped anew, and the rules have run on that."""
        for count, query in (
            (self._targets, "up == 1 and timestamp(up) > {}"),
            (1, "timestamp(up) > {} + 2"),
        ):
            now = (await self._get("query", query="time()"))["result"][0]

            await eventually(partial(self._finds, count, query.format(now)))

    async def _finds(self, count, query):
        return len(await self.values(query)) >= count

    async def active(self, job):
        """Pending ones too: only their `for` is left to wait, which `test_alerts.py` covers."""
        alerts = [a for a in (await self._get("alerts"))["alerts"] if a["labels"]["job"] == job]
        for alert in alerts:
            assert not set("<>{}") & set(alert["annotations"]["summary"]), alert
        return {alert["labels"]["alertname"].removeprefix("RenderServe") for alert in alerts}

    async def raises(self, *names):
        async def holds():
            return set(names) <= await self.active("troubled")

        await eventually(holds)
        return set(names)


async def test_faults_raise_alerts_in_their_own_fleet_and_each_panel_has_data(fleet, odd, tmp_path):
    program("prometheus")
    servers = Servers(fleet, tmp_path / "model")
    worker, service = servers.worker(), servers.render_service()
    replicas = [servers.router([worker.url]) for _ in range(2)]
    good, targets = await servers.vouched_for(3)
    other_template = await fleet.add(FakeVllm, odd)
    limits = ("--max-worker-requests=1", "--max-queue=1", "--queue-timeout=600", "--outage-wait=0")
    router = servers.router([*targets, other_template.url], "--media=omit", *limits)
    await reaches(router, "up", "up", "up", "up")
    for replica in replicas:
        await reaches(replica, "up")
    routers, others = {"healthy": replicas, "troubled": [router]}, {"healthy": [worker, service]}
    prometheus = Prometheus(tmp_path / "prometheus", fleet.cleanup, routers, others)
    await prometheus.started()
    assert await prometheus.active("healthy") == set()
    # It gets no request while the others have room, and its grade is a good worker's.
    raised = await prometheus.raises("MismatchedWorkers")
    assert await prometheus.active("troubled") == raised

    turns = ["Hello"]
    for turn in range(30):
        assert (await chat(replicas[turn % 2], RULES, *turns)).status_code == 200
        await chat(router, f"The time is {turn}. {RULES}", *turns)
        # The stand-ins report next to no cached tokens, whatever they have been sent.
        await chat(router, RULES, "The same again")
        turns += [f"Answer {turn}", f"Question {turn}"]
        if turn == 1:
            await prometheus.caught_up()
    raised |= await prometheus.raises("CacheBreaks", "HitsMispredicted")
    await prometheus.caught_up()
    assert await prometheus.active("troubled") == raised

    faults = deque([(2, "cut")])  # For whichever of them gets the request.
    for each in good:
        each.faults = faults
    assert "[DONE]" in (await chat(router)).text
    raised |= await prometheus.raises("Failovers")

    await reaches(router, "up", "up", "up", "up")
    for each in (*good, other_template):
        each.faults = deque([(1, "hang")])
    held = [asyncio.create_task(chat(router)) for _ in range(5)]
    raised |= await prometheus.raises("RouterQueueStays")
    for _ in range(2):  # A series' first value is no increase.
        assert {(await chat(router)).status_code for _ in range(30)} == {429}
        await prometheus.caught_up()
    raised |= await prometheus.raises("Overloaded")
    for each in (*good, other_template):
        each.resume.set()
    await asyncio.gather(*held)

    for each in good:
        each.poison = (0, "die")
    assert (await chat(router, temperature=POISON)).status_code == 503
    raised |= await prometheus.raises("RequestKillsWorkers", "WorkersDown")

    for each in good:
        await each.kill()
    await reaches(router, "down", "down", "down", "up")
    for _ in range(2):
        assert {(await chat(router)).headers["x-render-mode"] for _ in range(20)} == {"text"}
        await prometheus.caught_up()
    raised |= await prometheus.raises("RequestsGoAsText")

    await other_template.kill()
    await reaches(router, "down", "down", "down", "down")
    assert {(await chat(router)).status_code for _ in range(40)} == {503}
    raised |= await prometheus.raises("ModelHasNoWorker", "RequestsFail")

    for target in TARGETS:
        values = await prometheus.values(filled(target["expr"], "healthy"))
        assert values, target["expr"]
        assert all(map(math.isfinite, values)), target["expr"]
        await prometheus.values(filled(target["expr"], "(healthy|troubled)"))
    assert await prometheus.active("healthy") == set()

    router.stop()
    raised |= await prometheus.raises("NoRouter")
    unseen = {name.removeprefix("RenderServe") for name in ALERTS} - raised
    assert unseen == {"WeightsDiffer", "WorkerQueueStays"}  # They need more real workers.
