"""Parses only the part of a body that the conversation's previous turn did not have.

The known bytes of the history and of the tools are cut out, and a stand-in is parsed in their
place. If it turns up where they belong, the earlier values are what those bytes would have given.
"""

import bisect
import contextlib
import functools
import gc
import re
import secrets
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import msgspec

from render_serve.dialects.training import PREFIX
from render_serve.protocol.conversation import Json
from render_serve.render import turns
from render_serve.render.beginnings import Beginnings, Place

_decode = msgspec.json.Decoder().decode
_split_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_split_array = msgspec.json.Decoder(list[msgspec.Raw]).decode

# Random, so that no body holds them.
_HISTORY, _TOOLS = secrets.token_hex(16), secrets.token_hex(16)
_OPENS_ARRAY = re.compile(rb"\s*:\s*\[")
_SALT = re.compile(rb'"cache_salt"\s*:\s*("(?:[^"\\]|\\.){0,8192}")')
_MODEL = re.compile(rb'"model"\s*:\s*("(?:[^"\\]|\\.){0,1024}")')

_HEAD_BYTES = 256
_SMALL_BYTES = 8 << 10  # A smaller body is as quick to render again.
_EDGE = 64
_LAST_ITEMS = 4  # Clients edit these, for one to move a `cache_control` mark.
_MANY_ITEMS = 32  # Such a history is taken to be long enough, which saves measuring it.
_KEY_BYTES = 64  # For each value: its key, which the collector does not list.
_SHORT_KEY = 32  # A longer one is weighed as well.


class _Weight(NamedTuple):
    values: int = 0  # That are inside something, as the request's budget counts them.
    size: int = 0


class _Tools(NamedTuple):
    data: bytes
    value: list[Any]
    weight: _Weight


class KnownBody(NamedTuple):
    key: str
    history: memoryview  # From after the opening bracket.
    items: list[Any]
    ends: list[int]  # Where each item ends in `history`,
    weights: list[_Weight]  # and what the items weigh up to there.
    tools: _Tools | None
    stages: Mapping[turns.Slot, Any]


class Recall:
    """One body's search for its previous turn. `key` is the field that holds the history."""

    def __init__(self, store: Beginnings, key: str) -> None:
        self._store, self._key = store, key
        self._raw = self._rest = b""
        self._start = self._count = 0
        self._place: Place | None = None
        self._was_seen = False
        self._earlier: KnownBody | None = None
        self._tools: _Tools | None = None

    def parse_rest(self, raw: bytes) -> Json | None:
        """The body with stand-ins, which `restore` replaces. None if it must be parsed whole."""
        self._raw = self._rest = raw
        self._start = _history_start(raw, self._key) if len(raw) > _SMALL_BYTES else 0
        salt = _salt(raw) if self._start and self._store.has_salts else None
        found = self._store.find(salt, raw, self._start) if self._start else ()
        self._place, earlier = next(iter(found), (None, None))
        self._was_seen = self._place is not None and earlier is None
        if earlier is None or earlier.key != self._key:
            return None
        if not (count := _known_items(earlier, raw, self._start)):
            return None
        end = self._start + earlier.ends[count - 1]
        pieces, tools = [raw[: self._start], raw[end:]], None
        for at, piece in enumerate(pieces) if earlier.tools else ():
            data = earlier.tools.data
            if (start := piece.find(data[:_EDGE])) >= 0 and piece.startswith(data, start):
                pieces[at] = b'%b"%b"%b' % (
                    piece[:start],
                    _TOOLS.encode(),
                    piece[start + len(data) :],
                )
                tools = earlier.tools
                break
        rest = (b'"%b"' % _HISTORY.encode()).join(pieces)
        try:
            value = _decode(rest)
            if value[self._key][0] != _HISTORY or (tools and value["tools"] != _TOOLS):
                return None
        except (ValueError, LookupError, TypeError, RecursionError):
            return None
        if value.get("cache_salt") != salt:
            return None
        self._rest, self._count, self._tools = rest, count, tools
        self._earlier = earlier
        return value  # type: ignore[no-any-return]

    def restore(self, value: Json) -> int:
        """Completes what `parse_rest` gave. Returns how many more values it now holds."""
        assert self._earlier is not None
        value[self._key][:1] = self._earlier.items[: self._count]
        if self._tools is not None:
            value["tools"] = self._tools.value
        tools = self._tools.weight.values if self._tools else 0
        return self._earlier.weights[self._count - 1].values + self._count - 1 + tools

    def turn(self, value: Json) -> turns.Turn | None:
        """None if the history is too short to find again. The encoder then keeps the prompt."""
        items = value.get(self._key)
        if not self._start or type(items) is not list:
            return None
        if self._earlier is not None:
            return turns.Turn(self._earlier.stages)
        if len(items) > _MANY_ITEMS or _most_of(len(self._fields[self._key])) >= self._store.step:
            return turns.Turn({})
        return None

    @functools.cached_property
    def _fields(self) -> dict[str, msgspec.Raw]:
        return _split_object(self._rest)

    def keep(self, value: Json, turn: turns.Turn, uncopied: int = 0) -> None:
        """For a body that was rendered. No stage copies `uncopied` bytes of it: its images."""
        earlier, count, start, raw = self._earlier, self._count, self._start, self._raw
        items, salt, fields = value[self._key], value.get("cache_salt"), self._fields
        if earlier is None:
            if not raw.startswith(fields[self._key], start - 1):
                return  # The key was another object's.
            seen = self._store.place(salt, raw, start + _most_of(len(fields[self._key])), start)
            if not self._store.admits(seen, self._was_seen):
                return
        ends = earlier.ends[:count] if earlier else []
        weights = earlier.weights[:count] if earlier else []
        end, (values, size) = (ends[-1], weights[-1]) if earlier else (0, _Weight())
        written = _split_array(fields[self._key])[bool(earlier) :]
        for item, data in zip(items[count:], written, strict=True):
            end = raw.index(b"{", start + end) + len(data) - start
            weight = _weigh(item)
            values, size = values + weight.values, size + weight.size
            ends.append(end)
            weights.append(_Weight(values, size))
        tools = self._tools
        if tools is None and type(listed := value.get("tools")) is list and listed:
            tools = _Tools(bytes(fields["tools"]), listed, _weigh(listed))
        known = KnownBody(
            self._key, memoryview(raw)[start:], items, ends, weights, tools, turn.kept
        )
        # The stages hold on to the other fields too, and each run makes a copy of the messages.
        others = {k: v for k, v in value.items() if k != self._key and not (tools and k == "tools")}
        others.pop(PREFIX, None)  # No stage sees this list.
        size += _weigh(others).size + (tools.weight.size + len(tools.data) if tools else 0)
        size = len(raw) + size + turn.runs * (size - uncopied) + turn.held
        settled = ends[-1 - _LAST_ITEMS] if len(ends) > _LAST_ITEMS else 0
        if settled < self._store.step:  # The bulk is a system prompt or a document, which stays.
            settled = _most_of(end)
        place = self._store.place(salt, raw, start + settled, start)
        # What was only found, and did not fit, is another conversation's.
        self._store.put(place, known, size, self._place if earlier or self._was_seen else None)


