"""Finds each message, and each of the assistant's replies, in a prompt's text."""

import bisect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from render_serve.protocol.conversation import Conversation, Message
from render_serve.render import deadline
from render_serve.render.adapt.images import IMAGE_MOVED, is_image
from render_serve.render.adapt.traits import INSTRUCTION_ROLES, texts_of
from render_serve.render.encoding.stages import Ranges, overlaps
from render_serve.render.spans.frames import Cue, Frames, Search, past_lead
from render_serve.render.spans.marks import Shown, Span, find_messages

_SECONDS_PER_MESSAGE = 4e-5
_CALL_OPENING_CHARS = 256
_OTHER_HEADER = "the template opens it in history otherwise than when the model wrote it"
_NO_REASONING = "the template drops its reasoning"
_NO_TEXT = "the template drops some of its text"
_NO_CALL = "the template drops one of its calls"
_OTHER_END = "its end token in the prompt is not one that the model stops on"
_SEVERAL_TURNS = "the template makes several turns of it"
_MERGED = "the template joins it to the turn before it"
_TEXT_ELSEWHERE = "the template shows its text outside its turn"


class Reply(NamedTuple):
    """What the model would have sampled in one turn. A template may make several of a message."""

    message: int
    start: int
    end: int  # After its end token, if it has one.
    end_token: str = ""  # Empty if the prompt shows none.
    doubt: str = ""  # Why it may not be what the model sampled after the text before it.
    lead: int = 0  # Characters before `start` that only the prompt's last header is sure to have.

    @property
    def is_scattered(self) -> bool:
        return self.doubt in (_SEVERAL_TURNS, _TEXT_ELSEWHERE)

    @property
    def is_merged(self) -> bool:
        return self.doubt == _MERGED


class Layout(NamedTuple):
    """Places are characters of `text`, which holds no `SEAM`."""

    text: str
    bodies: Sequence[Span | None]  # Each message's own text. None where it is not shown.
    replies: Sequence[Reply]  # In the order of the text.


class Draft(NamedTuple):
    """A conversation's prompt, with no `SEAM`, and what is known of how it was written."""

    chat: Conversation
    text: str
    literal: Ranges  # Control-token text that is no token.
    seams: Sequence[int]  # Where it had them.
    changes: Collection[str]  # The codes of its warnings.
    frames: Frames
    write: Callable[[Conversation], str]
    with_messages: Callable[[Sequence[Message]], "Draft"]
    images: Sequence[Span] = ()  # In the order of the messages.


def lay_out(draft: Draft, first: int = 0) -> Layout:
    """Only the messages from `first` on are looked for. Raises `RenderError` if none can be."""
    deadline.expect((len(draft.chat.messages) - first) * _SECONDS_PER_MESSAGE)
    shown = find_messages(draft.chat, draft.text, draft.write, first)
    replies = _Scan(draft, shown).replies(first)
    return Layout(draft.text, [each.body for each in shown], replies)


