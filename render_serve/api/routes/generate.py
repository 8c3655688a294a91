"""The routes that generate, and their responses. No sequence outlives its client."""

import asyncio
import logging
from collections.abc import Mapping
from functools import partial

from fastapi import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from render_serve.api.bodies import drain_ended, json_response, read_body
from render_serve.api.exchange import Exchange
from render_serve.api.logs import current_trace
from render_serve.api.metrics import observe_output
from render_serve.api.offload import in_thread, offload, until_disconnect
from render_serve.api.service import Service
from render_serve.api.timeline import current_timeline
from render_serve.dialects.logprobs import TokenNames
from render_serve.dialects.registry import Dialect, error_body
from render_serve.dialects.streams import ItemWriter
from render_serve.dialects.writing import Reply, Writer, add_step, new_id
from render_serve.pipeline.field_paths import locate_refusal
from render_serve.pipeline.generation import Generation, Rest
from render_serve.pipeline.kept_tokens import Lookup, keep_reply
from render_serve.pipeline.overflow import check_relayed
from render_serve.pipeline.prepare import Prepared, rules_for
from render_serve.pipeline.sequences import generation_for, generation_from_ids
from render_serve.protocol.call import Call
from render_serve.protocol.engine import RelayedReply, TokenEngine, TokenStream
from render_serve.protocol.errors import ContextOverflow, RenderError, ServeError
from render_serve.protocol.outline import BREAK_HEADER
from render_serve.protocol.rendered import Feature
from render_serve.protocol.reply import Step
from render_serve.render import budget

logger = logging.getLogger(__name__)

_TOKENS_ON_CREDIT = 32  # Output is paid for in lots, which takes far fewer calls.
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


async def generate(
    service: Service, engine: TokenEngine, dialect: Dialect, request: Request
) -> Response:
    is_router, path = service.role == "router", dialect.path
    read = await service.read_turn(request, path, "generate")
    try:
        prepared = await service.prepare(request, path, "generate", omit_media=is_router, read=read)
    except ContextOverflow as error:
        model, body = read
        if not (dialect.streams_overflow and body.json.get("stream")):
            raise
        reply = Reply(
            id=new_id(dialect.id_prefix),
            model=model.names[0],
            call=Call(prompts=()),
            names=TokenNames(model.replies.token_bytes),
        )
        return _failed_stream(dialect.writer(reply), path, error)
    generation = await plan_generation(service, dialect, prepared)
    if lookup := prepared.lookup:
        reply, rules = generation.writer.reply, rules_for(prepared.model, service.limits)
        generation.listeners = [partial(keep_reply, lookup, dialect, reply, rules)]
    return _Generated(service, engine, generation, dialect.streams_overflow, lookup)


async def plan_generation(service: Service, dialect: Dialect, prepared: Prepared) -> Generation:
    """The last step before the engine. It changes nothing, so the inspector takes it too."""
    if service.role != "router" and any(Feature.MEDIA in r.features for r in prepared.rendered):
        raise RenderError("the request holds media, which this worker cannot read")
    return await offload(lambda: generation_for(dialect, prepared, current_trace()))


async def generate_from_ids(service: Service, engine: TokenEngine, request: Request) -> Response:
    body = await read_body(request, service.options)
    model = await service.select(request, body.json, strict=True)
    current_timeline().model = model.names[0]
    work = partial(generation_from_ids, model, body, service.limits, current_trace())
    return _Generated(service, engine, await offload(work))


def _failed_stream(writer: Writer, path: str, error: ServeError) -> Response:
    current_timeline().fail(error)
    return Response(writer.open() + writer.fail(error_body(path, error)), 200, _STREAM_HEADERS)


