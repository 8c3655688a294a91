"""Keeps control-token text from users and tools from becoming control tokens.

A template mixes its own control tokens with the caller's text, and may trim, quote or join that
text on the way. So before it runs, a mark goes into each piece of untrusted text that could end up
in a control token. Afterwards the marks are taken out, and a control token that covers the
character before one is reported as a range to encode as text. Two marks in a row stand after the
first character of a token that only the tokenizer's normaliser will bring out.

A call's arguments are untrusted in every role. They are data, often copied from a file, and a model
that had written a control token there would have ended its turn. Nor is any role trusted with an
image's tokens, which only an image may bring.
"""

import hashlib
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import orjson

from render_serve.protocol.conversation import Conversation, Json, Message, Notices, ToolCall
from render_serve.render import deadline, turns
from render_serve.render.adapt.call_ids import plain_id
from render_serve.render.adapt.traits import STANDARD_ROLES
from render_serve.render.escaping.token_finder import (
    Folding,
    Rewrite,
    TextEdits,
    TokenFinder,
    hidden_places,
    json_escapes,
    stages,
)

# Digits pass unchanged through tojson, repr and changes of case. Random, so no text holds them.
MARK = f"0{secrets.randbelow(10**30):030}"

_TRUSTED = frozenset({"system", "developer", "assistant"})
_UNTRUSTED_KEYS = ("tools", "documents", "tool_responses")  # Even on a trusted message.
_REMEMBERED = 4096
_NO_EDITS = TextEdits()
_SECONDS_A_CHARACTER = 2e-7  # At worst, in a text that is all control tokens.


