"""A connection without a socket, so that reads can end anywhere."""

import asyncio
from unittest.mock import Mock

import pytest

from render_serve.api.connection import Connection, Site
from render_serve.api.server_options import ServerOptions

CHUNKED = b"POST / HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n"
PIPELINE = (
    b"POST / HTTP/1.1\r\ncontent-length: 6\r\n\r\na\r\n\r\nb\r\n"
    + CHUNKED
    + b"4;x=y\r\n\r\n\r\n\r\n1\r\nc\r\n0\r\nz: 1\r\n\r\n"
    + b"GET / HTTP/1.1\r\n\r\n" * 2
)


@pytest.fixture
async def connection():
    bodies, begun = [], []

    async def echo(scope, receive, send):
        begun.append(scope)
        messages = [await receive()]
        while messages[-1]["more_body"]:
            messages.append(await receive())
        await asyncio.sleep(0)
        bodies.append(b"".join(message["body"] for message in messages))
        await send({"type": "http.response.start", "status": 204})
        await send({"type": "http.response.body"})

    connection = Connection(Site(echo, ServerOptions()))
    connection.transport = Mock(is_closing=lambda: False, get_extra_info=lambda *_: None)
    connection.connection_made(connection.transport)
    connection.bodies, connection.begun = bodies, begun
    yield connection
    connection.connection_lost(None)


async def test_requests_are_parsed_one_at_a_time_wherever_a_read_ends(connection):
    for cut in range(1, len(PIPELINE)):
        connection.data_received(PIPELINE[:cut])
        for _ in range(10):
            assert len(connection.begun) <= len(connection.bodies) + 1
            await asyncio.sleep(0)
        connection.data_received(PIPELINE[cut:])
        while len(connection.bodies) < 4:
            assert len(connection.begun) <= len(connection.bodies) + 1
            await asyncio.sleep(0)
        assert connection.bodies == [b"a\r\n\r\nb", b"\r\n\r\nc", b"", b""]
        connection.bodies.clear()
        connection.begun.clear()


async def test_tiny_chunks_leave_the_loop_to_others_and_are_not_read_ahead(connection):
    connection.data_received(CHUNKED + b"1\r\na\r\n" * 40_000 + b"0\r\n\r\n")
    for _ in range(10):
        await asyncio.sleep(0)
    assert not connection.bodies
    connection.transport.pause_reading.assert_called()
    connection.transport.resume_reading.assert_not_called()
    while not connection.bodies:
        await asyncio.sleep(0)
    assert connection.bodies == [b"a" * 40_000]
    connection.transport.resume_reading.assert_called()


async def test_a_body_that_nobody_asks_for_is_not_read_far_ahead():
    asks = asyncio.Event()

    async def late(scope, receive, send):
        await asks.wait()
        await receive()

    connection = Connection(Site(late, ServerOptions()))
    transport = Mock(is_closing=lambda: False, get_extra_info=lambda *_: None)
    connection.connection_made(transport)
    connection.data_received(b"POST / HTTP/1.1\r\ncontent-length: 9000000\r\n\r\n")
    connection.data_received(b"a" * 70_000)
    transport.pause_reading.assert_called_once()
    asks.set()
    while not transport.resume_reading.called:
        await asyncio.sleep(0)
    connection.data_received(b"a" * 700_000)
    transport.pause_reading.assert_called_once()
    connection.connection_lost(None)
