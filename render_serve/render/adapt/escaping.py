"""Keeps control-token text from users and tools from becoming control tokens.

A template mixes its own control tokens with the caller's text, and may trim, quote or join that
text on the way. So before it runs, a mark goes into each piece of untrusted text that could end up
in a control token. Afterwards the marks are taken out, and a control token that covers the
character before one is reported as a range to encode as text.
"""

import hashlib
import secrets
from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import orjson

from render_serve.protocol.conversation import Conversation, Message, ToolCall
from render_serve.render import hurry
from render_serve.render.adapt.arguments import plain_id
from render_serve.render.adapt.plan import STANDARD_ROLES, Notes
from render_serve.render.adapt.token_finder import TokenFinder

# Digits pass unchanged through tojson, repr and changes of case. Random, so no text holds them.
MARK = f"0{secrets.randbelow(10**30):030}"

_TRUSTED = frozenset({"system", "developer", "assistant"})
_REMEMBERED = 4096
_SECONDS_A_CHARACTER = 2e-7  # At worst, in a text that is all control tokens.


class ControlText:
    def __init__(self, tokens: Collection[str], *, all_roles: bool = False) -> None:
        self.tokens = frozenset(token for token in tokens if token.strip())
        self._finder = TokenFinder(self.tokens)
        self._trusted = frozenset() if all_roles else _TRUSTED
        self._clean: set[bytes] = set()

    def suspects(self, conversation: Conversation) -> bool:
        """Whether `mark` would change anything. This runs for every request."""
        texts: list[Any] = []
        data: list[Any] = []
        trusted = self._trusted
        for role, content, calls, reasoning, call_id, name, extra in conversation.messages:
            if role not in trusted:
                if type(content) is str:
                    texts.append(content)
                elif content:
                    texts += content
                if call_id:
                    texts.append(call_id)
                if name:
                    texts.append(name)
                if role not in STANDARD_ROLES:
                    texts.append(role)
                if calls or reasoning:
                    texts += _strings_in([reasoning, [call[1:] for call in calls]])
            if extra:
                data.append(self._untrusted(role, extra))
        if self._finder.in_any(texts):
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
            if m.tool_call_id
            and m.role not in self._trusted
            and self._finder.places(m.tool_call_id)
        }
        if ids:  # Templates compare and slice IDs, which a mark would upset.
            notes.setdefault("call_ids_changed", "Call IDs with control-token text were replaced.")
        messages = [self._mark_message(message, ids) for message in conversation.messages]
        tools = self._mark(list(conversation.tools), words=True)
        documents = self._mark(conversation.documents, words=True)
        pairs = enumerate(zip(messages, conversation.messages, strict=True))
        where = next((f"messages[{i}]" for i, (new, old) in pairs if new != old), None)
        where = where or ("tools" if tools != list(conversation.tools) else "documents")
        return replace(conversation, messages=messages, tools=tools, documents=documents), where

    def unmark(self, marked: str) -> tuple[str, list[tuple[int, int]]]:
        """The prompt without marks, and the sorted, disjoint ranges to encode as text."""
        pieces = marked.split(MARK)
        hurry.expect(len(pieces) * 10 * _SECONDS_A_CHARACTER)
        text = "".join(pieces)
        ranges: list[tuple[int, int]] = []
        for after in accumulate(map(len, pieces[:-1])):
            for start, stop in self._finder.covering(text, after - 1):
                while ranges and start < ranges[-1][1]:
                    earlier = ranges.pop()
                    start, stop = min(start, earlier[0]), max(stop, earlier[1])
                ranges.append((start, stop))
        return text, ranges

    def _mark_message(self, message: Message, ids: Mapping[str, str]) -> Message:
        role, content, calls, reasoning, call_id, name, extra = message
        if extra:
            extra = {**extra, **self._mark(self._untrusted(role, extra), words=True)}
        if ids:
            calls = tuple(call._replace(id=ids.get(call.id or "", call.id)) for call in calls)
            call_id = ids.get(call_id or "", call_id)
        if role not in self._trusted:
            role, content, reasoning, name = self._mark((role, content, reasoning, name))
            calls = tuple(ToolCall(call.id, *self._mark(call[1:])) for call in calls)
        return Message(role, content, calls, reasoning, call_id, name, extra)

    def _mark(self, value: Any, words: bool = False) -> Any:
        if isinstance(value, str):
            if len(value) > 10_000:
                hurry.expect(len(value) * _SECONDS_A_CHARACTER)
            places = self._finder.word_places(value) if words else self._finder.places(value)
            if not places:
                return value
            cuts = [0, *(place + 1 for place in sorted(places)), len(value)]
            return MARK.join([value[start:stop] for start, stop in pairwise(cuts)])
        if isinstance(value, dict):
            return {self._mark(key, words): self._mark(item, words) for key, item in value.items()}
        if isinstance(value, list | tuple):
            items = [self._mark(item, words) for item in value]
            return items if isinstance(value, list) else tuple(items)
        return value

    def _suspects_data(self, data: list[Any], salt: str | None) -> bool:
        """An agent sends the same tools on every turn, so a clean verdict is remembered."""
        try:
            key = hashlib.sha256(orjson.dumps([salt, data])).digest()
        except orjson.JSONEncodeError:
            key = None
        if key in self._clean:
            return False
        if self._finder.in_any_word(_strings_in(data)):
            return True
        if len(self._clean) >= _REMEMBERED:
            self._clean.clear()
        if key is not None:
            self._clean.add(key)
        return False

    def _untrusted(self, role: str, extra: Mapping[str, Any]) -> dict[str, Any]:
        if role in self._trusted:
            return {key: extra[key] for key in ("tools", "documents") if key in extra}
        return dict(extra)


def _strings_in(value: Any) -> set[str]:
    """Every key and every string in a JSON value."""
    found, pending = set(), [value]
    for item in pending:
        if isinstance(item, str):
            found.add(item)
        elif isinstance(item, dict):
            pending += item
            pending += item.values()
        elif isinstance(item, (list, tuple)):
            pending += item
    return found
