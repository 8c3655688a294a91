"""Slow renders leave the event loop, whatever makes them slow."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

from render_serve.api import offload
from render_serve.api.prompts import INLINE_BYTES, LocalPrompts, RenderJob
from render_serve.protocol.errors import LimitError
from render_serve.render import hurry
from render_serve.render.templates.template import ChatTemplate
from tests.support.templates import DATE


def render(work, body=b"{}"):
    renderer = SimpleNamespace(render_prompt=lambda prompt, **options: work())
    job = RenderJob(call=SimpleNamespace(prompts=[None]), path="/", body=body)
    return LocalPrompts(renderer).render(job)


@pytest.mark.parametrize(
    ("body", "seconds", "inline"), [(2, 0, True), (INLINE_BYTES, 0, False), (2, 500, False)]
)
async def test_where_a_render_runs(monkeypatch, body, seconds, inline):
    monkeypatch.setattr(offload, "INLINE_SECONDS", 100)
    monkeypatch.setattr(offload, "_share", offload._LoopShare())

    def work():
        hurry.expect(seconds)
        return threading.current_thread()

    (thread,) = await render(work, bytes(body))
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
