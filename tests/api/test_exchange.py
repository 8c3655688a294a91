"""Replies as real clients read them from our server."""

import asyncio
import contextlib
import email.utils
import functools
import random
import shutil
import socket
import time

import aiohttp
import httpx
import pytest
import uvloop
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from render_serve.api import connection
from render_serve.api.eager import own_task
from render_serve.api.exchange import Exchange, JsonReply
from render_serve.api.guard import Guard
from render_serve.api.offload import until_disconnect
from render_serve.api.server import Server
from render_serve.api.server_options import ServerOptions
from tests.support.fleet import until

START = {"type": "http.response.start", "status": 200, "headers": [(b"X-Request-Id", b"theirs")]}
END = {"type": "http.response.body", "body": b"end"}
GET = b"GET / HTTP/1.1\r\n\r\n"


def on_uvloop(test):
    """Runs the test on the loop that servers use, since its transports are part of the subject."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        uvloop.run(asyncio.wait_for(test(*args, **kwargs), 60))

    return run


@contextlib.asynccontextmanager
async def serving(app, **options):
    """Yields the port."""
    options = ServerOptions(drain_timeout=1, **options)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = Server(Guard(app, options).handle, listener, options)
        task = asyncio.create_task(server.serve())
        try:
            yield listener.getsockname()[1]
        finally:
            server.stop()
            await task


@contextlib.asynccontextmanager
async def talking_to(app, **options):
    async with serving(app, **options) as port:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        try:
            yield reader, writer
        finally:
            writer.transport.abort()


async def echo(scope, receive, send):
    body = memoryview(await Request(scope, receive).body())
    await JsonReply(*(body[i : i + 2000] for i in range(0, len(body), 2000)))(scope, receive, send)


async def stream(scope, receive, send):
    await send(START)
    for data in (b"", b"one", b"", b"two" * 10_000):
        assert Exchange.of(receive).write(data)
    await send(END)


@pytest.mark.parametrize("size", [0, 5000, 3_000_000])
@on_uvloop
async def test_parts_make_the_same_reply_for_every_client(size):
    body = random.Random(0).randbytes(size)

    async def in_chunks():
        yield body[:7]
        yield body[7:]

    async with serving(echo) as port, httpx.AsyncClient() as one, aiohttp.ClientSession() as other:
        url = f"http://127.0.0.1:{port}/"
        plain = await httpx.AsyncClient(transport=httpx.ASGITransport(echo)).post(url, content=body)
        assert plain.content == body
        for content in (body, body, in_chunks()):
            reply = await one.post(url, content=content)
            assert reply.content == body
            assert reply.headers.items() >= plain.headers.items()
        sent = email.utils.parsedate_to_datetime(reply.headers["date"])
        assert abs(sent.timestamp() - time.time()) < 60
        for expect in (False, False, True):
            async with other.post(url, data=body, expect100=expect) as reply:
                assert await reply.read() == body


@pytest.mark.skipif(shutil.which("curl") is None, reason="needs curl")
@pytest.mark.parametrize("flag", ["--http1.0", "--http1.1", "--http2"])
@on_uvloop
async def test_curl_gets_bodies_and_streams_whatever_version_it_offers(flag):
    for app, expected in ((echo, b"{}"), (stream, b"one" + b"two" * 10_000 + b"end")):
        async with serving(app) as port:
            command = ["curl", "-sS", "--noproxy", "*", flag, "-d", "{}", f"127.0.0.1:{port}"]
            curl = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
            assert ((await curl.communicate())[0], curl.returncode) == (expected, 0)


@on_uvloop
async def test_http_1_0_gets_no_chunks_and_one_request_id():
    async with talking_to(stream) as (reader, writer):
        writer.write(b"GET / HTTP/1.0\r\nx-request-id: ours\r\n\r\n")
        head, _, body = (await reader.read()).partition(b"\r\n\r\n")
    assert head.split(b"\r\n")[2:] == [b"x-request-id: ours", b"connection: close"]
    assert body == b"one" + b"two" * 10_000 + b"end"


@pytest.mark.parametrize("app", [stream, Response(b"end")])
@on_uvloop
async def test_head_gets_no_body(app):
    async with talking_to(app) as (reader, writer):
        writer.write(b"HEAD / HTTP/1.1\r\n\r\nHEAD / HTTP/1.1\r\nconnection: close\r\n\r\n")
        first, second, rest = (await reader.read()).split(b"\r\n\r\n")
    assert (first[:12], second[:12], rest) == (b"HTTP/1.1 200", b"HTTP/1.1 200", b"")


@on_uvloop
async def test_a_body_is_asked_for_only_if_it_will_be_read():
    head = b"POST / HTTP/1.1\r\nexpect: 100-continue\r\ncontent-length: 2\r\nx-api-key: %b\r\n\r\n"
    async with talking_to(echo, api_key="good") as (reader, writer):
        for _ in range(2):
            writer.write(head % b"good")
            assert await reader.readuntil(b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
            writer.write(b"{}")
            assert (await reader.readuntil(b"{}")).startswith(b"HTTP/1.1 200")
        writer.write(head % b"evil")
        assert await reader.readexactly(12) == b"HTTP/1.1 401"


@on_uvloop
async def test_the_body_of_a_request_that_was_answered_early_is_skipped():
    async with talking_to(Response(b"end")) as (reader, writer):
        writer.write(b"POST / HTTP/1.1\r\ncontent-length: %d\r\n\r\n" % (len(GET) * 50_000))
        await reader.readuntil(b"end")
        writer.write(GET * 50_000 + b"GET / HTTP/1.0\r\n\r\n")
        assert (await reader.read()).count(b"HTTP/1.1 200") == 1


@on_uvloop
async def test_a_stream_shows_its_head_at_once_and_ends_with_its_client():
    left = asyncio.Event()

    async def app(scope, receive, send):
        await own_task()
        await send(START)
        with pytest.raises(ClientDisconnect):
            async with until_disconnect(receive):
                await asyncio.Future()
        assert Exchange.of(receive).write(b"to nobody")
        assert not asyncio.current_task().cancelling()
        left.set()

    async with talking_to(app) as (reader, writer):
        writer.write(GET)
        assert b"transfer-encoding: chunked" in await reader.readuntil(b"\r\n\r\n")
        writer.close()
        await left.wait()


@pytest.mark.parametrize("reads", [True, False])
@on_uvloop
async def test_a_stream_waits_for_a_client_that_is_behind(reads):
    behind, drained = asyncio.Event(), asyncio.Event()

    async def app(scope, receive, send):
        await send(START)
        exchange = Exchange.of(receive)
        assert not all(exchange.write(b"a" * 10_000) for _ in range(10_000))
        behind.set()
        await exchange.drain()
        assert exchange.done != reads
        drained.set()
        await send(END)

    async with talking_to(app, client_timeout=60 if reads else 0.3) as (reader, writer):
        writer.transport.pause_reading()
        writer.write(b"GET / HTTP/1.1\r\nconnection: close\r\n\r\n")
        await behind.wait()
        assert not drained.is_set()
        if reads:
            writer.transport.resume_reading()
            assert (await reader.read()).endswith(b"a\r\n3\r\nend\r\n0\r\n\r\n")
        await drained.wait()


@on_uvloop
async def test_a_client_that_leaves_too_few_bytes_to_pause_writing_is_dropped_too():
    ended = asyncio.get_running_loop().create_future()

    async def app(scope, receive, send):
        await send(START)
        exchange = Exchange.of(receive)
        exchange._transport.set_write_buffer_limits(1 << 30)  # What the kernel leaves is "few".
        assert exchange.write(b"a" * (32 << 20))
        await send(END)
        ended.set_result(exchange._transport)

    async with talking_to(app, client_timeout=0.2) as (_, writer):
        writer.transport.pause_reading()
        writer.write(b"GET / HTTP/1.1\r\nconnection: close\r\n\r\n")
        transport = await ended
        async with asyncio.timeout(20):
            await until(lambda: transport.get_protocol() is None)


@on_uvloop
async def test_an_idle_connection_outlasts_the_client_timeout_and_then_ends(monkeypatch):
    monkeypatch.setattr(connection, "_KEEP_ALIVE_S", 3)

    async def slow(scope, receive, send):
        await asyncio.sleep(0.7)
        await Response(b"end")(scope, receive, send)

    async with talking_to(slow, client_timeout=0.5) as (reader, writer):
        for _ in range(2):
            writer.write(GET)
            await reader.readuntil(b"end")
            await asyncio.sleep(0.7)
        assert await reader.read() == b""


@on_uvloop
async def test_faults_of_an_application_never_pass_for_a_whole_reply():
    async def app(scope, receive, send):
        if scope["path"] == "/header":
            await Response(headers={"a": "b\r\nforged: 1"})(scope, receive, send)
        elif scope["path"] == "/length":
            await Response(b"abc", headers={"content-length": "2"})(scope, receive, send)
        else:
            await send(START)
            await send(END | {"more_body": True})

    async with serving(app) as port, httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}") as web:
        reply = await web.get("/header")
        assert (reply.status_code, "forged" in reply.headers) == (500, False)
        for path in ("/length", "/unfinished"):
            with pytest.raises(httpx.RemoteProtocolError):
                await web.get(path)
