"""Hashes a conversation's messages, tools and settings. Only what is new in a turn is hashed."""

import struct
from array import array
from collections.abc import Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from render_serve.dialects.writing import json_bytes
from render_serve.protocol.call import Sources
from render_serve.protocol.conversation import Conversation, InlineImage, Json, Message, Part
from render_serve.protocol.errors import RenderError
from render_serve.protocol.outline import SETTINGS, Hashes, Outline, Span
from render_serve.protocol.rendered import KeptPrefix, Rendered
from render_serve.render import budget, deadline, turns
from render_serve.render.adapt.traits import INSTRUCTION_ROLES
from render_serve.render.renderer import PromptRenderer

# A reply is known by its end, since clients and parsers take reasoning off its start.
REPLY_CHARS = 200
_PAIR_BYTES = 72  # With its place in a list.
_pack = struct.Struct("qq").pack
_settings = attrgetter(*SETTINGS)


def outline(
    renderer: PromptRenderer,
    chat: Conversation,
    rendered: Rendered,
    sources: Sources,
    prefix: KeptPrefix | None,
) -> Outline:
    messages, tools = chat.messages, chat.tools
    pairs = turns.fold(outline, messages, None, None, partial(_hash_stretch, messages))[0]
    packed = array("q", b"".join(pairs))
    hashes = Hashes(
        packed[::2],
        packed[1::2],
        turns.once(_hash_tools, tools, partial(_hash_tools, tools)) if tools else (),
        array("q", map(_hash_value, _settings(chat))),
    )
    cut_by = None
    for notice in rendered.warnings:
        if notice.code == "truncated":
            cut_by = "truncation" if notice.param == "input" else notice.param
    spans = partial(_find_spans, renderer, chat, rendered, prefix if rendered.kept_tokens else None)
    return Outline(hashes, messages, sources, cut_by, spans)


def reply_gist(text: str) -> int:
    """The gist of an assistant message that holds this text and no call."""
    return hash(("assistant", text.rstrip()[-REPLY_CHARS:].lstrip()))


def _hash_stretch(
    messages: Sequence[Message], start: int, stop: int, _: None
) -> tuple[list[bytes], None]:
    """Each message's hash, and then its gist. Python's own hash is keyed, and a string keeps it."""
    pairs = []
    for role, content, calls, reasoning, call_id, name, extra in messages[start:stop]:
        said: object = content or ""
        if isinstance(said, tuple):
            deadline.expect(0)
            # A client makes a part of a text to put a cache mark on it.
            said = _part(said[0]) if len(said) == 1 else tuple(map(_part, said))
        if role != "assistant":
            gist = 0 if role in INSTRUCTION_ROLES else hash((role, said))
        else:
            gist = reply_gist(said) if isinstance(said, str) else hash(said)
        if calls:  # Many models number their calls, so an ID tells no conversation from another.
            gist = hash((gist, *[(*call[:2], _hash_value(call.arguments)) for call in calls]))
        others = _hash_object(extra) if extra else 0
        whole = hash((role, said, gist, reasoning or "", call_id, name, others))
        pairs.append(_pack(whole, gist))
    turns.hold(len(pairs) * _PAIR_BYTES)
    return pairs, None


def _part(part: Part) -> object:
    """Media without its path, which changes when earlier messages go."""
    if isinstance(part, str):
        return part
    return part.kind, part.data if isinstance(part, InlineImage) else None


def _hash_tools(tools: Sequence[Json]) -> Sequence[int]:
    return array("q", map(_hash_object, tools))


def _hash_object(fields: Any) -> int:
    """Agents move cache marks from turn to turn, and no prompt shows them."""
    kept = {key: value for key, value in fields.items() if key != "cache_control"}
    return _hash_value(kept) if kept else 0


def _hash_value(value: Any) -> int:
    if not isinstance(value, dict | list):
        return hash(value)
    try:
        return hash(json_bytes(value)) if value else 0
    except (TypeError, ValueError, RecursionError):  # Such as half a surrogate pair.
        return 1


def _find_spans(
    renderer: PromptRenderer, chat: Conversation, rendered: Rendered, prefix: KeptPrefix | None
) -> Sequence[Span]:
    before = budget.spent()
    try:
        again = renderer.render_prompt(
            chat, date=rendered.date, omit_media=True, prefix=prefix, masked=True
        )
    except RenderError:
        return ()
    finally:
        budget.refund_to(before)
    if not np.array_equal(again.ids, rendered.ids):
        return ()
    return sorted(
        Span(start, end, int(path[len("messages[") : -1]), role == "assistant")
        for path, role, start, end in again.message_spans or ()
    )
