"""Reads a worker's stream as token deltas."""

import contextlib
from collections.abc import Sequence
from functools import partial

from render_serve.api.offload import in_thread
from render_serve.protocol.engine import TokenDelta
from render_serve.protocol.errors import ServeError
from render_serve.router.adapters.base import Decoder
from render_serve.router.transport import Exchange, WorkerFault, error_of

# A prompt's logprobs come as one event, and this much of it takes some 10 ms to read.
_INLINE_BYTES = 1 << 17


async def next_delta(exchange: Exchange, decoder: Decoder) -> TokenDelta:
    """Raises `WorkerFault`, or `RenderError` if the worker blames the request.

    Events that arrive together become one delta, so a router that falls behind does less work.
    """
    deltas: Sequence[TokenDelta] = ()
    received = 0
    while not deltas:
        if not (data := await exchange.read()):
            raise WorkerFault("broken", "the stream ended before the sequence did")
        received += len(data)
        try:
            if received > _INLINE_BYTES and b"\n" in data:
                deltas = await in_thread(partial(decoder.feed, data))
            else:
                deltas = decoder.feed(data)
        except ServeError as error:
            # A 503 in a stream that has begun is a failure, not a sign of load.
            status = 500 if error.status == 503 else error.status
            raise error_of(status, {"message": error.message, "param": error.param}) from error
    if deltas[-1].finish_reason == "abort":  # Not at the caller's wish, so a failure.
        raise WorkerFault("broken", "the worker aborted the sequence")
    if decoder.done:
        # Only a reply that was read to its end leaves a connection that can be used again.
        with contextlib.suppress(WorkerFault):
            await exchange.read_all()
    return deltas[0] if len(deltas) == 1 else _join(deltas)


def _join(deltas: Sequence[TokenDelta]) -> TokenDelta:
    return TokenDelta(
        [token for delta in deltas for token in delta.token_ids],
        deltas[-1].finish_reason,
        deltas[-1].stop_reason,
        [item for delta in deltas for item in delta.logprobs or ()] or None,
        next((d.cached_tokens for d in reversed(deltas) if d.cached_tokens is not None), None),
        next((d.prompt_logprobs for d in deltas if d.prompt_logprobs is not None), None),
    )
