"""Runs a call's sequences on the engine and writes the reply. No sequence outlives its client."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import NamedTuple

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from render_serve.api.bodies import json_response
from render_serve.api.errors import error_body
from render_serve.api.metrics import observe_first_token
from render_serve.protocol.engine import RelayedReply, TokenEngine, TokenRequest, TokenStream
from render_serve.protocol.errors import ServeError, Unavailable
from render_serve.protocol.reply import Step
from render_serve.render.dialects.sequence import SequenceReader
from render_serve.render.dialects.writers.base import Writer

logger = logging.getLogger(__name__)

_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # Or nginx holds the stream back.
}
# These describe the worker's connection or the encoding on it, not the reply.
_NOT_RELAYED = frozenset(
    (
        *("connection", "keep-alive", "transfer-encoding", "content-length", "content-encoding"),
        *("date", "server", "x-request-id"),
    )
)
_CLIENT_LEFT = 499


class Planned(NamedTuple):
    request: TokenRequest
    reader: SequenceReader


class Generation(Response):
    """Admission is part of the response, so that a client who leaves also leaves the queue."""

    def __init__(
        self,
        engine: TokenEngine,
        sequences: Sequence[Planned],
        writer: Writer,
        *,
        stream: bool,
        started: float,
        reports_abort: bool = False,
    ) -> None:
        """Unless the dialect `reports_abort` as a finish reason, an engine's abort is an error."""
        super().__init__()
        self._engine = engine
        self._sequences = sequences
        self._writer = writer
        self._stream = stream
        self._started: float | None = started
        self._reports_abort = reports_abort
        self._head_sent = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        whole: Response | None = Response(status_code=_CLIENT_LEFT)
        async with AsyncExitStack() as cleanup, _until_disconnect(receive):
            whole = await self._serve(scope["path"], send, cleanup)
        if self._head_sent:
            await send({"type": "http.response.body", "body": b""})
        elif whole is not None:
            await whole(scope, receive, send)

    async def _serve(self, path: str, send: Send, cleanup: AsyncExitStack) -> Response | None:
        async def write(data: bytes) -> None:
            if data:
                await send({"type": "http.response.body", "body": data, "more_body": True})

        first = await self._engine.generate(self._sequences[0].request)
        if isinstance(first, RelayedReply):
            cleanup.push_async_callback(first.body.aclose)
            return await self._relay(first, path, send, write)
        cleanup.push_async_callback(first.aclose)
        if not self._stream:
            steps: list[list[Step]] = [[] for _ in self._sequences]

            async def keep(step: Step) -> None:
                steps[step.index].append(step)

            await self._run(first, keep, None)
            return json_response(self._writer.whole(steps), 200, first.headers)

        async def begin() -> None:
            await self._send_head(send, 200, {**first.headers, **_STREAM_HEADERS})
            await write(self._writer.open())

        try:
            await self._run(first, lambda step: write(self._writer.step(step)), begin)
        except Exception as error:
            if not self._head_sent:
                raise
            await write(self._writer.fail(error_body(path, _reportable(error))))
        else:
            await write(self._writer.close())
        return None

    async def _run(
        self,
        first: TokenStream,
        emit: Callable[[Step], Awaitable[None]],
        begin: Callable[[], Awaitable[None]] | None,
    ) -> None:
        if len(self._sequences) == 1:
            if begin is not None:
                await begin()
            await self._pump(first, self._sequences[0].reader, emit)
            return
        # A sequence is read as soon as it is admitted: the next may be waiting for its place.
        writing = asyncio.Lock()

        async def emit_in_turn(step: Step) -> None:
            async with writing:
                if begin is not None and not self._head_sent:
                    await begin()
                await emit(step)

        async def admit_and_pump(sequence: Planned) -> None:
            stream = await self._engine.generate(sequence.request)
            assert not isinstance(stream, RelayedReply), "only a relayable request is relayed"
            await self._pump(stream, sequence.reader, emit_in_turn)

        try:
            async with asyncio.TaskGroup() as tasks:
                for sequence in self._sequences[1:]:
                    tasks.create_task(admit_and_pump(sequence))
                tasks.create_task(self._pump(first, self._sequences[0].reader, emit_in_turn))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _pump(
        self, stream: TokenStream, reader: SequenceReader, emit: Callable[[Step], Awaitable[None]]
    ) -> None:
        try:
            async for delta in stream:
                if self._started is not None and delta.token_ids:
                    observe_first_token(time.perf_counter() - self._started)
                    self._started = None
                step = reader.read(delta)
                if step.finish_reason is None:
                    await emit(step)
                    continue
                if step.finish_reason == "abort" and not self._reports_abort:
                    await emit(Step(step.index, step.events, step.token_ids, step.logprobs))
                    raise Unavailable("the engine aborted the request")
                break
            else:
                raise Unavailable("the engine's stream ended before the sequence did")
        finally:
            await stream.aclose()
        await emit(step)

    async def _relay(
        self, reply: RelayedReply, path: str, send: Send, write: Callable[[bytes], Awaitable[None]]
    ) -> Response | None:
        headers = {k.lower(): v for k, v in reply.headers.items() if k.lower() not in _NOT_RELAYED}
        if not headers.get("content-type", "").startswith("text/event-stream"):
            return Response(b"".join([data async for data in reply.body]), reply.status, headers)
        await self._send_head(send, reply.status, headers)
        held = b""  # Only whole events go out, so that an error event can follow any of them.
        try:
            async for data in reply.body:
                if self._started is not None:
                    observe_first_token(time.perf_counter() - self._started)
                    self._started = None
                held += data
                end = max(held.rfind(b"\n\n"), held.rfind(b"\n\r\n"))
                if end >= 0:
                    end = held.index(b"\n", end + 1) + 1
                    events, held = held[:end], held[end:]
                    await write(events)
        except ServeError as error:
            held = self._writer.fail(error_body(path, _reportable(error)))
        await write(held)
        return None

    async def _send_head(self, send: Send, status: int, headers: Mapping[str, str]) -> None:
        self._head_sent = True
        raw = [(name.encode(), value.encode("latin-1")) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": status, "headers": raw})


def _reportable(error: Exception) -> ServeError:
    if isinstance(error, ServeError):
        logger.warning("a stream ended with status %d: %s", error.status, error.message)
        return error
    logger.error("a stream failed", exc_info=error)
    return ServeError("internal error; the server's log has the cause")


@asynccontextmanager
async def _until_disconnect(receive: Receive) -> AsyncIterator[None]:
    """Cancels its block when the client leaves, and goes on after it."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        deadline.reschedule(0)

    deadline = asyncio.timeout(None)
    try:
        async with deadline:
            watcher = asyncio.create_task(watch())
            try:
                yield
            finally:
                watcher.cancel()
    except TimeoutError:
        if not deadline.expired():
            raise
