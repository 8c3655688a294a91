"""Finds each message, and each of the assistant's replies, in a prompt's text."""

import bisect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from render_serve.protocol.conversation import Conversation, Message
from render_serve.render import deadline
from render_serve.render.adapt.traits import INSTRUCTION_ROLES
from render_serve.render.encoding.stages import Ranges, overlaps
from render_serve.render.spans.frames import Frames, past_lead
from render_serve.render.spans.marks import Shown, find_messages

Span: TypeAlias = tuple[int, int]

_SECONDS_PER_MESSAGE = 4e-5
_OTHER_HEADER = "the template opens it in history otherwise than when the model wrote it"
_NO_REASONING = "the template drops its reasoning"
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
        self._replies: list[Reply] = []

    def replies(self, first: int) -> list[Reply]:
        at, after = 0, "user"
        splits = "parallel_calls_split" in self.draft.changes
        for index, message in enumerate(self._messages[first:], first):
            if message.role == "assistant":
                self._add(index, at, after)
                if splits and len(message.tool_calls) > 1:
                    self._add_later_calls(index)
                if self._replies:  # A header may begin with the end token before it.
                    at = max(at, self._replies[-1].end - len(self._replies[-1].end_token))
            elif (body := self.shown[index].body) and not self._has_moved(index):
                at = max(at, body[1])
            after = message.role
        return self._replies

    def _has_moved(self, index: int) -> bool:
        """Mistral's templates, for one, show the system's text in the last user turn."""
        following = self._messages[index + 1 : index + 2]
        return self._messages[index].role in INSTRUCTION_ROLES and (
            index == 0 or any(message.role != "assistant" for message in following)
        )

    def _limit(self, at: int) -> int:
        """Where the next text that is not the assistant's starts."""
        following = bisect.bisect_right(self._others, (at, at))
        return self._others[following][0] if following < len(self._others) else len(self.draft.text)

    def _add(self, index: int, at: int, after: str) -> None:
        message, (body, thought), text = self._messages[index], self.shown[index], self.draft.text
        own = [*(body or ()), *([] if thought is None else [thought])]
        if (
            index
            and not self._replies
            and own
            and self._messages[index - 1].role in INSTRUCTION_ROLES
        ):
            at = max([at, *(end for _, end in self._others if end <= min(own))])
        last = self._replies[-1] if self._replies else None
        if last and own and after == "assistant" and last.start <= min(own) < last.end:
            self._replies[-1] = last._replace(end=min(own), end_token="")
            reply = self._ending(index, min(own), max(own), self._limit(at))
            self._replies.append(reply._replace(doubt=_MERGED))
            return
        limit = self._limit(at)
        inside = [place for place in own if at <= place <= limit]
        header = self.draft.frames.header(text, at, min(inside, default=limit), after)
        if header is None and not inside:
            return
        opened = header[1] if header else max(at, last.end if last else 0)
        start, is_whole = past_lead(text, opened, header[2]) if header else (min(inside), False)
        start = min([start, *inside])  # The text itself may begin as the lead does.
        doubt = "" if is_whole else _OTHER_HEADER
        if thought is None and (message.reasoning or "").strip() and not self._is_open(index):
            doubt = _NO_REASONING
        if len(inside) < len(own):
            doubt = _TEXT_ELSEWHERE
        if message.tool_calls and body and "text_split_from_calls" in self.draft.changes:
            said = self._ending(index, start, body[1], limit, message._replace(tool_calls=()))
            at = said.end - len(said.end_token)
            if again := self.draft.frames.header(text, at, limit, "assistant"):
                self._replies.append(said._replace(doubt=_SEVERAL_TURNS, lead=start - opened))
                opened = start = again[1]
                doubt = _SEVERAL_TURNS
        reply = self._ending(index, start, max([start, *inside]), limit)
        self._replies.append(reply._replace(doubt=doubt, lead=start - opened))

    def _add_later_calls(self, index: int) -> None:
        """Each call has become a turn of its own, after the result of the one before it."""
        text, frames = self.draft.text, self.draft.frames
        for _ in self._messages[index].tool_calls[1:] if self._replies else ():
            last = self._replies[-1]
            at = last.end - len(last.end_token)
            header = frames.header(text, at, self._limit(at), "assistant")
            following = bisect.bisect_left(self._others, (last.end, 0))
            if following < len(self._others) and not (header and header[0] < last.end + 2):
                at = self._others[following][1]
                header = frames.header(text, at, self._limit(at), "tool")
            if header is None or last.message != index:
                return
            self._replies[-1] = last._replace(doubt=_SEVERAL_TURNS)
            reply = self._ending(index, header[1], header[1], self._limit(at))
            self._replies.append(reply._replace(doubt=_SEVERAL_TURNS))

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
            at = max(at, text.find(frames.think_close, at, limit))
        # Without an end token, the next reply's would be taken for its own.
        if frames.answer_end in frames.openers and (
            following := frames.header(text, at, limit, "assistant")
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
        while (at := self.draft.text.find(token, at, limit)) >= 0:
            if not overlaps(self.draft.literal, at, at + len(token)):
                return at
            at += len(token)
        return limit

    def _before_header(self, at: int, limit: int) -> int:
        text = self.draft.text
        if limit == len(text) or text.startswith(
            tuple(self.draft.frames.cues["user"].headers), limit
        ):
            return limit
        tags = list(self.draft.frames.tags.finditer(text, max(at, limit - 128), limit))
        return tags[-1].start() if tags else limit