def _most_of(size: int) -> int:
    return size * 3 // 4


def _history_start(raw: bytes, key: str) -> int:
    """A guess at where the history's first item starts, or 0."""
    name, at = b'"%b"' % key.encode(), 0
    for _ in range(_EDGE):  # A schema may have a property of that name.
        if (at := raw.find(name, at) + len(name)) < len(name):
            break
        if opening := _OPENS_ARRAY.match(raw, at):
            return opening.end()
    return 0


def _salt(raw: bytes) -> str | None:
    """A guess, made before any look-up so that its time tells nothing of other salts' bodies."""
    at = raw.rfind(b'"cache_salt"')
    try:
        return str(_decode(found[1])) if at >= 0 and (found := _SALT.match(raw, at)) else None
    except ValueError:
        return None


def model_names(raw: bytes) -> Iterator[str]:
    """Guesses at a body's `model`, whose store is needed before the body is parsed.

    Clients write it first, or after the history. So the history is searched last.
    """
    at = raw.find(b'"model"', 0, _HEAD_BYTES)
    end = len(raw)
    for _ in range(_EDGE):  # A schema or a call's arguments may have a key of that name.
        if at >= 0 and (found := _MODEL.match(raw, at)):
            with contextlib.suppress(ValueError):
                yield str(_decode(found[1]))
        if (at := (end := raw.rfind(b'"model"', 0, end))) < 0:
            return


def _known_items(earlier: KnownBody, raw: bytes, start: int) -> int:
    """Each comparison goes on from the last that held, so every byte is read about once."""
    ends, done = earlier.ends, 0

    def differs(count: int) -> bool:
        nonlocal done
        if raw.startswith(earlier.history[done : ends[count - 1]], start + done):
            done = ends[count - 1]
            return False
        return True

    settled = max(len(ends) - _LAST_ITEMS, 1)
    low, high = (1, settled) if differs(settled) else (settled + 1, len(ends) + 1)
    return bisect.bisect(range(high), False, low, key=differs) - 1


def _weigh(value: Any) -> _Weight:
    found = level = [value]
    while level := gc.get_referents(*level):
        found = found + level
    keys = [key for item in found if type(item) is dict for key in item if len(key) > _SHORT_KEY]
    return _Weight(len(found) - 1, sum(map(sys.getsizeof, found + keys)) + len(found) * _KEY_BYTES)
