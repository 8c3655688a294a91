"""Compares a caller's earlier tokens with its messages, to find where the new ones begin.

The text of those tokens is seldom what the template writes now: the model spelled its calls in its
own way, reasoning has been dropped, the date has changed. So each message's own text must be there,
whole and in its place, and no other message may be. Any other difference is only reported.

A stretch is what the template writes between two replies.
"""

import bisect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple

from render_serve.protocol.conversation import Message
from render_serve.render import deadline, turns
from render_serve.render.adapt.images import IMAGE_MOVED
from render_serve.render.adapt.samples import ASK, SYSTEM
from render_serve.render.adapt.traits import INSTRUCTION_ROLES
from render_serve.render.spans.frames import Cue, past_lead
from render_serve.render.spans.layout import Draft, Layout, Reply
from render_serve.render.spans.marks import Span
from render_serve.render.spans.words import WORD, all_said, missing_word
from render_serve.render.templates.template import attempt

_SWITCH = re.compile(r"/no_?think|/think")  # Templates add one to a text, as the settings ask.
_NEAR = 80  # Characters beside a text in which to look for its frame.
_LOOKS = 4096  # Places where a text may stand as a part of another.
_QUOTED = 40
_SECONDS_PER_CHAR = 1e-7


class Misfit(Exception):
    def __init__(self, why: str, reached: int = 0) -> None:
        """`reached` is how much of the tokens' text did fit."""
        super().__init__(why)
        self.reached = reached


class Fit(NamedTuple):
    layout: Layout  # Of the earlier tokens.
    reply: Reply | None  # The template's form of the one that they end in. None if in a stretch,
    resume: int  # and this is then their end's place in the template's text.
    difference: str  # The first one outside the messages' own texts.


