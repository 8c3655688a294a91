"""The reader beside h11, and beside itself with nothing remembered."""

import random

import h11
import pytest

from render_serve.api.framing import BadFraming, RequestReader

POST = b"POST /a?b=c HTTP/1.1\r\nHost: x\r\nContent-Length: %b\r\nx-api-key: one\r\n\r\n"
HEADS = [
    *[POST] * 6,
    POST.replace(b"one", b"two"),
    POST.replace(b"/a", b"/z"),
    POST.replace(b"Host: x", b"Host: x\r\nx-content-length: 3"),
    b"PUT / HTTP/1.1\r\nhost: x \r\ncontent-length:%b \r\n\r\n",
]


def random_request(rng):
    body = b"".join(rng.choices([b"a", b"\r\n", b"0", POST % b"1"], k=rng.choice([0, 1, 5, 40])))
    kind = rng.randrange(8)
    if kind == 0:
        return b"GET /health HTTP/1.1\r\nhost: x\r\n\r\n"
    if kind == 1:
        chunks = [body[i : i + 90] for i in range(0, len(body), 90)]
        text = b"".join(b"%x;a=b\r\n%b\r\n" % (len(chunk), chunk) for chunk in chunks)
        head = b"POST / HTTP/1.1\r\nhost: x\r\ntransfer-encoding: chunked\r\n\r\n"
        return head + text + b"0\r\n" + rng.choice([b"", b"x-api-key: late\r\n"]) + b"\r\n"
    return rng.choice(HEADS) % (rng.choice([b"%d", b"%04d"]) % len(body)) + body


def random_reads(rng, requests):
    """Most reads begin with a request, as they do on a connection."""
    reads = [b""]
    for request in requests:
        cut = rng.choice([0, 0, rng.randrange(len(request))])
        reads[-1] += request[:cut]
        reads.append(request[cut:])
    return [data for data in reads if data]


def read_all(reads, reader=None):
    """The whole requests, and last the status of a refusal."""
    reader, requests, body = reader or RequestReader({}), [], b""
    for data in reads:
        while data:
            try:
                more, data = reader.read(data)
            except BadFraming as error:
                return [*requests, error.status]
            body += more
            if reader.head and not reader.reading:
                scope = reader.head.scope
                target = b"?".join(filter(None, (scope["raw_path"], scope["query_string"])))
                requests.append((scope["method"].encode(), target, reader.headers, body))
                body = b""
                if not reader.head.keep_alive:
                    return requests
    return requests


def read_with_h11(data):
    connection = h11.Connection(h11.SERVER)
    connection.receive_data(data)
    head, body = connection.next_event(), b""
    while isinstance(event := connection.next_event(), h11.Data):
        body += event.data
    assert isinstance(event, h11.EndOfMessage)
    return head.method, head.target, list(head.headers), body


class Forgetful(RequestReader):
    def _remember(self, text):
        pass


def test_requests_are_those_that_h11_reads():
    rng = random.Random(0)
    for _ in range(300):
        requests = [random_request(rng) for _ in range(8)]
        assert read_all(random_reads(rng, requests)) == list(map(read_with_h11, requests))


def test_a_remembered_head_changes_nothing_for_damaged_requests():
    rng, refused = random.Random(0), 0
    damage = [b"", b"\r", b"\n", b"\r\n", b" ", b"+", b"-", b"_", b"0", b"9" * 20, b"\xb2", b","]
    for _ in range(3000):
        requests = [POST % b"2" + b"{}", *(random_request(rng) for _ in range(3))]
        at = rng.choice([rng.randrange(len(POST)), POST.index(b"%b") + rng.randrange(3)])
        requests[1] = requests[1][:at] + rng.choice(damage) + requests[1][at + rng.randrange(2) :]
        reads = random_reads(rng, requests)
        result = read_all(reads)
        assert result == read_all(reads, Forgetful({}))
        refused += result[-1] == 400
    assert 500 < refused < 2900


def test_a_head_that_differs_only_in_its_length_is_not_parsed_again():
    reader = RequestReader({})
    reader.read(POST % b"2" + b"{}")
    first = reader.head
    reader.headers.clear()  # The application may do as it likes with them.
    assert reader.read(POST % b"10" + b"0123456789GET") == (b"0123456789", b"GET")
    assert reader.head is first
    assert reader.headers[1:] == [(b"content-length", b"10"), (b"x-api-key", b"one")]


@pytest.mark.parametrize(
    "data",
    [
        POST % b"2\r\ncontent-length: 3" + b"{}x",
        POST % b"5\r\ntransfer-encoding: chunked" + b"0\r\n\r\n",
        POST % b"-1",
        (POST % b"2").replace(b"\r\n", b"\n") + b"{}",
        b"GET / HTTP/1.1\n\nGET / HTTP/1.1\r\n\r\n",
        b"POST / HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\nz\r\n",
        b"GET /\xff HTTP/1.1\r\n\r\n",
        b"\x16\x03\x01",
    ],
)
def test_doubtful_framing_is_refused(data):
    assert read_all([POST % b"2" + b"{}", data])[1:] == [400]
