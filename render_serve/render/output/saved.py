"""A reader's state as a string that a caller keeps between requests, and may have altered."""

import base64
import dataclasses
import json
import zlib
from typing import Annotated

import msgspec

from render_serve.protocol.errors import RenderError
from render_serve.render.output.parsing.memory import MAX_HELD, Memory

_MAX_STATE_CHARS = 2 << 20
_MAX_MARKER_CHARS = 256


@dataclasses.dataclass(slots=True)
class Saved:
    layout: str  # The parsers that made it.
    tokens_read: Annotated[int, msgspec.Meta(ge=0, le=1 << 40)]
    pending: Annotated[str, msgspec.Meta(pattern=r"\A([0-9a-f]{2}){0,3}\Z")]
    previous: Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)] | None
    stop_held: str
    stop_string: str | None
    memory: Memory | None


def dump(saved: Saved) -> str:
    # The standard library's JSON, because it can write the lone surrogates that marks are.
    data = json.dumps(msgspec.to_builtins(saved), separators=(",", ":")).encode()
    return base64.urlsafe_b64encode(zlib.crc32(data).to_bytes(4) + data).decode()


def load(state: str, marks: dict[int, str]) -> Saved:
    """The checksum catches accidents. A forged state can spoil only its sender's reply."""
    try:
        if len(state) > _MAX_STATE_CHARS:
            raise ValueError("it is too long")
        raw = base64.urlsafe_b64decode(state)
        if zlib.crc32(raw[4:]).to_bytes(4) != raw[:4]:
            raise ValueError("its checksum is wrong")
        fields = json.loads(raw[4:])
        json.dumps(fields, ensure_ascii=False).translate(marks).encode()
        saved = msgspec.convert(fields, Saved)
        if (memory := saved.memory) is not None:
            # These go out as they are, so they can hold no marks.
            for text in (memory.name, memory.id, memory.early, saved.stop_string):
                (text or "").encode()
            for prose in (memory.content, memory.reasoning):
                if (prose.trailing + (prose.leading or "")).strip():
                    raise ValueError("it holds text in place of whitespace")
            if len(memory.tail) > _MAX_MARKER_CHARS or len(memory.word) > MAX_HELD:
                raise ValueError("it holds too much")
            if not int(memory.announced) <= memory.calls <= 1 << 32:
                raise ValueError("its count of calls is wrong")
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise damaged("it is damaged") from error
    return saved


def damaged(cause: str) -> RenderError:
    message = f"stream_state cannot be used: {cause}. Send it back as it was returned"
    return RenderError(message, param="stream_state")