class ControlText:
    def __init__(
        self,
        tokens: Collection[str],
        *,
        all_roles: bool = False,
        edits: TextEdits = _NO_EDITS,
        folding: Folding | None = None,
        image_tokens: Collection[str] = (),
    ) -> None:
        """`image_tokens` must be among `tokens`."""
        self.tokens = frozenset(token for token in tokens if token.strip())
        self._finder = TokenFinder(self.tokens, bare_words=edits.brackets_keys)
        self._unescape = json_escapes(self.tokens)
        self._rewrites = [self._unescape] if edits.decodes_json else []
        self._rewrites += [Rewrite({word: ""}) for word in edits.erases]
        self._folding = folding
        self._trusted = frozenset() if all_roles else _TRUSTED
        self._clean: set[bytes] = set()
        self.of_images = (
            ControlText(image_tokens, all_roles=True, edits=edits) if image_tokens else None
        )

    def suspects(self, conversation: Conversation) -> bool:
        """Whether `mark` would change anything. This runs for every request."""
        messages, salt = conversation.messages, conversation.cache_salt

        def check(start: int, stop: int, found: bool) -> tuple[list[None], bool]:
            return [], found or self._suspects_messages(messages[start:stop], salt)

        if turns.fold("suspects", messages, self, False, check)[1]:
            return True
        data: list[Any] = [conversation.tools, conversation.documents]
        return any(data) and turns.once(
            "suspects tools", (self, data), lambda: self._suspects_data(data, salt)
        )

    def _suspects_messages(self, messages: Sequence[Message], salt: str | None) -> bool:
        texts: list[Any] = []
        data: list[Any] = []
        arguments: list[str] = []
        trusted = self._trusted
        for role, content, calls, reasoning, call_id, name, extra in messages:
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
                    texts += _strings_in([reasoning, [call.name for call in calls]])
            if calls:
                for _, _, sent in calls:
                    arguments += (sent,) if isinstance(sent, str) else _as_texts(sent)
            if extra:
                data.append(self._untrusted(role, extra))
        if arguments:
            texts += arguments
            if self._unescape.changes("".join(arguments)):
                texts += map(self._unescape.apply, arguments)
        if self._finder.in_any(texts):
            return True
        if self.of_images and self.of_images._suspects_messages(
            [message for message in messages if message.role in trusted], salt
        ):
            return True
        if (self._rewrites or self._folding) and self._hides_token(texts):
            return True
        return bool(data) and self._suspects_data(data, salt)

    def mark(self, conversation: Conversation, notes: Notices) -> tuple[Conversation, str]:
        """A marked copy, and the first field that got a mark."""
        salt, sent = conversation.cache_salt, conversation.messages

        def unsafe_ids(start: int, stop: int, _: None) -> tuple[list[str], None]:
            found = (m.tool_call_id for m in sent[start:stop] if m.role not in self._trusted)
            return [i for i in found if i and self._finder.places(i)], None

        ids = {i: plain_id(i) for i in turns.fold("call IDs", sent, self, None, unsafe_ids)[0]}
        if ids:  # Templates compare and slice IDs, which a mark would upset.
            notes.add("call_ids_changed", "Call IDs with control-token text were replaced.")

        def mark(start: int, stop: int, first: int | None) -> tuple[list[Message], int | None]:
            marked = list(sent[start:stop])
            for at, message in enumerate(marked):
                if ids or self._suspects_messages([message], salt):
                    marked[at] = self._mark_message(message, ids)
                    if first is None and marked[at] != message:
                        first = start + at
            return marked, first

        messages, first = turns.fold("mark", sent, (self, ids), None, mark)

        def mark_data() -> tuple[list[Json], Any]:
            tools = [
                self._mark(tool, words=True) if self._suspects_data([tool], salt) else tool
                for tool in conversation.tools
            ]
            return tools, self._mark(conversation.documents, words=True)

        context = self, conversation.tools, conversation.documents
        tools, documents = turns.once("mark tools", context, mark_data)
        where = "tools" if tools != list(conversation.tools) else "documents"
        where = where if first is None else f"messages[{first}]"
        return replace(conversation, messages=messages, tools=tools, documents=documents), where

    def unmark(self, marked: str) -> tuple[str, list[tuple[int, int]]]:
        """The prompt without marks, and the sorted, disjoint ranges to encode as text."""
        pieces = marked.split(MARK)
        deadline.expect(len(pieces) * 10 * _SECONDS_A_CHARACTER)
        text = "".join(pieces)
        ranges: list[tuple[int, int]] = []
        for after, piece in zip(accumulate(map(len, pieces)), pieces[:-1], strict=False):
            spans = list(self._finder.covering(text, after - 1))
            if not spans and not piece and after and self._folding:
                spans = [(after - 1, after)]
            for start, stop in spans:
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
        if guard := self.of_images if role in self._trusted else self:
            role, content, reasoning, name = guard._mark((role, content, reasoning, name))
            calls = tuple(call._replace(name=guard._mark(call.name)) for call in calls)
        calls = tuple(map(self._mark_arguments, calls))
        return Message(role, content, calls, reasoning, call_id, name, extra)

    def _mark_arguments(self, call: ToolCall) -> ToolCall:
        if isinstance(call.arguments, str):
            return call._replace(arguments=self._mark_text(call.arguments, False, [self._unescape]))
        return call._replace(arguments=self._mark(call.arguments))

    def _mark_text(self, text: str, words: bool, rewrites: Sequence[Rewrite]) -> str:
        if len(text) > 10_000:
            deadline.expect(len(text) * _SECONDS_A_CHARACTER)
        places = self._finder.word_places(text) if words else self._finder.places(text)
        if rewrites:
            places |= hidden_places(self._finder, text, rewrites)
        folded = self._folding.places(text) if self._folding else set()
        if not places and not folded:
            return text
        cuts = [0, *(place + 1 for place in sorted([*places | folded, *folded])), len(text)]
        return MARK.join([text[start:stop] for start, stop in pairwise(cuts)])

    def _mark(self, value: Any, words: bool = False) -> Any:
        return map_strings(value, lambda text: self._mark_text(text, words, self._rewrites))

    def _hides_token(self, texts: Collection[str]) -> bool:
        if self._finder.in_any([new for text in texts for new in stages(text, self._rewrites)]):
            return True
        return self._folding is not None and any(map(self._folding.places, texts))

    def _suspects_data(self, data: list[Any], salt: str | None) -> bool:
        """An agent sends the same tools on every turn, so a clean verdict is remembered."""
        try:
            key = hashlib.sha256(orjson.dumps([salt, data])).digest()
        except orjson.JSONEncodeError:
            key = None
        if key in self._clean:
            return False
        words = _strings_in(data)
        if self._finder.in_any_word(words):
            return True
        if (self._rewrites or self._folding) and self._hides_token(words):
            return True
        if len(self._clean) >= _REMEMBERED:
            self._clean.clear()
        if key is not None:
            self._clean.add(key)
        return False

    def _untrusted(self, role: str, extra: Mapping[str, Any]) -> dict[str, Any]:
        if role in self._trusted:
            return {key: extra[key] for key in _UNTRUSTED_KEYS if key in extra}
        return dict(extra)


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A copy with `change` made to every key and every string."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {map_strings(key, change): map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):  # Named tuples are made in their own way.
        return getattr(value, "_make", type(value))([map_strings(item, change) for item in value])
    return value


def _as_texts(arguments: Any) -> Collection[str]:
    """An object becomes one text, which is much quicker to search. No token begins at its end."""
    try:
        return (orjson.dumps(arguments).decode() + "\0",)
    except orjson.JSONEncodeError:
        return _strings_in(arguments)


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
