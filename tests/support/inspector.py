"""What the browser tests do on the inspector's page, and a router to try it on."""

import contextlib
import dataclasses
import json

import httpx
from playwright.sync_api import expect

from render_serve.router.pool.discovery import Discovery
from render_serve.router.router import Router
from render_serve.router.router_options import RouterOptions, parse_target
from render_serve.router.routes import router_routes
from tests.support.processes import wait_until
from tests.support.scripted_engine import make_service, serving

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=2</script>'


def chat(*contents, **fields):
    """The user and the assistant speak in turn."""
    roles = ("user", "assistant")
    messages = [{"role": roles[i % 2], "content": text} for i, text in enumerate(contents)]
    return {"messages": messages, **fields}


def paste(page, body, side=0):
    """Returns the pane once it shows the answer."""
    pane = page.locator(".pane").nth(side)
    pane.locator("textarea").fill(body if isinstance(body, str) else json.dumps(body, indent=1))
    expect(pane).not_to_contain_class("stale")
    return pane


def shown_ids(pane):
    return pane.locator(".token").evaluate_all("all => all.map(box => +box.dataset.id)")


@contextlib.contextmanager
def routing(renderer, *workers, names=("m",), added=(), **options):
    """A router on loopback, once it has looked at the workers. Yields its URL, and itself."""
    defaults = {"health_interval": 0.1, "health_timeout": 60, "outage_wait": 0}
    defaults |= {"recheck_rate": 0, "spot_check_interval": 0}
    settings = RouterOptions(worker=tuple(map(parse_target, workers)), **defaults | options)
    router = Router(renderer.served_as(*names), settings, Discovery(settings), added)
    service = dataclasses.replace(
        make_service(renderer, router, role="router"),
        models=router.models,
        refresh_models=router.refresh_models,
        memory=router.memory,
    )
    with serving(service, [router_routes(router.report)]) as url:

        def states():
            return [row["state"] for row in httpx.get(url + "/workers").json()["workers"]]

        wait_until(lambda: "starting" not in states())
        yield url, router
