"""Compares a caller's earlier tokens with its messages, to find where the new ones begin.

The text of those tokens is seldom what the template writes now: the model spelled its calls in its
own way, reasoning has been dropped, the date has changed. So the messages' own words must be there,
and any other difference is only reported.
"""

import bisect
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple, NoReturn

from render_serve.protocol.conversation import Message
from render_serve.protocol.errors import refuse
from render_serve.render import deadline, turns
from render_serve.render.adapt.tool_calls import parse_object
from render_serve.render.adapt.traits import INSTRUCTION_ROLES
from render_serve.render.spans.frames import past_lead
from render_serve.render.spans.layout import Draft, Layout, Reply, Span

PARAM = "prefix_token_ids"

_WORD = re.compile(r"\w+")
_ESCAPES = re.compile(r"(?:\\u[0-9a-fA-F]{4})+|\\.")
_NEXT_PIECE = re.compile(r"\s*\S?")
_LOOKS = 64  # Words that may be parts of others, as where a stop string cut one.
_QUOTED = 40
_SECONDS_PER_CHAR = 1e-7


class Fit(NamedTuple):
    layout: Layout  # Of the earlier tokens.
    message: int | None  # The one in whose reply they end. None if they end between replies,
    resume: int = 0  # and this is then their end's place in the template's text.
    difference: str = ""  # The first one outside the messages' own words.