class _EventStream:
    """Sends the status line with the first write, so an earlier failure keeps its own status."""

    def __init__(
        self, receive: Receive, send: Send, status: int, headers: Mapping[str, str]
    ) -> None:
        self._exchange, self._send = Exchange.of(receive), send
        raw = [(name.encode(), value.encode("latin-1")) for name, value in headers.items()]
        self._head = {"type": "http.response.start", "status": status, "headers": raw}
        self.begun = False
        self.ending = False

    def put(self, data: bytes) -> Rest:
        """As `write`, but with nothing to await while our own server's client keeps up."""
        if self._exchange is None or not self.begun:
            return self.write(data)
        return None if self._exchange.write(data) else self._exchange.drain()

    async def write(self, data: bytes, *, last: bool = False) -> None:
        self.ending = last
        if not self.begun:
            self.begun = True
            await self._send(self._head)
        if data or last:
            await self._send({"type": "http.response.body", "body": data, "more_body": not last})


class _Generated(Response):
    """Admission is part of the response, so that a client who leaves also leaves the queue."""

    def __init__(
        self,
        service: Service,
        engine: TokenEngine,
        generation: Generation,
        streams_overflow: bool = False,
        lookup: Lookup | None = None,
    ) -> None:
        super().__init__()
        self._shares, self._recorder = service.shares, service.recorder
        if self._recorder is not None:
            generation.listeners = (*generation.listeners, self._recorder.record)
        self._streams_overflow = streams_overflow and generation.writer.reply.call.stream
        self._engine, self._generation, self._writer = engine, generation, generation.writer
        self._timeline = current_timeline()
        self._timeline.prompt_tokens = self._writer.reply.usage.prompt_tokens
        self._events: _EventStream | None = None
        self._unpaid: list[int] = []
        self._lookup = lookup
        self._kept_headers: Mapping[str, str] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._shares.take(model := self._generation.sequences[0][0].model or "")
        try:
            await self._respond(scope, receive, send)
        except RenderError as error:
            located = locate_refusal(error, self._writer.reply.call)
            if not (self._streams_overflow and isinstance(located, ContextOverflow)):
                raise located from None
            await _failed_stream(self._writer, scope["path"], located)(scope, receive, send)
        except asyncio.CancelledError:
            if (events := self._events) and events.begun and not events.ending:
                body = error_body(scope["path"], drain_ended())
                await events.write(self._writer.fail(body), last=True)
            raise
        finally:
            self._shares.release(model)
            if self._lookup:
                self._lookup.release()

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with until_disconnect(receive):
            first = await self._engine.generate(self._generation.sequences[0][0])
            try:
                self._admitted(first)
                if isinstance(first, RelayedReply):
                    ending = await self._relay(first, scope["path"], receive, send)
                elif self._writer.reply.call.stream:
                    ending = await self._write_stream(first, scope["path"], receive, send)
                else:
                    ending = await self._write_whole(first)
            finally:
                observe_output(self._writer.reply.output_warnings.values())
                await (first.body if isinstance(first, RelayedReply) else first).aclose()
        # Outside the watch: a server reports a finished reply as a disconnect.
        if isinstance(ending, Response):
            await ending(scope, receive, send)
        else:
            await ending[0].write(ending[1], last=True)

    def _admitted(self, first: TokenStream | RelayedReply) -> None:
        self._timeline.cache_break = first.headers.get(BREAK_HEADER)
        if not isinstance(first, RelayedReply):
            self._generation.admitted(first)
            self._generation.progress = [
                self._timeline.decode() for _ in self._generation.sequences
            ]
            self._timeline.usage = self._writer.reply.usage
        elif self._recorder is not None and first.status == 200:
            self._recorder.missed_text_mode()
        if lookup := self._lookup:
            if isinstance(first, RelayedReply):
                lookup.give_up("text_mode")
            lookup.count()
            kept = self._writer.reply.rendered[0].kept_tokens if lookup.prefix else 0
            self._kept_headers = {
                "x-render-kept": lookup.outcome,
                "x-render-kept-tokens": str(kept),
            }

    async def _write_whole(self, first: TokenStream) -> Response:
        choices: list[list[Step]] = [[] for _ in self._generation.sequences]

        def keep(step: Step) -> None:
            self._hold(step, "the reply, which takes less as a stream")
            add_step(choices[step.index], step)

        def write() -> Response:
            headers = {**first.headers, **self._kept_headers}
            return json_response(self._writer.whole(choices), 200, headers)

        await self._generation.run(self._engine, first, keep)
        return await in_thread(write) if budget.is_large() else write()

    def _hold(self, step: Step, what: str) -> None:
        """Pays for output that stays in memory. The prompt's logprobs were paid for before."""
        self._unpaid += step.token_ids
        if step.logprobs or step.finish_reason or len(self._unpaid) >= _TOKENS_ON_CREDIT:
            output, self._unpaid = Step(step.index, [], self._unpaid, step.logprobs), []
            budget.spend(self._writer.reply.names.cost(output), what)

    async def _write_stream(
        self, first: TokenStream, path: str, receive: Receive, send: Send
    ) -> Response | tuple[_EventStream, bytes]:
        writer = self._writer
        headers = {**first.headers, **self._kept_headers, **_STREAM_HEADERS}
        events = self._events = _EventStream(receive, send, 200, headers)
        # A single sequence has been admitted. Several begin with their first step.
        if is_single := len(self._generation.sequences) == 1:
            await events.write(writer.open())
        holds = isinstance(writer, ItemWriter)  # Its last events repeat the whole reply.
        last: list[bytes] = []  # The stream's end follows it at once, so they share a write.

        async def write_slowly(step: Step) -> None:
            await events.write(await in_thread(lambda: writer.step(step)))

        def write(step: Step) -> Rest:
            if holds:
                self._hold(step, "the reply's text and logprobs")
            if (step.prompt_logprobs or (holds and step.finish_reason)) and budget.is_large():
                return write_slowly(step)
            if is_single and step.finish_reason:
                last.append(writer.step(step))
                return None
            return events.put(writer.step(step))

        try:
            await self._generation.run(self._engine, first, write)
        except Exception as error:
            if not events.begun:
                raise
            return events, self._fail(path, error)
        return events, b"".join((*last, writer.close()))

    async def _relay(
        self, reply: RelayedReply, path: str, receive: Receive, send: Send
    ) -> Response | tuple[_EventStream, bytes]:
        headers = {k.lower(): v for k, v in reply.headers.items() if k.lower() not in _NOT_RELAYED}
        headers |= self._kept_headers
        if not headers.get("content-type", "").startswith("text/event-stream"):
            whole = b"".join([data async for data in reply.body])
            if reply.status != 200:
                check_relayed(whole)
            return Response(whole, reply.status, headers)
        events = self._events = _EventStream(receive, send, reply.status, headers)
        await events.write(b"")
        held = b""  # Only whole events go out, so that an error event can follow any of them.
        is_first = True
        try:
            async for data in reply.body:
                held += data
                if (gap := max(held.rfind(b"\n\n"), held.rfind(b"\n\r\n"))) >= 0:
                    end = held.index(b"\n", gap + 1) + 1
                    whole, held = held[:end], held[end:]
                    if is_first:  # Some engines start a stream before they look at the prompt.
                        is_first = False
                        check_relayed(whole.partition(b"data:")[2].partition(b"\n")[0])
                    if rest := events.put(whole):
                        await rest
        except ServeError as error:
            held = self._fail(path, error)
        return events, held

    def _fail(self, path: str, error: Exception) -> bytes:
        if isinstance(error, RenderError):
            error = locate_refusal(error, self._writer.reply.call)
        self._timeline.fail(error)
        return self._writer.fail(error_body(path, _reportable(error)))


def _reportable(error: Exception) -> ServeError:
    if isinstance(error, ServeError):
        return error
    logger.error("a stream failed", exc_info=error)
    return ServeError("internal error; the server's log has the cause")
