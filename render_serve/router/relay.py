"""Text mode: the caller's own request goes to a worker, and its reply comes back unchanged."""

from collections.abc import AsyncIterator

import msgspec

from render_serve.api.offload import offload
from render_serve.protocol.engine import RelayedReply, TokenRequest
from render_serve.protocol.errors import Unavailable
from render_serve.render.output.bounds.fields import check_relayed
from render_serve.router.attempt import Attempt
from render_serve.router.transport import WorkerFault
from render_serve.router.worker import Known

_PASSED_HEADERS = ("content-type", "cache-control")
# An engine that lacks the caller's route is not at fault either.
_CALLERS_FAULT = (400, 404, 405, 413, 422, 501)


async def relay(attempt: Attempt, request: TokenRequest) -> RelayedReply:
    """Raises `WorkerFault` while nothing has been passed on, so that another worker can try."""
    origin, exchange = request.origin, attempt.exchange
    assert origin is not None
    known = attempt.lease.known
    body = await offload(lambda: _body_for(known, origin.body))
    headers = {**request.trace_headers, "x-render-date": origin.date.isoformat()}
    await attempt.send(origin.path, body, headers)
    if exchange.status != 200 and exchange.status not in _CALLERS_FAULT:
        raise await exchange.error()
    streams = exchange.headers.get("content-type", "").startswith("text/event-stream")
    first = await (exchange.read() if streams else exchange.read_all())
    if not first and exchange.status == 200:
        raise WorkerFault("broken", "the reply is empty")
    attempt.accepted()
    if exchange.status == 200:
        attempt.lease.first_output()
    if not streams:
        attempt.close()
    passed = {name: exchange.headers[name] for name in _PASSED_HEADERS if name in exchange.headers}
    return RelayedReply(exchange.status, passed | attempt.headers, _Body(attempt, first, streams))


def _body_for(known: Known, body: bytes) -> bytes:
    """The same bytes, unless they name an alias that the worker lacks, or no model at all."""
    fields = msgspec.json.decode(body)
    if known.profile.engine != "render-serve":
        check_relayed(fields, compiles_all_tools=known.profile.engine == "llama.cpp")
    model = fields.get("model")
    if model in known.profile.model_names or (not model and known.profile.engine == "render-serve"):
        return body
    return msgspec.json.encode({**fields, "model": known.adapter.model})


class _Body:
    def __init__(self, attempt: Attempt, first: bytes, streams: bool) -> None:
        self._attempt = attempt
        self._first = first
        self._streams = streams

    async def __aiter__(self) -> AsyncIterator[bytes]:
        yield self._first
        try:
            while self._streams and (data := await self._attempt.exchange.read()):
                yield data
        except WorkerFault as fault:
            self._attempt.fail(fault)
            message = f"the worker failed ({fault}), and a reply in text mode cannot move"
            raise Unavailable(message) from fault
        self._attempt.close()

    async def aclose(self) -> None:
        self._attempt.close()