@dataclass
class Comparison:
    """`kept` is the tokens' text, and `stops` the places in it of their stop tokens."""

    draft: Draft
    layout: Layout
    kept: str
    stops: Sequence[Span]
    as_decoded: Callable[[str], str]  # A tokenizer may normalise text, or swallow spaces.
    _replies: list[Reply] = field(default_factory=list)
    _difference: str = ""

    def __post_init__(self) -> None:
        self._messages = self.draft.chat.messages
        self._bodies: list[Span | None] = [None] * len(self._messages)
        self._others = sorted(
            (body, index)
            for index, body in enumerate(self.layout.bodies)
            if body and self._messages[index].role != "assistant"
        )

    def fit(self) -> Fit:
        """Raises `RenderError` if the tokens are not those of these messages."""
        deadline.expect(len(self.kept) * _SECONDS_PER_CHAR)
        text, kept = self.layout.text, self.kept
        replies: list[Reply | None] = [*self.layout.replies, None]
        at = written = 0  # Places in `kept` and in `text` that correspond.
        for number, reply in enumerate(replies):
            stop = reply.start - reply.lead if reply else len(text)
            if len(kept) - at <= stop - written and text.startswith(kept[at:], written):
                self._copy_bodies(written, written + len(kept) - at, at)
                return self._found(None, written + len(kept) - at)
            at = self._past_stretch(written, stop, at, reply)
            if reply is None:
                return self._found(None, len(text))
            at = self._past_reply(reply, at, replies[number + 1])
            if at == len(kept):
                return self._found(reply.message)
            written = reply.end
        raise AssertionError("the last stretch has no reply")

    def _found(self, message: int | None, resume: int = 0) -> Fit:
        layout = Layout(self.kept, self._bodies, self._replies)
        return Fit(layout, message, resume, self._difference)

    def _within(self, start: int, stop: int) -> Sequence[tuple[Span, int]]:
        low, high = (bisect.bisect_left(self._others, ((at, at), 0)) for at in (start, stop + 1))
        return self._others[low:high]

    def _copy_bodies(self, start: int, stop: int, at: int) -> None:
        for (begin, end), index in self._within(start, stop):
            self._bodies[index] = begin - start + at, end - start + at

    def _past_stretch(self, start: int, stop: int, at: int, reply: Reply | None) -> int:
        """Follows what the template wrote between two replies, to the end of the header."""
        text, kept, frames = self.layout.text, self.kept, self.draft.frames
        stretch, bodies, begin = text[start:stop], self._within(start, stop), at
        if kept.startswith(stretch, at) and (reply or at + len(stretch) == len(kept)):
            self._copy_bodies(start, stop, at)
            return at + len(stretch)
        after, tail = "user", start
        for body, index in bodies:
            if self._messages[index].role in INSTRUCTION_ROLES and not (start or reply is None):
                self._find_instruction(body, index, at)
            elif self._messages[index].role not in INSTRUCTION_ROLES or index:
                at, after, tail = (
                    self._past_body(body, index, at),
                    self._messages[index].role,
                    body[1],
                )
        if tail == start:
            at = max([at, *(found[1] for _, i in bodies if (found := self._bodies[i]))])
            at -= len(self._replies[-1].end_token) if self._replies else 0
        decoded = self.as_decoded(stretch)
        if kept.startswith(decoded, begin):
            end = begin + len(decoded)
        else:
            end = self._past_header(at, after, bodies[-1][1] if bodies else None)
            self._check_count(bodies, start, stretch, kept[begin:end])
            if reply is None:
                end = len(kept) if kept.rstrip().endswith(text[tail:].rstrip()) else end
            self._note_difference(decoded, kept[begin:end])
        lead = "".join(frames.cues["user"].lead).strip()
        if reply is None and kept[end:].strip() not in ("", lead):
            _refuse(f"it goes on after the last message, with {_quote(kept, end)}")
        return end

    def _past_header(self, at: int, after: str, index: int | None) -> int:
        kept, frames = self.kept, self.draft.frames
        headers = frames.cues["tool" if after == "tool" else "user"].headers
        for decoded in (self.as_decoded(header).strip() for header in headers[:1]):
            if (found := kept.find(decoded, at)) >= 0:
                return found + len(decoded) + _space(kept, found + len(decoded), headers[0])
        if (header := frames.header(kept, at, len(kept), after)) is None:
            place = "its start" if index is None else f"messages[{index}]"
            _refuse(f"it has no reply after {place}, but {_quote(kept, at)}")
        return header[1]

    def _find_instruction(self, body: Span, index: int, at: int) -> None:
        """A template may move it, and set the date or the tools beside it."""
        if found := self._find(self.layout.text[slice(*body)], at):
            self._bodies[index] = found
        else:
            self._lacks(index, body, at)

    def _past_body(self, body: Span, index: int, at: int) -> int:
        text = self.layout.text
        following = _NEXT_PIECE.match(text, body[1])
        assert following, "it matches an empty text"
        # With what follows it, or a text that was shortened would pass.
        if (found := self._find(text[body[0] : following.end()], at)) is None:
            self._lacks(index, body, at)
        end = found[0] + len(self.kept[found[0] : found[1] - bool(following[0].strip())].rstrip())
        self._bodies[index] = found[0], end
        return end

    def _find(self, words: str, at: int) -> Span | None:
        if (found := self.kept.find(words, at)) < 0:
            found = self.kept.find(words := self.as_decoded(words).strip(), at)
        return None if found < 0 else (found, found + len(words))

    def _lacks(self, index: int, body: Span, at: int) -> NoReturn:
        role = self._messages[index].role
        _refuse(
            f"where the {role} text of messages[{index}] belongs, it has {self._instead(body, at)}"
        )

    def _instead(self, body: Span, at: int) -> str:
        """Quotes both from near where they part."""
        words = self.layout.text[body[0] : body[1] + _QUOTED]
        start = self.kept.find(words[: min(body[1] - body[0], 12)], at)
        if start < 0:
            return _quote(self.kept, at)
        return _parting(words, self.kept[start : start + len(words)])

    def _check_count(
        self, bodies: Sequence[tuple[Span, int]], start: int, ours: str, theirs: str
    ) -> None:
        """A message that was taken out leaves its opening behind."""
        text, frames = self.layout.text, self.draft.frames
        openings = {frames.user_turn.removeprefix(frames.answer_end).strip()}
        for (begin, _), index in bodies:
            tags = list(frames.tags.finditer(text, max(start, begin - 64), begin))
            if tags and self._messages[index].role == "tool":
                openings.add(text[tags[-1].start() : begin].strip())
        for opening in sorted(filter(None, openings)):
            if theirs.count(opening) > ours.count(opening):
                near = f" near messages[{bodies[0][1]}]" if bodies else ""
                _refuse(f"it has a turn that the messages lack{near}")

    def _note_difference(self, ours: str, theirs: str) -> None:
        if not self._difference and ours.split() != theirs.split():
            self._difference = _parting(ours, theirs)

    def _past_reply(self, reply: Reply, at: int, following: Reply | None) -> int:
        kept, frames = self.kept, self.draft.frames
        after = self._messages[reply.message - 1].role
        start, is_whole = past_lead(kept, at, frames.cues["tool" if after == "tool" else "user"])
        end, token = self._reply_end(reply, start, following)
        ours = self.layout.text[reply.start - reply.lead : reply.end]
        if not (ours.startswith(kept[at:end]) or (reply.doubt and reply.is_scattered)):
            message = self._messages[reply.message]
            if (word := missing_word(message, kept[at:end])) is not None:
                lack = f"{word[:_QUOTED]!r} of messages[{reply.message}]"
                _refuse(f"the reply that it holds lacks {lack}, and reads {_quote(kept, start)}")
        doubt = "" if is_whole else reply.doubt
        self._replies.append(Reply(reply.message, start, end, token, doubt, start - at))
        if reply.end_token not in ("", token) and kept.startswith(reply.end_token, end):
            end += len(reply.end_token)  # The model stopped on another one.
        return end

    def _reply_end(self, reply: Reply, start: int, following: Reply | None) -> tuple[int, str]:
        """At the first stop token, unless the next turn begins before that."""
        text, kept, frames = self.layout.text, self.kept, self.draft.frames
        stop = bisect.bisect_left(self.stops, (start, 0))
        begin, end = self.stops[stop] if stop < len(self.stops) else (len(kept), len(kept))
        token, limit = kept[begin:end], following.start - following.lead if following else len(text)
        bodies = self._within(reply.end, limit)
        opening = text[reply.end - len(reply.end_token) : bodies[0][0][0] if bodies else limit]
        for turn, closer in ((opening, reply.end_token), (frames.user_turn, frames.answer_end)):
            if turn.strip() != closer and (found := kept.find(turn, start, end)) >= 0:
                end, token = found + len(closer), closer
        if not token and end == len(kept):  # The vocabulary may spell it with several tokens.
            token = max((each for each in frames.ends if kept.endswith(each)), key=len, default="")
        return end, token


