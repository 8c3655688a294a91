"""Our own HTTP client, before servers that write raw bytes. aiohttp is its reference."""

import asyncio
import contextlib
import random
import re
import socket
import ssl

import pytest
import uvloop

from render_serve.backends import connections
from render_serve.backends.client import Transport, WorkerFault
from render_serve.backends.connections import Connections
from render_serve.backends.exchange import Exchange
from tests.support.certificates import self_signed
from tests.support.fleet import until

OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"
SIZED = OK + b"Content-Length: 2\r\n\r\nhi"
HOLD = object()  # In a reply: wait until the client hangs up.


class Rig:
    """Each request gets the next of `replies`: pieces to write, where None ends the connection."""

    def __init__(self):
        self.replies, self.requests = [], []
        self.opened = self.closed = self.written = 0

    async def serve(self, reader, writer):
        self.opened += 1
        with contextlib.suppress(ConnectionError, EOFError), contextlib.closing(writer):
            while await self._answer(reader, writer):
                pass
        self.closed += 1

    async def _answer(self, reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        length = int(re.search(rb"(?i)content-length: (\d+)", head)[1])
        self.requests.append(head + await reader.readexactly(length))
        for piece in self.replies.pop(0):
            if piece is HOLD:
                await reader.read()
            if piece in (HOLD, None):
                return False
            writer.write(piece)
            await writer.drain()
            self.written += len(piece)
            await asyncio.sleep(0)
        return True

    async def send(self, *reply, body=b"{}", headers=None, **options):
        self.replies.append(reply)
        exchange = Exchange(self.pool)
        await exchange.send(self.url, body, headers or {}, **options)
        return exchange

    async def post(self, *reply, **options):
        exchange = await self.send(*reply, **options)
        return exchange.status, await exchange.read_all()


@contextlib.asynccontextmanager
async def rigged(tls=None, host="127.0.0.1"):
    rig = Rig()
    server = await asyncio.start_server(rig.serve, "127.0.0.1", 0, ssl=tls)
    rig.url = f"http{'s' if tls else ''}://{host}:{server.sockets[0].getsockname()[1]}/a/b"
    async with Transport("key", 30) as rig.transport:
        rig.pool, rig.server = Connections(rig.transport), server
        with contextlib.closing(server), contextlib.closing(rig.pool):
            yield rig
    await until(lambda: rig.closed == rig.opened)


@pytest.fixture
async def rig():
    async with rigged() as rig:
        yield rig


async def outcome(asking):
    try:
        return await asking
    except WorkerFault as fault:
        return fault.kind


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (SIZED, (200, b"hi")),
        (CHUNKED + b"1\r\nh\r\n1;x=y\r\ni\r\n0\r\nTrailer: 1\r\n\r\n", (200, b"hi")),
        (b"HTTP/1.0 200 OK\r\n\r\nhi", (200, b"hi")),
        (b"HTTP/1.1 103 Early Hints\r\nLink: x\r\n\r\n" + SIZED, (200, b"hi")),
        (b"HTTP/1.1 204 No Content\r\n\r\n", (204, b"")),
        (b"HTTP/1.1 307 Moved\r\nLocation: /c\r\nContent-Length: 0\r\n\r\n", (307, b"")),
        (b"HTTP/1.1 503 \r\nContent-Length: 2\r\n\r\nno", (503, b"no")),
        (b"", "broken"),
        (OK, "broken"),
        (SIZED[:-1], "broken"),
        (CHUNKED + b"2\r\nhi\r\n", "broken"),
        (CHUNKED.replace(b"chunked", b"chunked ") + b"2\r\nhi\r\n", "broken"),
        (SIZED.replace(OK, OK + b"Content-Encoding: identity \r\n"), (200, b"hi")),
        (CHUNKED + b"zz\r\nhi\r\n0\r\n\r\n", "broken"),
        (b"SSH-2.0-OpenSSH\r\n\r\n", "broken"),
        (OK + b"X: " + b"x" * 500_000 + b"\r\nContent-Length: 0\r\n\r\n", "broken"),
    ],
    ids=lambda value: repr(value)[:60],
)
async def test_a_reply_in_any_pieces_is_read_as_aiohttp_reads_it(reply, expected):
    rng = random.Random(0)
    for count in (0, 1, 3, 9):
        cuts = sorted(rng.randint(0, len(reply)) for _ in range(count))
        pieces = [reply[a:b] for a, b in zip([0, *cuts], [*cuts, len(reply)], strict=True)]
        async with rigged() as rig:
            assert await outcome(rig.post(*pieces, None)) == expected
            rig.replies.append([reply, None])
            assert await outcome(rig.transport.fetch(rig.url, b"{}")) == expected


async def test_a_request_has_the_key_and_its_own_headers_and_no_forged_line(rig):
    body = random.Random(0).randbytes(3 << 20)
    await rig.post(SIZED, body=body, headers={"x-a": "1"})
    head, _, sent = rig.requests[0].partition(b"\r\n\r\n")
    first, *lines = head.decode().split("\r\n")
    assert (first, sent) == ("POST /a/b HTTP/1.1", body)
    assert {"authorization: Bearer key", "x-a: 1", f"host: {rig.url.split('/')[2]}"} <= set(lines)
    with pytest.raises(ValueError, match="line break"):
        await rig.post(SIZED, headers={"x-a": "1\r\nx-b: 2"})


