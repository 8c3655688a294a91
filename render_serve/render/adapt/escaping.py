"""Keeps control-token text from users and tools from becoming control tokens.

A template mixes its own control tokens with the caller's text, and may trim, quote or join that
text on the way. So before it runs, a mark goes into each piece of untrusted text that could end up
in a control token. Afterwards the marks are taken out, and a control token that covers the
character before one is reported as a range to encode as text.
"""

import hashlib
import re
import secrets
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, groupby, pairwise
from os.path import commonprefix
from typing import Any

import orjson

from render_serve.protocol.conversation import Conversation, Message
from render_serve.render.adapt.arguments import plain_id
from render_serve.render.adapt.plan import Notes

# Digits pass unchanged through tojson, repr and changes of case. Random, so no text holds them.
MARK = f"0{secrets.randbelow(10**30):030}"

_TRUSTED = frozenset({"system", "developer", "assistant"})
_STANDARD_ROLES = _TRUSTED | {"user", "tool"}
_REMEMBERED = 4096


def any_of(words: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of `words`. As a trie, so that its cost does not grow with them."""
    return re.compile(_trie(sorted(set(words))))


def _trie(words: Sequence[str]) -> str:
    if len(words) < 2:
        return re.escape(words[0]) if words else "(?!)"
    stem = commonprefix(list(words))  # noqa: RUF071  These are not paths.
    rests = [word[len(stem) :] for word in words]
    branches = (_trie(list(group)) for first, group in groupby(rests, lambda w: w[:1]) if first)
    return f"{re.escape(stem)}(?:{'|'.join(branches)}){'' if rests[0] else '?'}"


class ControlText:
    def __init__(self, tokens: Collection[str]) -> None:
        self.tokens = frozenset(token for token in tokens if token.strip())
        # One pattern for each first character, which memchr can rule out for most texts.
        self._by_first = {
            first: any_of(group) for first, group in groupby(sorted(self.tokens), lambda t: t[0])
        }
        self._longest = max(map(len, self.tokens), default=0)
        self._beginnings = {token[:n] for token in self.tokens for n in range(1, len(token))}
        # Templates put a schema's words between brackets of their own, and change their case.
        self._cores = any_of(token[1:-1].lower() for token in self.tokens if len(token) > 2)
        self._firsts, self._lasts = tuple(self._by_first), tuple({t[-1] for t in self.tokens})
        self._clean: set[bytes] = set()

    def suspects(self, conversation: Conversation) -> bool:
        """Whether `mark` would change anything. This runs for every request."""
        texts: list[Any] = []
        data: list[Any] = []
        for role, content, _, _, call_id, name, extra in conversation.messages:
            if role not in _TRUSTED:
                if type(content) is str:
                    texts.append(content)
                elif content:
                    texts += content
                if call_id:
                    texts.append(call_id)
                if name:
                    texts.append(name)
                if role not in _STANDARD_ROLES:
                    texts.append(role)
            if extra:
                data.append(_untrusted_extra(role, extra))
        for first, pattern in self._by_first.items():
            for text in texts:
                if first in text and (pattern.search(text) or self._open_end(text, first) >= 0):
                    return True
        if data or conversation.tools or conversation.documents:
            data += (conversation.tools, conversation.documents)
            return self._suspects_data(data, conversation.cache_salt)
        return False

    def mark(self, conversation: Conversation, notes: Notes) -> tuple[Conversation, str]:
        """A marked copy, and the first field that got a mark."""
        ids = {
            m.tool_call_id: plain_id(m.tool_call_id)
            for m in conversation.messages
            if m.tool_call_id and m.role not in _TRUSTED and self._places(m.tool_call_id)
        }
        if ids:  # Templates compare and slice IDs, which a mark would upset.
            notes.setdefault("call_ids_changed", "Call IDs with control-token text were replaced.")
        messages = [self._mark_message(message, ids) for message in conversation.messages]
        tools = self._mark_data(list(conversation.tools))
        documents = conversation.documents and self._mark_data(list(conversation.documents))
        pairs = enumerate(zip(messages, conversation.messages, strict=True))
        where = next((f"messages[{i}]" for i, (new, old) in pairs if new != old), None)
        where = where or ("tools" if tools != list(conversation.tools) else "documents")
        return replace(conversation, messages=messages, tools=tools, documents=documents), where

    def unmark(self, marked: str) -> tuple[str, list[tuple[int, int]]]:
        """The prompt without marks, and the sorted, disjoint ranges to encode as text."""
        pieces = marked.split(MARK)
        text = "".join(pieces)
        ranges: list[tuple[int, int]] = []
        for after in accumulate(map(len, pieces[:-1])):
            for start, stop in self._covering(text, after - 1):
                while ranges and start < ranges[-1][1]:
                    earlier = ranges.pop()
                    start, stop = min(start, earlier[0]), max(stop, earlier[1])
                ranges.append((start, stop))
        return text, ranges

    def _covering(self, text: str, index: int) -> Iterator[tuple[int, int]]:
        for start in range(index, max(index - self._longest, -1), -1):
            pattern = self._by_first.get(text[start])
            if pattern and (match := pattern.match(text, start)) and match.end() > index:
                yield match.span()
                return

    def _open_end(self, text: str, first: str) -> int:
        """Where `text` ends in the start of a token that the next part could finish, or -1."""
        text = text.rstrip()
        at = text.find(first, -self._longest)
        while at >= 0 and text[at:] not in self._beginnings:
            at = text.find(first, at + 1)
        return at

    def _places(self, text: str) -> set[int]:
        """The index of the first character of each token, whole or begun."""
        places = set()
        for first, pattern in self._by_first.items():
            if first in text:
                at = 0
                while match := pattern.search(text, at):  # Tokens may overlap.
                    places.add(match.start())
                    at = match.start() + 1
                places.add(self._open_end(text, first))
        return places - {-1}

    def _core_places(self, text: str) -> Iterator[int]:
        lowered = text.lower()
        if len(lowered) != len(text):  # A few capitals have two lower-case characters.
            lowered = "".join(char.lower()[0] for char in text)
        for match in self._cores.finditer(lowered):
            start, stop = match.span()
            opens = start == 0 or text.endswith(self._firsts, 0, start)
            closes = stop == len(text) or text.startswith(self._lasts, stop)
            # A bare word, such as "filename" for <filename>, may be a key that the template reads.
            if opens and closes and not text.isidentifier():
                yield start

    def _mark_message(self, message: Message, ids: dict[str, str]) -> Message:
        role, content, calls, reasoning, call_id, name, extra = message
        if extra:
            extra = {**extra, **self._mark_data(_untrusted_extra(role, extra))}
        if ids:
            calls = tuple(call._replace(id=ids.get(call.id or "", call.id)) for call in calls)
            call_id = ids.get(call_id or "", call_id)
        if role not in _TRUSTED:
            if isinstance(content, tuple):
                content = tuple(self._mark_text(str(part)) for part in content)
            elif content:
                content = self._mark_text(content)
            role, name = self._mark_text(role), name and self._mark_text(name)
        return Message(role, content, calls, reasoning, call_id, name, extra)

    def _mark_text(self, text: str, more: Iterable[int] = ()) -> str:
        cuts = [0, *(place + 1 for place in sorted(self._places(text).union(more))), len(text)]
        return MARK.join([text[start:stop] for start, stop in pairwise(cuts)])

    def _mark_data(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._mark_text(value, self._core_places(value))
        if isinstance(value, dict):
            return {self._mark_data(key): self._mark_data(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._mark_data(item) for item in value]
        return value

    def _suspects_data(self, data: list[Any], salt: str | None) -> bool:
        """An agent sends the same tools on every turn, so a clean verdict is remembered."""
        try:
            key = hashlib.sha256(orjson.dumps([salt, data])).digest()
        except orjson.JSONEncodeError:
            key = None
        if key in self._clean:
            return False
        if any(self._places(text) or [*self._core_places(text)] for text in strings_in(data)):
            return True
        if len(self._clean) >= _REMEMBERED:
            self._clean.clear()
        if key is not None:
            self._clean.add(key)
        return False


def strings_in(value: Any) -> set[str]:
    """Every key and every string in a JSON value."""
    found, pending = set(), [value]
    for item in pending:
        if isinstance(item, str):
            found.add(item)
        elif isinstance(item, dict):
            pending += item
            pending += item.values()
        elif isinstance(item, list | tuple):
            pending += item
    return found


def _untrusted_extra(role: str, extra: Any) -> dict[str, Any]:
    if role in _TRUSTED:
        return {key: extra[key] for key in ("tools", "documents") if key in extra}
    return dict(extra)