@dataclass
class _Scan:
    """Looks for headers and end tokens only between the texts, so no text can pass for one."""

    draft: Draft
    shown: Sequence[Shown]

    def __post_init__(self) -> None:
        self._messages = self.draft.chat.messages
        pairs = zip(self._messages, self.shown, strict=True)
        self._others = sorted(s.body for m, s in pairs if s.body and m.role != "assistant")
        self._images: dict[int, int] = {}  # Where the last one of each message ends.
        if self.draft.images:
            owners = [at for at, m in enumerate(self._messages) for p in texts_of(m) if is_image(p)]
            self._images = {at: end for at, (_, end) in zip(owners, self.draft.images, strict=True)}
        starts = [each.body[0] if each.body else len(self.draft.text) for each in self.shown]
        # Where the first text of each message or a later one starts.
        self._earliest = [*accumulate(reversed(starts), min, initial=len(self.draft.text))][::-1]
        self._replies: list[Reply] = []
        self._search = Search(self.draft.text)

    def replies(self, first: int) -> list[Reply]:
        at, after, images_end = 0, "user", -1
        for index, message in enumerate(self._messages[first:], first):
            if message.role == "assistant":
                count = len(self._replies)
                self._add(index, at, after)
                if len(self._replies) > count:
                    self._add_later_calls(index)
                    self._add_stray_text(index)
                    self._doubt_losses(index, count)
                if self._replies:  # A header may begin with the end token before it.
                    at = max(at, self._replies[-1].end - len(self._replies[-1].end_token))
            elif (body := self.shown[index].body) and not self._has_moved(index):
                at = max(at, body[1])
            after = message.role
            at = max(at, images_end := max(images_end, self._images.get(index, -1)))
            if at == images_end and IMAGE_MOVED in self.draft.changes:
                after = "user"
        return self._replies

    def _has_moved(self, index: int) -> bool:
        """Mistral's templates, for one, show the system's text in the last user turn."""
        if self._messages[index].role not in INSTRUCTION_ROLES:
            return False
        body, later = self.shown[index].body, self._earliest[index + 1]
        return body is not None and later < body[0]

    def _limit(self, at: int) -> int:
        """Where the next text that is not the assistant's starts."""
        following = bisect.bisect_right(self._others, (at, at))
        return self._others[following][0] if following < len(self._others) else len(self.draft.text)

    def _add(self, index: int, at: int, after: str) -> None:
        message, (body, thought, _) = self._messages[index], self.shown[index]
        own = [*(body or ()), *([] if thought is None else [thought])]
        last = self._replies[-1] if self._replies else None
        if last and own and after == "assistant" and last.start <= min(own) < last.end:
            self._replies[-1] = last._replace(end=min(own), end_token="")
            reply = self._ending(index, min(own), max(own), self._limit(at))
            self._replies.append(reply._replace(doubt=_MERGED))
            return
        limit = self._limit(at)
        inside = [place for place in own if at <= place <= limit]
        if (opening := self._opening(index, at, limit, inside, after)) is None:
            return
        opened, start, is_whole = opening
        doubt = "" if is_whole else _OTHER_HEADER
        if len(inside) < len(own):
            doubt = _TEXT_ELSEWHERE
        reply = self._ending(index, start, max([start, *inside]), limit)
        reply = reply._replace(doubt=doubt, lead=start - opened)
        has_both = message.tool_calls and body and body[0] in inside
        self._replies += self._turns(reply, body, limit) if body and has_both else [reply]

    def _turns(self, reply: Reply, body: Span, limit: int) -> list[Reply]:
        """An end token may stand between a message's text and its calls, in either order."""
        text, frames, index = self.draft.text, self.draft.frames, reply.message
        message = self._messages[index]
        named = text.find(message.tool_calls[0].name, reply.start, body[0])
        if named >= 0 and self._find(frames.call_end, named, body[0]) < body[0]:
            called = self._ending(index, reply.start, named, body[0])
            return [called._replace(doubt=_TEXT_ELSEWHERE, lead=reply.lead)]
        said = self._ending(index, reply.start, body[1], limit, message._replace(tool_calls=()))
        is_split = "text_split_from_calls" in self.draft.changes
        if not (is_split or said.end_token == frames.call_end):
            return [reply]  # Harmony's model goes on to its call after the text's end token.
        named = text.find(message.tool_calls[0].name, body[1], limit)
        if named < said.end and not is_split:
            return [reply]
        header = frames.header(self._search, said.end - len(said.end_token), limit, "assistant")
        if header is None and named < said.end:
            return [reply]
        start = header[1] if header and (is_split or header[1] <= named) else said.end
        turns = said._replace(lead=reply.lead), self._ending(index, start, start, limit)
        return [turn._replace(doubt=_SEVERAL_TURNS) for turn in turns]

    def _opening(
        self, index: int, at: int, limit: int, inside: Sequence[int], after: str
    ) -> tuple[int, int, bool] | None:
        """Where a reply's header ends, where the model takes over, and whether that is as usual."""
        text, frames, calls = self.draft.text, self.draft.frames, self._messages[index].tool_calls
        header = frames.header(self._search, at, min(inside, default=limit), after)
        if calls and not (header and after == "tool" and header[2] is frames.cues["tool"]):
            # Some templates write no header before a later call. Any that follows it is another's.
            stop = header[0] if header else min([limit, *inside])
            named = text.find(calls[0].name, at, min(stop, at + _CALL_OPENING_CHARS)) if at else -1
            if named >= 0 and not (header and self._find(frames.call_end, named, stop) == stop):
                start = self._past_result(at, frames.cues["tool"])
                return start, start, False
        if header is None:
            opened = max(at, self._replies[-1].end if self._replies else 0)
            if (thought := self.shown[index].thought) in inside:  # That place is at its end.
                begun = text.find(frames.think_open, opened, thought)
                inside = [*inside, max(begun, opened)]
            return (opened, min(inside), False) if inside else None
        _, opened, cue = header
        start, is_whole = past_lead(text, opened, cue)
        if not is_whole:
            if start == opened and text.startswith(frames.think_close, start):
                start += len(frames.think_close)  # All that is left of the dropped reasoning.
            start = min([start, *inside])  # The text itself may begin as the lead does.
        if (final := frames.final_opening) and self.shown[index].thought is None:
            first_tag = frames.tags.match(final)
            is_whole &= text.startswith(first_tag[0] if first_tag else final, start)
        return opened, start, is_whole

    def _past_result(self, at: int, cue: Cue) -> int:
        text, tags = self.draft.text, self.draft.frames.tags
        if self._replies and at < self._replies[-1].end:
            at = self._replies[-1].end
        elif cue.headers and (closer := tags.search(cue.headers[0])):
            at += closer.end() * text.startswith(cue.headers[0][: closer.end()], at)
        return at + text.startswith("\n", at)

    def _add_later_calls(self, index: int) -> None:
        """Each call may be a turn of its own, at once or after the result of the one before it."""
        text, frames = self.draft.text, self.draft.frames
        splits = "parallel_calls_split" in self.draft.changes
        for call in self._messages[index].tool_calls[1:]:
            last = self._replies[-1]
            at = last.end - len(last.end_token)
            header = frames.header(self._search, at, self._limit(at), "assistant")
            if not (header and header[0] < last.end + 2):
                following = bisect.bisect_left(self._others, (last.end, 0))
                if not splits or following == len(self._others):
                    return
                at = self._others[following][1]
                header = frames.header(self._search, at, self._limit(at), "tool")
            elif not splits and self._roles_after(index) == ["assistant"]:
                return
            if header is None:
                return
            start = past_lead(text, header[1], header[2])[0]
            reply = self._ending(index, start, start, self._limit(at))
            if text.find(call.name, reply.start, reply.end) < 0:
                return
            self._replies[-1] = last._replace(doubt=_SEVERAL_TURNS)
            self._replies.append(reply._replace(doubt=_SEVERAL_TURNS, lead=start - header[1]))

    def _add_stray_text(self, index: int) -> None:
        """Gemma 4's template, for one, shows the text beside a call after the call's result."""
        body, message = self.shown[index].body, self._messages[index]
        if body and message.tool_calls and self._replies[-1].end <= body[0] < body[1]:
            closer = self.draft.frames.answer_end
            token = closer if self.draft.text.startswith(closer, body[1]) else ""
            self._replies.append(
                Reply(index, body[0], body[1] + len(token), token, _TEXT_ELSEWHERE)
            )

    def _doubt_losses(self, index: int, first: int) -> None:
        """For the replies from `first` on, which are this message's."""
        message, shown, frames = self._messages[index], self.shown[index], self.draft.frames
        reply, text = self._replies[first], self.draft.text
        if reply.is_scattered or reply.is_merged or self._is_open(index):
            return
        doubt, at = reply.doubt, reply.start
        if not frames.ends.isdisjoint(frames.stops) and reply.end_token not in ("", *frames.stops):
            doubt = doubt or _OTHER_END
        if shown.thought is None and (message.reasoning or "").strip():
            doubt = _NO_REASONING
        if shown.lacks_text and any(map(str.strip, texts_of(message))):
            doubt = _NO_TEXT
        for call in message.tool_calls:
            if not (at := text.find(call.name, at, reply.end) + 1):
                doubt = _NO_CALL
                break
        self._replies[first] = reply._replace(doubt=doubt)

    def _roles_after(self, index: int) -> list[str]:
        """That of the next message, if there is one."""
        return [message.role for message in self._messages[index + 1 : index + 2]]

    def _is_open(self, index: int) -> bool:
        return self.draft.chat.continue_final_message and index == len(self._messages) - 1

    def _ending(
        self, index: int, start: int, at: int, limit: int, message: Message | None = None
    ) -> Reply:
        """The reply from `start`, which reaches at least to `at`."""
        text, frames, message = self.draft.text, self.draft.frames, message or self._messages[index]
        if self._is_open(index):
            return Reply(index, start, len(text))
        usual = [frames.call_end] if message.tool_calls else [frames.answer_end, frames.final_end]
        body = self.shown[index].body
        if body is None and self.shown[index].thought is not None and not message.tool_calls:
            at = max(at, self._search.find(frames.think_close, at, limit))
        # Without an end token, the next reply's would be taken for its own.
        if frames.answer_end in frames.openers and (
            following := frames.header(self._search, at, limit, "assistant")
        ):
            limit = following[0]
        for tokens in (usual, frames.ends):
            found = [(self._find(token, at, limit), token) for token in tokens if token]
            place, token = min(found, default=(limit, ""))
            if place < limit:
                return Reply(index, start, place + len(token), token)
        if body and body[1] == at and not message.tool_calls:
            return Reply(index, start, at)
        end = text.rfind(frames.user_turn, at, limit) if frames.user_turn else -1
        return Reply(index, start, end if end >= 0 else self._before_header(at, limit))

    def _find(self, token: str, at: int, limit: int) -> int:
        """`limit` if it is not there."""
        while token and (at := self._search.find(token, at, limit)) >= 0:
            if not overlaps(self.draft.literal, at, at + len(token)):
                return at
            at += len(token)
        return limit

    def _before_header(self, at: int, limit: int) -> int:
        """The end of a reply that has no end token."""
        text, frames = self.draft.text, self.draft.frames
        if limit == len(text) or text.startswith(tuple(frames.cues["user"].headers), limit):
            return limit
        opener = frames.tags.search(frames.user_turn, len(frames.answer_end))
        if opener and (end := self._find(opener[0], at, limit)) < limit:
            return end
        tags = list(frames.tags.finditer(text, max(at, limit - 128), limit))
        return tags[-1].start() if tags else limit
