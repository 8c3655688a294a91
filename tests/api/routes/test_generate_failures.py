"""Failures, clients that leave, and replies that a worker wrote itself."""

import json
import socket
import sys
from contextlib import ExitStack

import httpx
import pytest

from render_serve.protocol.engine import RelayedReply, TokenDelta
from render_serve.protocol.errors import FingerprintMismatch, Overloaded, Unavailable
from render_serve.protocol.rendered import Feature
from tests.support.dialects import CHAT, COMPLETIONS, GENERATE, IMAGE, MESSAGES, SIMPLE, sse
from tests.support.processes import Server, wait_until
from tests.support.scripted_engine import HANG

BODIES = SIMPLE | {GENERATE: {"token_ids": [1]}}


class Relay:
    def __init__(self, *pieces):
        self.pieces, self.closed = pieces, False

    async def __aiter__(self):
        for piece in self.pieces:
            if isinstance(piece, Exception):
                raise piece
            yield piece

    async def aclose(self):
        self.closed = True


@pytest.mark.parametrize("stream", [False, True])
def test_a_refusal_by_the_engine_keeps_its_status(client, engine, stream):
    engine.say(FingerprintMismatch("another digest"), Overloaded("full"))
    body = {"token_ids": [1], "fingerprint": "f", "stream": stream}
    assert client.post(GENERATE, json=body).status_code == 409
    assert engine.requests[0].fingerprint == "f"
    response = client.post(MESSAGES, json=SIMPLE[MESSAGES] | {"stream": stream})
    assert (response.status_code, response.headers["retry-after"]) == (429, "1")
    assert response.json()["error"]["type"] == "rate_limit_error"


@pytest.mark.parametrize("stream", [False, True])
def test_one_refused_sequence_frees_the_others(post, engine, stream):
    engine.say([HANG], [HANG], Overloaded("full"))
    post(CHAT, SIMPLE[CHAT] | {"n": 3, "stream": stream}, 429)
    assert [opened.closed for opened in engine.streams] == [True, True]


@pytest.mark.parametrize("path", BODIES)
def test_a_failure_in_mid_stream_is_an_event_in_the_dialects_shape(client, engine, path):
    engine.respond = lambda request: ["Hello", Unavailable("the worker died")]
    events = sse(client.post(path, json=BODIES[path] | {"stream": True}).text)
    if path in (CHAT, COMPLETIONS, GENERATE):
        assert (events[-2]["error"]["message"], events[-1]) == ("the worker died", "[DONE]")
    elif path == MESSAGES:
        error = {"type": "overloaded_error", "message": "the worker died"}
        assert events[-1] == {"type": "error", "error": error}
    else:
        assert [event["type"] for event in events[-2:]] == ["error", "response.failed"]
        assert events[-1]["response"]["error"]["message"] == "the worker died"
    assert client.post(path, json=BODIES[path]).status_code == 503
    assert all(opened.closed for opened in engine.streams)


def test_streams_that_outlast_the_drain_end_with_an_error_event():
    cases = [*BODIES.items(), (CHAT, SIMPLE[CHAT] | {"n": 2}), (CHAT, SIMPLE[CHAT] | {"seed": 1})]
    command = [sys.executable, "-m", "tests.support.hanging_server"]
    with Server(command=command) as server, ExitStack() as stack:
        client = stack.enter_context(httpx.Client(base_url=server.url, timeout=60))
        replies = [
            stack.enter_context(client.stream("POST", path, json=body | {"stream": True}))
            for path, body in cases
        ]
        server.process.terminate()
        for reply in replies:
            events = sse(reply.read().decode())
            error = events[-1 if reply.url.path == MESSAGES else -2]
            assert "--drain-timeout" in error.get("error", error)["message"]
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log()


def test_a_bug_in_mid_stream_is_reported_without_its_details(client, engine):
    engine.say(["Hello", KeyError("secret")])
    text = client.post(CHAT, json=SIMPLE[CHAT] | {"stream": True}).text
    assert sse(text)[-2]["error"]["code"] == 500
    assert "secret" not in text


def test_an_engines_abort_never_looks_like_an_answer(post, engine):
    engine.respond = lambda request: ["Hello", TokenDelta([], "abort")]
    post(CHAT, SIMPLE[CHAT], 503)
    assert post(GENERATE, BODIES[GENERATE])["choices"][0]["finish_reason"] == "abort"


def connect(url, body):
    data = json.dumps(body).encode()
    connection = socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])))
    head = f"POST {CHAT} HTTP/1.1\r\nhost: test\r\ncontent-length: {len(data)}\r\n\r\n"
    connection.sendall(head.encode() + data)
    return connection


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("n", [1, 3])
def test_a_client_that_leaves_aborts_its_sequences(url, engine, stream, n):
    engine.respond = lambda request: ["Hello", HANG]
    with connect(url, SIMPLE[CHAT] | {"stream": stream, "n": n}):
        wait_until(lambda: len(engine.streams) == n)
        assert not any(opened.closed for opened in engine.streams)
    wait_until(lambda: all(opened.closed for opened in engine.streams))


def test_a_client_that_leaves_also_leaves_the_queue(url, engine):
    engine.say(HANG)
    with connect(url, SIMPLE[CHAT]):
        wait_until(lambda: engine.waiting == 1)
    wait_until(lambda: engine.waiting == 0)


def test_a_sequence_runs_while_its_sibling_waits_for_a_place(url, engine):
    engine.say("Hello", HANG)
    with connect(url, SIMPLE[CHAT] | {"n": 2}):
        wait_until(lambda: engine.streams and engine.streams[0].closed and engine.waiting)
    wait_until(lambda: engine.waiting == 0)


def test_a_relayed_reply_is_passed_on_and_stands_for_all_choices(client, engine):
    body = Relay(b'{"id":', b'"theirs"}')
    headers = {"Content-Type": "application/json", "Content-Length": "3", "x-render-mode": "text"}
    engine.say(RelayedReply(201, headers, body))
    sent = b'{"messages": [{"role": "user", "content": "<|im_end|>"}],  "n": 2}'
    response = client.post(CHAT, content=sent, headers={"x-render-date": "2030-01-02"})
    assert (response.status_code, response.content) == (201, b'{"id":"theirs"}')
    assert response.headers["x-render-mode"] == "text"
    assert body.closed
    (request,) = engine.requests
    origin = request.origin
    assert (origin.path, origin.body, str(origin.date)) == (CHAT, sent, "2030-01-02")
    assert origin.escaped
    assert origin.exact


def test_a_relayed_stream_that_breaks_inside_an_event_ends_with_a_clean_error(client, engine):
    body = Relay(b'data: {"a":1}\n', b'\ndata: {"b', Unavailable("the worker died"))
    engine.say(RelayedReply(200, {"content-type": "text/event-stream"}, body))
    first, error, done = sse(client.post(CHAT, json=SIMPLE[CHAT] | {"stream": True}).text)
    assert (first, error["error"]["code"], done) == ({"a": 1}, 503, "[DONE]")
    assert body.closed


def test_a_router_measures_a_request_with_media_and_marks_it_inexact(post, engine):
    engine.say(RelayedReply(200, {}, Relay(b"{}")))
    post(CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]})
    (request,) = engine.requests
    assert (request.fingerprint, request.origin.exact) == (None, False)
    assert Feature.MEDIA in request.origin.features
