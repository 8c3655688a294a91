"""Slow renders leave the event loop, whatever makes them slow."""

import asyncio
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from render_serve.api import offload
from render_serve.api.server_options import ServerOptions
from render_serve.api.service import Service
from render_serve.pipeline.body import LARGE_BYTES
from render_serve.pipeline.model import ServedModel
from render_serve.protocol.errors import LimitError
from render_serve.protocol.rendered import Rendered
from render_serve.render import deadline
from render_serve.render.templates.template import ChatTemplate
from tests.support.scripted_engine import request_with
from tests.support.templates import DATE


async def render(work, body=2):
    """A route's first steps for a body of this many bytes, with `work` to render it."""
    results = []

    def render_prompt(prompt, **options):
        results.append(work())
        return Rendered(ids=np.zeros(1, np.uint32), text="a", fingerprint=None, date=DATE)

    renderer = SimpleNamespace(
        render_prompt=render_prompt, beginnings=None, vllm_habits=None, max_model_len=None
    )
    models = [ServedModel(["m"], None, renderer, None)]
    service = Service(role="renderer", options=ServerOptions(), models=models)
    await service.prepare(request_with(b'{"prompt": "a"}'.ljust(body)), "/tokenize", "count")
    return results


@pytest.mark.parametrize(
    ("body", "seconds", "inline"), [(2, 0, True), (LARGE_BYTES, 0, False), (2, 500, False)]
)
async def test_where_a_render_runs(monkeypatch, body, seconds, inline):
    monkeypatch.setattr(offload, "INLINE_SECONDS", 100)
    monkeypatch.setattr(offload, "_share", offload._LoopShare())

    def work():
        deadline.expect(seconds)
        return threading.current_thread()

    (thread,) = await render(work, body)
    assert (thread is threading.current_thread()) == inline


async def test_a_template_that_never_ends_costs_only_its_own_request():
    source = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    template, answered = ChatTemplate(source, timeout_s=0.5), threading.Event()

    def endless():
        if threading.current_thread() is not threading.main_thread():
            answered.wait(60)
        return template.render({}, DATE)

    stuck = asyncio.ensure_future(render(endless))
    await asyncio.sleep(0)
    assert await render(lambda: "small") == ["small"]
    assert not stuck.done()
    answered.set()
    with pytest.raises(LimitError, match="--template-timeout"):
        await stuck
