"""Writes replies that hold a prompt's IDs, reusing the digits that a conversation had last time."""

import asyncio

from render_serve.api.bodies import json_bytes
from render_serve.protocol.conversation import Json
from render_serve.protocol.rendered import Rendered, TokenIds
from render_serve.render.encoding.prefixes import JSON_SHARE, Known, PrefixCache, room
from render_serve.render.options import RenderOptions

_WORTHWHILE_TOKENS = 2048
# The end of a prompt opens the model's turn, and may be written differently once that is history.
_UNSETTLED_TOKENS = 64
_STEP_TOKENS = 1 << 16  # About a millisecond, after which other requests get their turn.


async def json_with_ids(reply: Json, key: str) -> bytes:
    """`reply` as JSON. The array at `key`, if there is one, may have millions of IDs."""
    if len(reply.get(key, ())) <= _STEP_TOKENS:
        return json_bytes(reply)
    return _spliced(reply, key, await _digits(reply[key]))


async def _digits(ids: TokenIds) -> list[bytes]:
    """Pieces that, joined, are the inside of a JSON array."""
    pieces: list[bytes] = []
    for start in range(0, len(ids), _STEP_TOKENS):
        if start:
            pieces.append(b",")
            await asyncio.sleep(0)
        pieces.append(json_bytes(ids[start : start + _STEP_TOKENS])[1:-1])
    return pieces


def _spliced(reply: Json, key: str, digits: list[bytes]) -> bytes:
    head = json_bytes({**{k: value for k, value in reply.items() if k != key}, key: []})
    return b"".join((head.removesuffix(b"]}"), *digits, b"]}"))


class ReplyWriter:
    def __init__(self, options: RenderOptions) -> None:
        size = room(options.cache_size, JSON_SHARE) if options.cache else 0
        self._cache = PrefixCache[bytes](size)

    async def write(self, reply: Json, rendered: Rendered) -> bytes:
        """`reply` as JSON. It is the render reply for `rendered`."""
        ids, salt = rendered.ids, reply["cache_salt"]
        is_known = rendered.stats.cached_tokens > max(_WORTHWHILE_TOKENS, len(ids) // 2)
        if not is_known or "token_ids" not in reply:
            return await json_with_ids(reply, "token_ids")
        # The encoder's array is a view of packed IDs, which saves a copy.
        base: object = ids.base
        packed = base if isinstance(base, bytes) and len(base) == ids.nbytes else ids.tobytes()
        known = self._cache.find(salt, packed)
        done, digits = (len(known.prefix) // ids.itemsize, known.result) if known else (0, b"")
        settled = len(ids) - _UNSETTLED_TOKENS
        if settled - done >= _WORTHWHILE_TOKENS:
            digits = b"".join((digits, *await _digits(ids[done:settled]), b","))
            self._cache.put(salt, Known(packed[: settled * ids.itemsize], digits), known)
            done = settled
        if done == len(ids):
            return await json_with_ids(reply, "token_ids")
        return _spliced(reply, "token_ids", [digits, *await _digits(ids[done:])])
