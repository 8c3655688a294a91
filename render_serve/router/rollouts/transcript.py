"""Hashes a conversation so that it is known again after a client has rewritten it in its own way.

An assistant message counts by what it means: its text, and its calls' names and arguments. What
clients drop or replace at will, reasoning and call IDs, is left out of the chain and kept as marks.
"""

import hashlib
import json
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from render_serve.dialects.writing import json_bytes
from render_serve.protocol.conversation import InlineImage, Json, Media, Message
from render_serve.protocol.rollout import own_call_id
from render_serve.render import budget, deadline, turns
from render_serve.render.adapt.tool_calls import parsed_size

_SAID_BYTES = 704


class Marks(NamedTuple):
    """What may tell two replies apart that mean the same."""

    reasoning: bytes | None
    call_ids: bytes | None
    has_own_ids: bool  # A router made them, so they belong to one reply only.


class Said(NamedTuple):
    """One assistant message."""

    place: int  # Its index.
    before: bytes  # The chain over all that precedes it,
    after: bytes  # and with it.
    meaning: bytes
    wording: bytes  # All of it, as it was sent, but for its call IDs.
    marks: Marks


class Chain(NamedTuple):
    digest: bytes
    calls: dict[str | None, int]  # The places of the latest calls, by their IDs.


def digest(*values: Any) -> bytes:
    """Cryptographic, so that no one can forge a way to another tenant's tokens."""
    try:
        data = json_bytes(values)
    except (TypeError, ValueError):  # Such as half a surrogate pair.
        data = ascii(values).encode()
    except RecursionError:  # It will match nothing.
        data = os.urandom(16)
    return hashlib.sha256(data).digest()[:16]


def link(before: bytes, item: bytes) -> bytes:
    return hashlib.sha256(before + item).digest()[:16]


def tools_digest(tools: Sequence[Json]) -> bytes:
    def work() -> bytes:  # Agents move cache marks from turn to turn.
        return digest([{k: v for k, v in tool.items() if k != "cache_control"} for tool in tools])

    return turns.once(tools_digest, tools, work)


def transcribe(root: bytes, messages: Sequence[Message]) -> tuple[list[Said], Chain]:
    """The assistant's messages, and the chain over them all. Only what is new is hashed."""

    def step(start: int, stop: int, chain: Chain) -> tuple[list[Said], Chain]:
        said, chain = extend(chain, messages[start:stop], start)
        turns.hold(len(said) * _SAID_BYTES)
        return said, chain

    return turns.fold(transcribe, messages, root.hex(), Chain(root, {}), step)


def extend(chain: Chain, messages: Sequence[Message], first: int = 0) -> tuple[list[Said], Chain]:
    said, (before, calls) = [], chain
    for place, message in enumerate(messages, first):
        deadline.expect(0)
        if message.role == "assistant":
            meaning = _meaning(message)
            after = link(before, meaning)
            said.append(Said(place, before, after, meaning, _wording(message), _marks(message)))
            calls = {call.id: at for at, call in enumerate(message.tool_calls)} or calls
        else:
            # A result counts by which call it answers, whatever the client has named that call.
            answers = calls.get(message.tool_call_id, message.tool_call_id)
            facts = message.role, _parts(message), answers, message.name, message.extra
            after = link(
                before, digest(*facts, message.reasoning, [*map(list, message.tool_calls)])
            )
        before = after
    return said, Chain(before, calls)


def text_of(message: Message) -> str:
    return "".join(part if isinstance(part, str) else f"\0{part[0]}" for part in _parts(message))


def _parts(message: Message) -> list[str | list[str]]:
    """A string and one text part are alike: a client makes the part to put a cache mark on it."""
    content = message.content or ""
    if isinstance(content, str):
        return [content]
    return [part if isinstance(part, str) else _media(part) for part in content]


def _media(part: Media | InlineImage) -> list[str]:
    """Images of one size have the same tokens, and the model's reply to each is its own."""
    return [part.kind, digest(part.data).hex()] if isinstance(part, InlineImage) else [part.kind]


def _meaning(message: Message) -> bytes:
    calls = [(call.name, _arguments(call.arguments)) for call in message.tool_calls]
    return digest(text_of(message).strip(), calls)


def _wording(message: Message) -> bytes:
    arguments = [call.arguments for call in message.tool_calls]
    return digest(_parts(message), arguments, message.reasoning or "", message.name, message.extra)


def _arguments(sent: Any) -> str:
    """The same for any order of keys, any spacing, and 1.0 for 1."""
    try:
        text = sent if isinstance(sent, str) else json.dumps({} if sent is None else sent)
        if parsed_size(text) > budget.left():
            return text
        return json.dumps(_read_json(text.strip() or "{}"), sort_keys=True)
    except (ValueError, RecursionError):
        return sent.strip() if isinstance(sent, str) else digest(sent).hex()


def _number(text: str) -> int | float:
    return int(value) if (value := float(text)).is_integer() else value


_read_json = json.JSONDecoder(parse_float=_number).decode


def _marks(message: Message) -> Marks:
    reasoning, ids = (message.reasoning or "").strip(), [c.id or "" for c in message.tool_calls]
    own = [*map(own_call_id, ids)]
    shown = [mine or sent for mine, sent in zip(own, ids, strict=True)]
    return Marks(digest(reasoning) if reasoning else None, digest(shown) if ids else None, any(own))