@pytest.mark.parametrize(
    ("reply", "options", "opened"),
    [
        ([SIZED], {}, 1),
        ([SIZED], {"reuse": False}, 2),
        ([SIZED.replace(OK, OK + b"Connection: close\r\n")], {}, 2),
        ([SIZED + SIZED.replace(b"hi", b"no")], {}, 2),
        ([SIZED, SIZED.replace(b"hi", b"no")], {}, 2),
        ([SIZED, None], {}, 2),
    ],
)
async def test_only_a_clean_connection_is_used_again(rig, reply, options, opened):
    assert await rig.post(*reply, **options) == (200, b"hi")
    await until(lambda: rig.closed == opened - 1)
    await asyncio.sleep(0.01)  # The client's turn to hear of it.
    assert await rig.post(SIZED) == (200, b"hi")
    assert rig.opened == opened


async def test_an_idle_connection_is_closed_before_an_engine_would(rig, monkeypatch):
    monkeypatch.setattr(connections, "IDLE_S", 0)
    await rig.post(SIZED)
    await rig.post(SIZED)
    await until(lambda: rig.closed == 2)


async def test_a_compressed_reply_is_a_fault_that_says_so(rig):
    with pytest.raises(WorkerFault, match="compressed"):
        await rig.post(SIZED.replace(OK, OK + b"Content-Encoding: gzip\r\n"))


async def test_a_slow_reader_holds_the_worker_back_and_loses_nothing(rig):
    pieces = [random.Random(n).randbytes(1 << 20) for n in range(32)]
    exchange = await rig.send(OK + b"Content-Length: %d\r\n\r\n" % (32 << 20), *pieces)
    for _ in range(200):
        await asyncio.sleep(0)
    assert (rig.written < 16 << 20, exchange.waiting_since) == (True, None)
    assert await exchange.read_all() == b"".join(pieces)
    assert await rig.post(SIZED) == (200, b"hi")


@pytest.mark.parametrize("sent", [b"", CHUNKED])
@pytest.mark.parametrize(("how", "kind"), [("abort", "silent"), ("close", "broken")])
async def test_a_wait_can_be_ended_and_the_worker_sees_a_hang_up(rig, sent, how, kind):
    exchange = Exchange(rig.pool)
    rig.replies.append([sent, HOLD])

    async def ask():
        await exchange.send(rig.url, b"{}", {})
        await exchange.read()

    asking = asyncio.create_task(outcome(ask()))
    await until(lambda: rig.requests and bool(exchange.status) == bool(sent))
    assert exchange.waiting_since is not None
    getattr(exchange, how)()
    assert await asking == kind
    await until(lambda: rig.closed)


async def test_a_handshake_that_hangs_can_be_aborted(rig):
    exchange = Exchange(rig.pool)
    asking = asyncio.create_task(outcome(exchange.send(rig.url.replace(":", "s:", 1), b"", {})))
    await until(lambda: rig.opened)
    exchange.abort()
    assert await asking == "silent"


async def test_a_closed_port_is_unreachable(rig):
    rig.server.close()
    assert await outcome(rig.post()) == "unreachable"


async def test_pouring_stops_when_told_and_raises_what_its_callback_raised(rig):
    taken = []

    def take(data):
        taken.append(data)
        return 1 / (3 - len(taken)) < 1

    exchange = await rig.send(CHUNKED, HOLD)
    connection = exchange._response._connection
    for raises in (contextlib.nullcontext(), pytest.raises(ZeroDivisionError)):
        pouring = asyncio.create_task(exchange.pour(take))
        await asyncio.sleep(0)
        for word in (b"a", b"b", b"c"):
            connection.data_received(b"1\r\n%b\r\n" % word)
        with raises:
            await pouring
        assert await exchange.read() == (b"c" if len(taken) == 2 else b"bc")
    assert taken == [b"a", b"b", b"a"]
    exchange.close()


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_tls_checks_the_authority_and_the_name(run, tmp_path, monkeypatch):
    cert, key = self_signed(tmp_path)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(cert, key)

    async def post(host="127.0.0.1"):
        async with rigged(tls, host) as rig:
            await rig.post(SIZED)
            exchange = await rig.send(OK + b"\r\n", b"x" * (1 << 20), None)
            sock = exchange._response._connection._transport.get_extra_info("socket")
            assert sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
            return len(await exchange.read_all()), rig.opened

    with pytest.raises(WorkerFault, match=r"not trusted: self.signed"):
        run(post())
    monkeypatch.setenv("SSL_CERT_FILE", str(cert))
    assert run(post()) == (1 << 20, 1)
    with pytest.raises(WorkerFault, match="not trusted: Hostname mismatch"):
        run(post("localhost"))