def missing_word(message: Message, sampled: str) -> str | None:
    """A word of the message that the model did not write. A client may leave out its reasoning."""
    plain = _ESCAPES.sub(_unescape, sampled)
    known, looks = {*_WORD.findall(sampled), *_WORD.findall(plain)}, _LOOKS
    for text in _texts(message):
        for word, _ in groupby(_WORD.findall(text)):
            if word not in known:
                if (looks := looks - 1) < 0 or (word not in sampled and word not in plain):
                    return str(word)
                known.add(word)
    return None


def _unescape(match: re.Match[str]) -> str:
    if not match[0].startswith("\\u") or len(match[0]) == 2:
        return " "
    return bytes.fromhex(match[0].replace("\\u", "")).decode("utf-16-be", "replace")


def _texts(message: Message) -> Iterator[str]:
    """Numbers and flags are left out, since a parser respells them."""
    waiting: list[Any] = [message.content]
    for call in message.tool_calls:
        arguments = parse_object(call.arguments)
        waiting += [call.name, arguments]
    while waiting:
        value = waiting.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, dict):
            waiting += [*value, *value.values()]
        elif type(value) in (list, tuple):
            waiting += value


def _space(kept: str, at: int, header: str) -> int:
    """The length of the header's last space, if the tokenizer kept that."""
    space = header[len(header.rstrip()) :]
    return len(space) if kept.startswith(space, at) else 0


def _parting(ours: str, theirs: str) -> str:
    at = max(turns.shared(ours, theirs) - _QUOTED // 3, 0)
    return f"{_quote(theirs, at)} in place of {_quote(ours, at)}"


def _quote(text: str, at: int) -> str:
    return repr(text[at : at + _QUOTED]) if at < len(text) else "nothing"


def _refuse(why: str) -> NoReturn:
    refuse(PARAM, f"does not fit the messages: {why}")
