"""Runs a call's sequences on the engine and writes the reply. No sequence outlives its client."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from typing import NamedTuple, TypeAlias

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from render_serve.api.bodies import json_response
from render_serve.api.errors import drain_ended, error_body
from render_serve.api.metrics import observe_first_token
from render_serve.api.offload import in_thread, until_disconnect
from render_serve.protocol.engine import RelayedReply, TokenEngine, TokenRequest, TokenStream
from render_serve.protocol.errors import RenderError, ServeError, Unavailable
from render_serve.protocol.reply import Step
from render_serve.render import budget
from render_serve.render.dialects.sequence import SequenceReader
from render_serve.render.dialects.writers.base import Writer, add_step
from render_serve.render.dialects.writers.items import ItemWriter

logger = logging.getLogger(__name__)

Emit: TypeAlias = Callable[[Step], Awaitable[None]]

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


class Planned(NamedTuple):
    request: TokenRequest
    reader: SequenceReader


class _EventStream:
    """Sends the status line with the first write, so an earlier failure keeps its own status."""

    def __init__(self, send: Send, status: int, headers: Mapping[str, str]) -> None:
        self._send = send
        raw = [(name.encode(), value.encode("latin-1")) for name, value in headers.items()]
        self._head = {"type": "http.response.start", "status": status, "headers": raw}
        self.begun = False
        self.ending = False

    async def write(self, data: bytes, *, last: bool = False) -> None:
        self.ending = last
        if not self.begun:
            self.begun = True
            await self._send(self._head)
        if data or last:
            await self._send({"type": "http.response.body", "body": data, "more_body": not last})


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
        locate: Callable[[RenderError], RenderError] = lambda error: error,
    ) -> None:
        """Unless the dialect `reports_abort` as a finish reason, an engine's abort is an error.

        `locate` rewords an engine's refusal for the caller.
        """
        super().__init__()
        self._engine = engine
        self._sequences = sequences
        self._writer = writer
        self._stream = stream
        self._started: float | None = started
        self._reports_abort = reports_abort
        self._locate = locate
        self._events: _EventStream | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._respond(scope, receive, send)
        except RenderError as error:
            raise self._locate(error) from None
        except asyncio.CancelledError:
            if (events := self._events) and events.begun and not events.ending:
                body = error_body(scope["path"], drain_ended())
                await events.write(self._writer.fail(body), last=True)
            raise

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with AsyncExitStack() as cleanup, until_disconnect(receive):
            first = await self._engine.generate(self._sequences[0].request)
            if isinstance(first, RelayedReply):
                cleanup.push_async_callback(first.body.aclose)
                ending = await self._relay(first, scope["path"], send)
            else:
                cleanup.push_async_callback(first.aclose)
                if self._stream:
                    ending = await self._write_stream(first, scope["path"], send)
                else:
                    ending = await self._write_whole(first)
        # Outside the watch: a server reports a finished reply as a disconnect.
        if isinstance(ending, Response):
            await ending(scope, receive, send)
        else:
            await ending[0].write(ending[1], last=True)

    async def _write_whole(self, first: TokenStream) -> Response:
        choices: list[list[Step]] = [[] for _ in self._sequences]

        async def keep(step: Step) -> None:
            self._hold(step, "the reply, which takes less as a stream")
            add_step(choices[step.index], step)

        def write() -> Response:
            return json_response(self._writer.whole(choices), 200, first.headers)

        await self._run(first, keep)
        return await in_thread(write) if budget.is_large() else write()

    def _hold(self, step: Step, what: str) -> None:
        """Pays for output that stays in memory. The prompt's logprobs were paid for before."""
        output = Step(step.index, [], step.token_ids, step.logprobs)
        budget.spend(self._writer.reply.names.cost(output), what)

    async def _write_stream(
        self, first: TokenStream, path: str, send: Send
    ) -> Response | tuple[_EventStream, bytes]:
        writer = self._writer
        events = self._events = _EventStream(send, 200, {**first.headers, **_STREAM_HEADERS})
        if len(self._sequences) == 1:  # All are admitted. Several begin with their first step.
            await events.write(writer.open())
        holds = isinstance(writer, ItemWriter)  # Its last events repeat the whole reply.

        async def write(step: Step) -> None:
            if holds:
                self._hold(step, "the reply's text and logprobs")
            if (step.prompt_logprobs or (holds and step.finish_reason)) and budget.is_large():
                await events.write(await in_thread(lambda: writer.step(step)))
            else:
                await events.write(writer.step(step))

        try:
            await self._run(first, write)
        except Exception as error:
            if not events.begun:
                raise
            return events, writer.fail(error_body(path, _reportable(error)))
        return events, writer.close()

    async def _run(self, first: TokenStream, emit: Emit) -> None:
        if len(self._sequences) == 1:
            await self._pump(first, self._sequences[0].reader, emit)
            return
        turn = asyncio.Lock()

        async def emit_in_turn(step: Step) -> None:
            async with turn:
                await emit(step)

        # A sequence is read as soon as it is admitted: the next may be waiting for its place.
        async def admit_and_pump(sequence: Planned) -> None:
            stream = await self._engine.generate(sequence.request)
            assert not isinstance(stream, RelayedReply), "only a relayable request is relayed"
            await self._pump(stream, sequence.reader, emit_in_turn)

        try:
            async with asyncio.TaskGroup() as tasks:
                for sequence in self._sequences[1:]:
                    tasks.create_task(admit_and_pump(sequence))
                    if budget.is_large():  # Admitting them all at once would hold the loop.
                        await asyncio.sleep(0)
                tasks.create_task(self._pump(first, self._sequences[0].reader, emit_in_turn))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _pump(self, stream: TokenStream, reader: SequenceReader, emit: Emit) -> None:
        try:
            async for delta in stream:
                if self._started is not None and delta.token_ids:
                    self._first_token(self._started)
                *earlier, step = reader.steps(delta)
                for before in earlier:
                    await emit(before)
                if step.finish_reason is not None:
                    break
                await emit(step)
            else:
                raise Unavailable("the engine's stream ended before the sequence did")
        finally:
            await stream.aclose()
        if step.finish_reason == "abort" and not self._reports_abort:
            await emit(Step(step.index, step.events, step.token_ids, step.logprobs))
            raise Unavailable("the engine aborted the request")
        await emit(step)

    async def _relay(
        self, reply: RelayedReply, path: str, send: Send
    ) -> Response | tuple[_EventStream, bytes]:
        headers = {k.lower(): v for k, v in reply.headers.items() if k.lower() not in _NOT_RELAYED}
        if not headers.get("content-type", "").startswith("text/event-stream"):
            return Response(b"".join([data async for data in reply.body]), reply.status, headers)
        events = self._events = _EventStream(send, reply.status, headers)
        await events.write(b"")
        held = b""  # Only whole events go out, so that an error event can follow any of them.
        try:
            async for data in reply.body:
                if self._started is not None:
                    self._first_token(self._started)
                held += data
                if (gap := max(held.rfind(b"\n\n"), held.rfind(b"\n\r\n"))) >= 0:
                    end = held.index(b"\n", gap + 1) + 1
                    whole, held = held[:end], held[end:]
                    await events.write(whole)
        except ServeError as error:
            held = self._writer.fail(error_body(path, _reportable(error)))
        return events, held

    def _first_token(self, started: float) -> None:
        observe_first_token(time.perf_counter() - started)
        self._started = None


def _reportable(error: Exception) -> ServeError:
    if isinstance(error, ServeError):
        # The message may quote the prompt, so it goes to the caller only.
        logger.warning("a stream ended with an error of status %d", error.status)
        return error
    logger.error("a stream failed", exc_info=error)
    return ServeError("internal error; the server's log has the cause")
