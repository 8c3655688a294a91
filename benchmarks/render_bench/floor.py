"""The least that a render service in Python can do: read the request, and return canned IDs."""

import asyncio
import functools
import sys

import httptools
import orjson
import uvloop


@functools.cache
def _reply(tokens: int) -> bytes:
    body = orjson.dumps({"token_ids": [i * 7919 % 20_000 for i in range(tokens)]})
    return b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)


class Floor(asyncio.Protocol):
    def connection_made(self, transport: asyncio.Transport) -> None:
        self._transport, self._size = transport, 0
        self._parser = httptools.HttpRequestParser(self)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, body: bytes) -> None:
        self._size += len(body)

    def on_message_complete(self) -> None:
        self._transport.write(_reply(40_000 if self._size > 10_000 else 130))
        self._size = 0


async def serve(port: int) -> None:
    server = await asyncio.get_running_loop().create_server(Floor, "127.0.0.1", port)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[-1])))
