"""Work that has left the event loop ends with its client."""

import asyncio
import json
import queue
import socket
import threading
from urllib.parse import urlsplit

import pytest

from render_serve.api.offload import _LoopShare, offload
from render_serve.protocol.call import ReplyOptions
from render_serve.protocol.engine import TokenDelta
from render_serve.protocol.reply import Usage
from render_serve.render import budget, deadline
from render_serve.render.templates.template import ChatTemplate
from render_serve.reply.reader import ReadOptions
from render_serve.reply.reply_format import ReplyFormat
from render_serve.reply.sequence import SequenceReader
from tests.support.dialects import CHAT, HI, agent_renderer
from tests.support.scripted_engine import ScriptedEngine, make_service, serving
from tests.support.templates import DATE

ENDLESS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


@pytest.mark.parametrize("path", [CHAT, f"{CHAT}/render", "/tokenize"])
def test_a_render_stops_when_its_client_leaves(monkeypatch, path):
    renderer, events = agent_renderer(), queue.SimpleQueue()

    def endless(*_, **__):
        deadline.expect(1000)  # Only a thread gets past this.
        events.put("began")
        try:
            ChatTemplate(ENDLESS, timeout_s=60).render({}, DATE)
        except BaseException as error:
            events.put(type(error))
            raise

    engine = ScriptedEngine(renderer)
    with serving(make_service(renderer, engine)) as url:
        monkeypatch.setattr(renderer, "render_prompt", endless)
        body = json.dumps({"messages": HI})
        with socket.create_connection(("127.0.0.1", urlsplit(url).port)) as client:
            head = f"POST {path} HTTP/1.1\r\nhost: a\r\ncontent-length: {len(body)}\r\n\r\n"
            client.sendall((head + body).encode())
            assert events.get(timeout=60) == "began"
        assert events.get(timeout=120) is deadline.DeadlineExceeded
    assert not engine.requests


async def test_long_jobs_keep_no_short_one_waiting():
    answered = threading.Event()

    def long():
        deadline.expect(1000)
        return answered.wait(60)

    jobs = [asyncio.ensure_future(offload(long)) for _ in range(8)]
    await asyncio.sleep(0)
    await offload(answered.set, is_slow=True)
    assert await asyncio.gather(*jobs) == [True] * 8


@pytest.mark.parametrize("start", ["<think>", "Hi"])
def test_reading_a_long_reply_can_be_stopped(start):
    renderer, stop = agent_renderer(), threading.Event()
    ids = renderer.encoder.encode(start + " word" * 500).ids
    reader = ReplyFormat(renderer).reader(ids[:0], ReadOptions())
    sequence = SequenceReader(0, reader, ReplyOptions(), Usage())
    stop.set()
    with pytest.raises(deadline.DeadlineExceeded):
        deadline.until(stop, lambda: sequence.read(TokenDelta(ids.tolist())))
    assert reader.tokens_read < 100


async def test_work_that_starts_again_in_a_thread_pays_once():
    budget.current.set(budget.RequestBudget(1000))

    def work():
        budget.spend(600, "the test")
        deadline.expect(1000)

    await offload(work)
    assert budget.spent() == 600


def test_a_row_of_slowish_jobs_leaves_the_loop_and_quick_ones_never_do():
    def run_in_a_row(seconds):
        share, now, count = _LoopShare(), 0.0, 0
        while share.has_room(now) and count < 1000:
            share.use(now, now := now + seconds)
            count += 1
        assert share.has_room(now + 0.1)
        return count

    assert (run_in_a_row(0.015), run_in_a_row(0.001)) == (7, 1000)