@dataclass
class Comparison:
    """`kept` is the tokens' text, and `stops` the places in it of their stop tokens."""

    draft: Draft
    layout: Layout
    messages: Sequence[Message]  # The caller's. The draft may have stand-ins for some.
    kept: str
    stops: Sequence[Span]
    as_decoded: Callable[[str], str]  # A tokenizer may normalise text, or swallow spaces.
    runs_on: bool = False  # Replies may go on past a stop token, as they do with `ignore_eos`.

    def __post_init__(self) -> None:
        self._bodies: list[Span | None] = [None] * len(self.messages)
        self._replies: list[Reply] = []
        self._difference = ""
        self._decoded = cache(self.as_decoded)  # For the frames, which every turn has.
        self._others = sorted(
            (body, index)
            for index, body in enumerate(self.layout.bodies)
            if body and self.messages[index].role != "assistant"
        )
        roles = (message.role in INSTRUCTION_ROLES for message in self.messages)
        self._leading = next((at for at, leads in enumerate(roles) if not leads), 0)

    def fit(self) -> Fit:
        """Raises `Misfit` if the tokens are not those of these messages."""
        deadline.expect(len(self.kept) * _SECONDS_PER_CHAR)
        text, kept = self.layout.text, self.kept
        at = written = 0  # Places in `kept` and in `text` that correspond.
        for reply in [*self.layout.replies, None]:
            stop = reply.start - reply.lead if reply else len(text)
            if len(kept) - at <= stop - written and text.startswith(kept[at:], written):
                self._copy_bodies(written, written + len(kept) - at, at)
                return self._found(None, written + len(kept) - at)
            if reply and kept.startswith(text[written:stop], at):
                self._copy_bodies(written, stop, at)
                at += stop - written
            else:
                at = self._past_stretch(written, stop, at, reply)
            if reply is None:
                break
            at, written = self._past_reply(reply, at, written), reply.end
            if at == len(kept):
                return self._found(reply, reply.end)
        return self._found(None, len(text))

    def _found(self, reply: Reply | None, resume: int) -> Fit:
        return Fit(Layout(self.kept, self._bodies, self._replies), reply, resume, self._difference)

    def _within(self, start: int, stop: int) -> Sequence[tuple[Span, int]]:
        low, high = (bisect.bisect_left(self._others, ((at, at), 0)) for at in (start, stop + 1))
        return self._others[low:high]

    def _copy_bodies(self, start: int, stop: int, at: int) -> None:
        for (begin, end), index in self._within(start, stop):
            self._bodies[index] = self._bodies[index] or (begin - start + at, end - start + at)

    def _past_stretch(self, start: int, stop: int, begin: int, reply: Reply | None) -> int:
        """Follows one that the tokens hold in another form, to the end of the header."""
        kept, bodies = self.kept, self._within(start, stop)
        if not start:
            self._check_instructions()
        at, after = begin, None
        for body, index in bodies:
            if index >= self._leading:
                at, after = self._past_body(index, body, at), index
        past_images = self._past_images(bodies[-1][0][1] if bodies else start, stop, at)
        if past_images > at:
            at, after = past_images, None if IMAGE_MOVED in self.draft.changes else after
        ours = self.as_decoded(self.layout.text[start:stop])
        if kept.startswith(ours, begin):
            end = begin + len(ours)
        elif not reply and _bare(ours) == _bare(kept[begin:]):
            end = len(kept)
        else:
            if after is None and self._replies:  # A header may begin with an end token.
                at -= len(self._replies[-1].end_token)
            end = max(self._past_header(at, after), begin)
            near = bodies[0][1] if bodies else reply.message if reply else len(self.messages) - 1
            self._compare_frames((start, stop), ours, (begin, end), near)
        if not reply and self._past_lead(end, after)[0] < len(kept.rstrip()):
            raise Misfit(f"it goes on after the last message, with {_quote(kept, end)}", end)
        return end

    def _past_images(self, start: int, stop: int, at: int) -> int:
        """Those after a stretch's last text may have a turn of their own."""
        images = self.draft.images
        low, high = (bisect.bisect_left(images, (place, 0)) for place in (start, stop))
        for begin, end in images[low:high]:
            shown = self.layout.text[begin:end].strip()
            at = found + len(shown) if (found := self.kept.find(shown, at)) >= 0 else at
        return at

    def _check_instructions(self) -> None:
        """A template may move the leading ones, and set the date or the tools beside them."""
        at = 0
        for index, body in enumerate(self.layout.bodies[: self._leading]):
            if body and not (self.layout.replies and body[0] > self.layout.replies[0].start):
                at = self._past_body(index, body, at)
        if not any(message.content for message in self.messages[: self._leading]):
            before, shown, _ = self._sample(SYSTEM, ASK).partition(str(SYSTEM.content))
            ours = self.as_decoded(self.layout.text[: len(before) + _NEAR])
            before = self.as_decoded(before).rstrip()
            if shown and self.kept.startswith(before):
                word = WORD.match(self.kept[len(before) : len(before) + _NEAR].lstrip())
                if word and not (
                    _bare(ours).startswith(_bare(before) + word[0])
                    or _after(self.kept, len(before)).startswith(self._questions[:1])
                ):
                    text = _quote(self.kept, len(before))
                    raise Misfit(f"before messages[0] it has a system text that they lack: {text}")

    def _past_body(self, index: int, body: Span, at: int) -> int:
        text, kept = self.layout.text, self.kept
        if body[0] == body[1]:
            return at
        pieces = _before(text, body[0]), text[body[0] : body[1]], _after(text, body[1])
        for spell in (str, self.as_decoded):
            before, spelling, after = (spell(piece).strip() for piece in pieces)
            end = at
            for _ in range(_LOOKS):
                if (start := kept.find(spelling, end)) < 0:
                    break
                end = start + len(spelling)
                if self._is_whole(index, (start, end), before, after):
                    self._bodies[index] = start, end
                    return end
        place = f"the {self.messages[index].role} text of messages[{index}]"
        raise Misfit(f"where {place} belongs, it has {self._instead(body, at)}", at)

    def _is_whole(self, index: int, found: Span, before: str, after: str) -> bool:
        """Whether the tokens have a frame on both sides of it, and not more of a longer text."""
        left, right, tags = _before(self.kept, found[0]), _after(self.kept, found[1]), self._tags
        if not (left.endswith((self._piece(before, -1), *tags)) or self._follows_instruction(left)):
            return False
        ends = (self._piece(after, 0), self._piece(self._asked, 0), *tags)
        if not right or right.startswith(tuple(filter(None, ends))) or _SWITCH.match(right):
            return True
        return index < self._leading and right.startswith(self._questions)

    def _piece(self, text: str, which: int) -> str:
        pieces = re.findall(rf"{self.draft.frames.tags.pattern}|\w+|\S", text)
        return str(pieces[which]) if pieces else ""

    def _follows_instruction(self, left: str) -> bool:
        body = self.layout.bodies[self._leading - 1] if self._leading else None
        return body is not None and left.endswith(_before(self.layout.text, body[1])[-8:])

    @cached_property
    def _questions(self) -> tuple[str, ...]:
        text = self.layout.text
        asked = (body for body, index in self._others if self.messages[index].role == "user")
        return tuple(text[start : min(end, start + 8)] for start, end in asked if start < end)

    @cached_property
    def _asked(self) -> str:
        """What follows a last question, which history may not show."""
        return self._sample(ASK).partition(str(ASK.content))[2]

    @cached_property
    def _tags(self) -> tuple[str, ...]:
        """Those that bound a message."""
        frames = self.draft.frames
        headers = [header for cue in frames.cues.values() for header in cue.headers]
        tags = frames.tags.findall(" ".join([*headers, frames.user_turn, *frames.ends]))
        return (*tags, *(self.as_decoded(tag).strip() for tag in tags))

    @cached_property
    def _words(self) -> set[str]:
        return set(WORD.findall(self.as_decoded(self.layout.text + " " + self._asked)))

    def _sample(self, *messages: Message) -> str:
        ending = {"add_generation_prompt": True, "continue_final_message": False}
        chat = replace(self.draft.chat, messages=messages, **ending)  # type: ignore[arg-type]
        return attempt(self.draft.write, chat) or ""

    def _instead(self, body: Span, at: int) -> str:
        """Quotes both from near where they part."""
        words = self.layout.text[body[0] : body[1] + _QUOTED]
        start = self.kept.find(words[: min(body[1] - body[0], 12)], at)
        if start < 0 or self.kept.startswith(words, start):
            return _quote(self.kept, max(start - _QUOTED // 2, at))
        return _parting(words, self.kept[start : start + len(words)])

    def _cue(self, after: int | None) -> Cue:
        is_result = after is not None and self.messages[after].role == "tool"
        return self.draft.frames.cues["tool" if is_result else "user"]

    def _past_lead(self, at: int, after: int | None) -> tuple[int, bool]:
        end, is_whole = past_lead(self.kept, at, cue := self._cue(after))
        if not is_whole and self.kept.startswith(lead := self._decoded("".join(cue.lead)), at):
            return at + len(lead), True
        return end, is_whole

    def _past_header(self, at: int, after: int | None) -> int:
        kept, role = self.kept, "user" if after is None else self.messages[after].role
        for header in self._cue(after).headers[:1]:
            decoded = self._decoded(header).strip()
            if (found := kept.find(decoded, at, at + len(decoded) + _NEAR)) >= 0:
                space = header[len(header.rstrip()) :]  # Unless the tokenizer swallowed it.
                end = found + len(decoded)
                return end + (len(space) if kept.startswith(space, end) else 0)
        if (found_header := self.draft.frames.header(kept, at, len(kept), role)) is None:
            place = "its start" if after is None else f"messages[{after}]"
            raise Misfit(f"it has no reply after {place}, but {_quote(kept, at)}", at)
        return found_header[1]

    def _openings(self, start: int, stop: int) -> set[str]:
        """What opens a user's turn, and the results in this stretch. Without their spaces."""
        text, frames = self.layout.text, self.draft.frames
        befores = {frames.user_turn.removeprefix(frames.answer_end)}
        for (begin, _), index in self._within(start, stop):
            if self.messages[index].role == "tool":
                befores.add(text[max(start, begin - _NEAR) : begin])
        last_tags = (list(frames.tags.finditer(before))[-1:] for before in befores)
        return {_bare(tag.string[tag.start() :]) for tags in last_tags for tag in tags}

    def _compare_frames(self, stretch: Span, ours: str, found: Span, near: int) -> None:
        """A message that was taken out leaves its opening behind, or its words."""
        theirs = self.kept[slice(*found)]
        if (bare_ours := _bare(ours)) == (bare_theirs := _bare(theirs)):
            return
        has_more = any(bare_theirs.count(o) > bare_ours.count(o) for o in self._openings(*stretch))
        # The first stretch has the date and the settings, so its words may change.
        if stretch[0] or not self.messages[self._leading].content:
            words = WORD.findall(_SWITCH.sub(" ", self.draft.frames.tags.sub(" ", theirs)))
            has_more |= any(word not in self._words and not word.isdigit() for word in words)
        if has_more:
            raise _extra_turn(near, _parting(ours, theirs), found[0])
        self._difference = self._difference or _parting(ours, theirs)

    def _past_reply(self, reply: Reply, at: int, written: int) -> int:
        """`written` is where the stretch before it starts."""
        kept, index = self.kept, reply.message
        start, is_whole = self._past_lead(at, index - 1 if index else None)
        ours, message = self.layout.text[reply.start - reply.lead : reply.end], self.messages[index]
        text, replies = self.layout.text, self.layout.replies
        later = bisect.bisect_right(replies, reply.start, key=lambda each: each.start)
        limit = replies[later].start - replies[later].lead if later < len(replies) else len(text)
        # Without a stop token, only what follows it shows that the model wrote no more.
        following = "" if reply.end_token in self.draft.frames.stops else text[reply.end : limit]
        if (reply.end_token or reply.end < len(text)) and kept.startswith(ours + following, at):
            end, token = at + len(ours), reply.end_token
        else:
            end, token = self._reply_end(reply, start, limit)
        if self.runs_on:
            end, token = self._run_on(reply, (start, end), limit) or (end, token)
        theirs = kept[at:end]
        if message is not self.draft.chat.messages[index] or not ours.startswith(theirs):
            usual = _bare("".join([*self._cue(None).headers[:1], ours]))
            openings = [o for o in self._openings(written, reply.start) if o not in usual]
            if self._has_turn(message, kept[start:end], openings, not reply.is_merged):
                raise _extra_turn(index, _quote(kept, at), at)
            if reply.is_scattered and end == len(kept):  # Its other parts would be written again.
                raise Misfit(
                    f"its reply is not that of messages[{index}]: {_parting(ours, theirs)}"
                )
            said = Message("assistant", ours) if reply.is_scattered else message
            if word := missing_word(said, theirs, self.draft.frames.tags):
                lack = f"{word[:_QUOTED]!r} of messages[{index}], and reads {_quote(kept, start)}"
                raise Misfit(f"its reply lacks {lack}", 0 if reply.is_scattered else start)
        doubt = "" if is_whole else reply.doubt
        start = min(start, end)
        self._replies.append(Reply(index, start, end, token, doubt, start - at))
        if reply.end_token not in ("", token) and kept.startswith(reply.end_token, end):
            end += len(reply.end_token)  # The model stopped on another one.
        return end

    def _plain(self, text: str) -> str:
        return _bare(self.draft.frames.tags.sub("", text))

    def _run_on(self, reply: Reply, found: Span, limit: int) -> tuple[int, str] | None:
        """The end of the stop tokens and text after `found` that its message holds too."""
        kept, (start, end) = self.kept, found
        said = self._plain(all_said(self.messages[reply.message]))
        following = self.as_decoded(self.layout.text[reply.end : limit][: 2 * _NEAR])
        next_turn = (following, reply.end_token + following) if following else ()
        at, heard, more, token = bisect.bisect_left(self.stops, (end, 0)), 0, [], ""
        while end < len(kept) and not kept.startswith(next_turn, end):
            begin, stop = self.stops[at] if at < len(self.stops) else (len(kept), len(kept))
            if (heard := said.find(piece := self._plain(kept[end:begin]), heard)) < 0:
                break
            more.append(piece)
            at, heard, end, token = at + 1, heard + len(piece), stop, kept[begin:stop]
        rest, first = "".join(more), self._plain(kept[start : found[1]])
        return (end, token) if more and (not rest or said.count(rest) > first.count(rest)) else None

    def _has_turn(
        self, message: Message, theirs: str, openings: Sequence[str], is_opened: bool
    ) -> bool:
        """Where a message's end is the header, a turn that was taken out could pass for a reply."""
        frames = self.draft.frames
        if not any(opening in _bare(theirs) for opening in openings):
            return False
        if is_opened and self._plain(theirs) in self._plain(all_said(message)):
            return False  # The model made that turn up.
        for cue in frames.cues.values():
            for header in cue.headers[-1:]:
                turn, found, rest = theirs.partition(header.strip())
                if found and any(opening in _bare(turn) for opening in openings):
                    return missing_word(message, rest, frames.tags) is None
        starts = (_bare(theirs[:_NEAR]).partition(opening) for opening in openings)
        return any(found and not frames.tags.sub("", lead) for lead, found, _ in starts)

    def _reply_end(self, reply: Reply, start: int, limit: int) -> tuple[int, str]:
        """At the first stop token, unless the next stretch, up to `limit`, begins before that."""
        text, kept, frames = self.layout.text, self.kept, self.draft.frames
        stop = bisect.bisect_left(self.stops, (start, 0))
        begin, end = self.stops[stop] if stop < len(self.stops) else (len(kept), len(kept))
        token, bodies = kept[begin:end], self._within(reply.end, limit)
        opening = text[reply.end - len(reply.end_token) : bodies[0][0][0] if bodies else limit]
        endings = [(opening, reply.end_token), (frames.user_turn, frames.answer_end)]
        endings += [(each, each) for each in sorted(frames.ends - {frames.answer_end})]
        for turn, closer in endings:
            # Where the end is a stop token, the model can only have spelled such a turn out.
            if closer in frames.stops or not turn.strip():
                continue
            if (found := kept.find(self._decoded(turn).rstrip(), start, end)) >= 0:
                end, token = found + len(closer), closer
        if not token and end == len(kept):  # The vocabulary may spell it with several tokens.
            token = max((each for each in frames.ends if kept.endswith(each)), key=len, default="")
        return end, token


def _extra_turn(near: int, quoted: str, reached: int) -> Misfit:
    return Misfit(f"near messages[{near}] it has a turn that they lack: {quoted}", reached)


def _bare(text: str) -> str:
    return "".join(text.split())


def _before(text: str, at: int) -> str:
    return text[max(at - _NEAR, 0) : at].rstrip()


def _after(text: str, at: int) -> str:
    return text[at : at + _NEAR].lstrip()


def _parting(ours: str, theirs: str) -> str:
    at = max(turns.shared(ours, theirs) - _QUOTED // 3, 0)
    return f"{_quote(theirs, at)} in place of {_quote(ours, at)}"


def _quote(text: str, at: int) -> str:
    return repr(text[at : at + _QUOTED]) if at < len(text) else "nothing"
