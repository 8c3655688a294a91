"""The files of deploy/monitoring, and real servers with the faults that those files watch for."""

import asyncio
import json
import re
import shutil
import subprocess

import httpx
import pytest
import yaml

from render_serve import Renderer
from tests.support.checkpoints import write_checkpoint
from tests.support.data import ROOT
from tests.support.fake_vllm import FakeVllm
from tests.support.fake_workers import CHAT
from tests.support.processes import Server

FOLDER = ROOT / "deploy" / "monitoring"
GROUPS = yaml.safe_load((FOLDER / "alerts.yaml").read_text())["groups"]
ALERTS = {rule["alert"]: rule for group in GROUPS for rule in group["rules"]}
DASHBOARD = json.loads((FOLDER / "dashboard.json").read_text())
PANELS = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]
TARGETS = [target for panel in PANELS for target in panel["targets"]]
KEYS = {"api-key": "for-clients", "worker-api-key": "for-workers"}


def filled(query, job):
    """As Grafana sends it, with all instances chosen."""
    variables = {v["name"]: v.get("allValue") for v in DASHBOARD["templating"]["list"]}
    variables |= {"job": job, "__rate_interval": "5m"}
    return re.sub(r"\$(\w+)", lambda found: variables[found[1]], query)


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on PATH")


def promtool(*args, **options):
    command = [program("promtool"), *args]
    return subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )


async def eventually(condition):
    async with asyncio.timeout(120):
        while not (result := await condition()):
            await asyncio.sleep(0.05)
    return result


class Servers:
    """Real processes that serve a tiny model as `m`. `fleet` stops them."""

    def __init__(self, fleet, folder):
        self.fleet = fleet
        self.model = write_checkpoint(folder, tokenizer=True, max_position_embeddings=8192)

    def _start(self, role, key, *flags):
        server = Server(role, self.model, "--served-model-name=m", f"--api-key={key}", *flags)
        self.fleet.cleanup.callback(server.stop)
        headers = {"authorization": f"Bearer {key}"}
        server.client = httpx.AsyncClient(base_url=server.url, headers=headers, timeout=200)
        self.fleet.cleanup.push_async_callback(server.client.aclose)
        return server

    def render_service(self):
        return self._start("serve", KEYS["worker-api-key"])

    def worker(self):
        flags = ("--threads=1", "--kv-cache-memory-bytes=64MiB")
        return self._start("worker", KEYS["worker-api-key"], *flags)

    def router(self, targets, *flags):
        checks = ("--health-interval=0.1", "--health-timeout=60", "--spot-check-interval=0")
        workers = (f"--worker={target}" for target in targets)
        key = f"--worker-api-key={KEYS['worker-api-key']}"
        return self._start("router", KEYS["api-key"], key, *checks, *workers, *flags)

    async def vouched_for(self, count):
        """Stand-ins for vLLM, and their `--worker` values, which spare them the probes."""
        workers = [await self.fleet.add(FakeVllm) for _ in range(count)]
        digest = Renderer.from_pretrained(self.model, media="omit").fingerprint.digest
        return workers, [f"{worker.url},digest={digest}" for worker in workers]


async def reaches(router, *states):
    await asyncio.to_thread(router.wait)

    async def holds():
        rows = (await router.client.get("/workers")).json()["workers"]
        return [row["state"] for row in rows] == list(states)

    await eventually(holds)


async def chat(server, *contents, **fields):
    """The first content is the system's, and then the user and the assistant take turns."""
    contents = contents or ("Be brief.", "Hello")
    roles = ["system", *["user", "assistant"] * len(contents)]
    messages = [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]
    body = {"model": "m", "messages": messages, "max_tokens": 4, "stream": True}
    return await server.client.post(CHAT, json=body | fields)
