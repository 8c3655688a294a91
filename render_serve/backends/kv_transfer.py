"""What vLLM's NixlConnector wants said on the two legs of a split request."""

from typing import NamedTuple

import msgspec

from render_serve.backends.client import WorkerFault
from render_serve.backends.streams import Count, Usage, malformed
from render_serve.protocol.conversation import Json

# Asks a prefill worker to hold the prompt's blocks, and to say where they are.
HOLD: Json = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    **dict.fromkeys(("remote_engine_id", "remote_block_ids", "remote_host", "remote_port")),
}
_MAX_BYTES = 1 << 23  # A million block IDs.


class Transfer(NamedTuple):
    """Use it once: when its blocks have been freed, a pull reads whatever took their place."""

    params: bytes  # As the prefill worker wrote them, since the fields change by release.
    cached_tokens: int | None  # What that worker did not have to compute.
    prompt: list[int] | int | None = None  # What it ran, or only the length.

    def added_to(self, body: bytes) -> bytes:
        return b'%b,"kv_transfer_params":%b}' % (body[:-1], self.params)


class _Reply(msgspec.Struct):
    kv_transfer_params: msgspec.Raw = msgspec.Raw(b"null")
    usage: Usage | None = None
    prompt_token_ids: list[Count] | None = None


class _Params(msgspec.Struct):
    do_remote_prefill: bool = False
    remote_block_ids: list[list[int] | int] | None = None
    remote_prefill_cached_tokens: Count | None = None


def read_transfer(data: bytes) -> Transfer:
    """From the reply to a prefill leg. Raises `WorkerFault`."""
    try:
        reply = msgspec.json.decode(data, type=_Reply)
        if len(reply.kv_transfer_params) > _MAX_BYTES:
            raise WorkerFault("broken", "its kv_transfer_params are too large")
        params = msgspec.json.decode(reply.kv_transfer_params, type=_Params | None)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise malformed("the reply to a prefill leg", error) from error
    # Told to pull from no blocks, a decode worker's scheduler fails an assertion.
    if not (params and params.do_remote_prefill and params.remote_block_ids):
        raise WorkerFault("failed", "its reply has no kv_transfer_params to pull with")
    details = reply.usage and reply.usage.prompt_tokens_details
    cached = details.cached_tokens if details else params.remote_prefill_cached_tokens
    prompt = reply.prompt_token_ids or (reply.usage or Usage()).prompt_tokens
    return Transfer(bytes(reply.kv_transfer_params), cached, prompt)
