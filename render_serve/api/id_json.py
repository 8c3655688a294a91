"""Writes a render reply, reusing the digits of the IDs that its conversation had last time."""

from render_serve.api.bodies import json_bytes
from render_serve.protocol.conversation import Json
from render_serve.protocol.rendered import Rendered
from render_serve.render.encoding.prefixes import JSON_SHARE, Known, PrefixCache, room
from render_serve.render.options import RenderOptions

_WORTHWHILE_TOKENS = 2048
# The end of a prompt opens the model's turn, and may be written differently once that is history.
_UNSETTLED_TOKENS = 64


class ReplyWriter:
    def __init__(self, options: RenderOptions) -> None:
        size = room(options.cache_size, JSON_SHARE) if options.cache else 0
        self._cache = PrefixCache[bytes](size)

    def write(self, reply: Json, rendered: Rendered) -> bytes:
        """`reply` as JSON. It is the render reply for `rendered`."""
        ids, salt = rendered.ids, reply["cache_salt"]
        is_known = rendered.stats.cached_tokens > max(_WORTHWHILE_TOKENS, len(ids) // 2)
        if not is_known or "token_ids" not in reply:
            return json_bytes(reply)
        packed = ids.tobytes()
        known = self._cache.find(salt, packed)
        done, digits = (len(known.prefix) // ids.itemsize, known.result) if known else (0, b"")
        settled = len(ids) - _UNSETTLED_TOKENS
        if settled - done >= _WORTHWHILE_TOKENS:
            digits = b"%b%b," % (digits, json_bytes(ids[done:settled])[1:-1])
            self._cache.put(salt, Known(packed[: settled * ids.itemsize], digits), known)
            done = settled
        if done == len(ids):
            return json_bytes(reply)
        rest = json_bytes({key: value for key, value in reply.items() if key != "token_ids"})
        return b"".join((rest[:-1], b',"token_ids":[', digits, json_bytes(ids[done:])[1:], b"}"))
