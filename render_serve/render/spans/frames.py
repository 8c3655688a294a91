"""Learns from a prompt format where the model starts to speak, and how its turn ends."""

import hashlib
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from render_serve.protocol.conversation import Conversation, Message, ToolChoice
from render_serve.render import turns
from render_serve.render.adapt import samples
from render_serve.render.adapt.prefill import END_THINK
from render_serve.render.adapt.samples import ANSWER, ASK, ASK_AGAIN, CALL, RESULT
from render_serve.render.templates.template import attempt

_TAG = r"<[^<>\s]{1,64}>|\[/?[A-Z_]{1,64}\]"  # A marker that the vocabulary may lack.
_REASONING_TAG = re.compile("think|thought|reason", re.IGNORECASE)
_THOUGHT, _VALUE = samples.mark("thought"), samples.mark("value")
_SETTINGS = 64  # How many to keep the frames of.


class Search:
    """`str.find` for a few words. It remembers each one's next place, so no text is read twice."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._next: dict[str, tuple[int, int]] = {}

    def find(self, word: str, start: int, stop: int) -> int:
        known = self._next.get(word)
        if known is None or not known[0] <= start <= known[1]:
            at = self._text.find(word, start)
            known = self._next[word] = start, at if at >= 0 else len(self._text)
        return known[1] if known[1] + len(word) <= stop else -1


class Cue(NamedTuple):
    """What stands between a message's text and the first token that the model samples."""

    headers: Sequence[str]  # The part that history shows too, then ever shorter ends of it.
    lead: Sequence[str]  # The pieces of the rest, such as `<think>` and a newline.


class Frames(NamedTuple):
    cues: Mapping[str, Cue]  # After a "user" and after a "tool".
    # End tokens. Empty if the format has none.
    answer_end: str
    call_end: str
    final_end: str  # Of an answer that ends the prompt.
    openers: Collection[str]  # Those that belong to the next turn, so that no other will do.
    stops: Collection[str]  # The model's own.
    answer_closer: str  # Between an answer and its end token.
    user_turn: str  # From an answer's end token to the user's next words.
    think_open: str
    think_close: str
    think_closer: str  # All that follows the reasoning.
    final_opening: str  # What only an answer that ends the prompt begins with: empty reasoning.
    tags: re.Pattern[str]

    @property
    def ends(self) -> set[str]:
        return {self.answer_end, self.call_end, self.final_end} - {""}

    def header(
        self, text: str | Search, start: int, stop: int, after: str
    ) -> tuple[int, int, Cue] | None:
        """The first header of a reply in `text[start:stop]`. `after` is the role before it."""
        for role in ("tool", "user") if after == "tool" else ("user", "tool"):
            cue = self.cues[role]
            for header in cue.headers:
                if (at := text.find(header, start, stop)) >= 0:
                    return at, at + len(header), cue
        return None


def past_lead(text: str, at: int, cue: Cue) -> tuple[int, bool]:
    """Where the model takes over after a header, and whether the text has the whole lead."""
    for piece in cue.lead:
        if not text.startswith(piece, at):
            return at, False
        at += len(piece)
    return at, True


class KnownFrames:
    """A request's settings may change the frames, as turning thinking off does."""

    def __init__(
        self, write: Callable[[Conversation], str], added: Collection[str], stops: Collection[str]
    ) -> None:
        self._learn = partial(_learn, write, added, stops)
        self._known: dict[bytes, Frames] = {}

    def of(self, chat: Conversation) -> Frames:
        settings = chat.chat_template, chat.chat_template_kwargs, chat.reasoning_effort
        shown = repr((settings, chat.thinking, bool(chat.tools)))
        key = hashlib.sha256(shown.encode(errors="surrogatepass")).digest()
        if (frames := self._known.get(key)) is None:
            if len(self._known) >= _SETTINGS:
                self._known.clear()
            frames = self._known[key] = turns.apart(partial(self._learn, chat))
        return frames


def _learn(
    write: Callable[[Conversation], str],
    added: Collection[str],
    stops: Collection[str],
    like: Conversation,
) -> Frames:
    def probe(*rest: Message, opens: bool = False) -> str:
        chat = replace(
            like,
            messages=[ASK, *rest],
            tools=[samples.TOOL] if like.tools else (),
            tool_choice=ToolChoice(),
            documents=None,
            response_format=None,
            add_generation_prompt=opens,
            continue_final_message=False,
        )
        return _between(attempt(write, chat) or "", ASK.content)

    asked, answered, again = probe(opens=True), probe(ANSWER), probe(ANSWER, ASK_AGAIN, opens=True)
    called, resulted = probe(CALL), probe(CALL, RESULT, opens=True)
    told, told_again = probe(CALL, RESULT, ANSWER), probe(CALL, RESULT, ANSWER, ASK_AGAIN)
    thought = probe(ANSWER._replace(reasoning=_THOUGHT))
    if _THOUGHT not in thought:  # Many show it only beside a call.
        thought = probe(CALL._replace(reasoning=_THOUGHT))
    seen = "\0".join((asked, answered, again, resulted, told_again, thought))
    tokens = sorted((t for t in added if t.strip() and t in seen), key=len, reverse=True)
    tags = re.compile("|".join([*map(re.escape, tokens), _TAG]))

    def after_result(text: str) -> str:
        return _between(text, RESULT.content)

    cues = {
        "user": _cue(asked, probe(), [answered, again, resulted, thought], tags),
        "tool": _cue(
            after_result(resulted),
            after_result(probe(CALL, RESULT)),
            [after_result(told), after_result(told_again)],
            tags,
        ),
    }

    def first_stop(text: str) -> str:
        return next((tag for tag in tags.findall(text) if tag in stops), "")

    tail, gap = (
        _between(answered, ANSWER.content),
        _between(again, ANSWER.content, ASK_AGAIN.content),
    )
    closing = tags.findall(tail[: turns.shared(tail, gap)])[-1:] or tags.findall(gap)[:1] or [""]
    answer_end = first_stop(gap) or closing[0]
    call_tail, call_gap = _between(called, _VALUE), _between(resulted, _VALUE, RESULT.content)
    call_end = first_stop(call_gap)
    if not call_end and answer_end not in call_gap:
        own, next_turns = tags.findall(call_tail)[-1:], tags.findall(call_gap[len(call_tail) :])
        call_end = "".join(own if tags.search(tail) else next_turns[:1])
    openers = {call_end} - {answer_end, ""} | (set() if tags.search(tail) else {answer_end})
    closer, _, _ = gap.partition(answer_end) if answer_end else ("", "", "")
    think_open, think_close, think_closer = _reasoning(thought, cues["user"], answer_end, tags)
    if not think_close and END_THINK in added:
        think_open, think_close, think_closer = "<think>", END_THINK, END_THINK
    return Frames(
        cues,
        answer_end,
        call_end or answer_end,
        first_stop(tail) or "".join(tags.findall(tail)[:1] if answer_end not in tail else ()),
        openers,
        stops,
        closer,
        gap[len(closer) :].strip(),
        think_open,
        think_close,
        think_closer,
        _final_opening(asked, answered, again),
        tags,
    )


def _between(text: str, first: object, last: object = None) -> str:
    """What follows a sample's text, up to another's. Empty if either is not shown."""
    rest = text.partition(str(first))[2]
    return rest if last is None else rest[: max(rest.find(str(last)), 0)]


def _cue(opened: str, unopened: str, histories: Sequence[str], tags: re.Pattern[str]) -> Cue:
    cut = re.compile(rf"{tags.pattern}|\w+|.", re.DOTALL).findall
    histories = [history for history in histories if history]
    opener = opened.removeprefix(unopened)
    if opener and not all(history.startswith(unopened) for history in histories):
        # The format ends each prompt with words that history does not show.
        start = cut(opener)[0]
        opened, histories = opener, [text[max(text.find(start), 0) :] for text in histories]
    pieces = cut(opened)
    shared = min((turns.shared(pieces, cut(text)) for text in histories), default=len(pieces))
    rest = "".join(pieces[shared:]).lstrip()
    laters = ["".join(cut(text)[shared:]).lstrip() for text in histories]
    if laters and (tag := tags.match(rest)) and all(text.startswith(tag[0]) for text in laters):
        return _cue(rest, "", laters, tags)  # Only the space before the header differs.
    # Reasoning tags also stand inside replies, so a header must not be known by them.
    thinks = (at for at in range(1, shared) if _is_reasoning_tag(pieces[at], tags))
    shared = next(thinks, shared)
    starts = [at for at in range(shared) if at == 0 or tags.fullmatch(pieces[at])]
    headers = ("".join(pieces[at:shared]) for at in starts)
    return Cue([header for header in headers if header.strip()], pieces[shared:])


def _is_reasoning_tag(piece: str, tags: re.Pattern[str]) -> bool:
    return bool(tags.fullmatch(piece) and _REASONING_TAG.search(piece))


def _final_opening(asked: str, answered: str, again: str) -> str:
    final, earlier = (text.partition(str(ANSWER.content))[0] for text in (answered, again))
    return final[len(asked) :].strip() if earlier == asked and final.startswith(asked) else ""


def _reasoning(text: str, cue: Cue, answer_end: str, tags: re.Pattern[str]) -> tuple[str, str, str]:
    before, _, after = text.partition(_THOUGHT)
    if (close := tags.search(after)) is None:
        return "", "", ""
    opening = next((before.partition(h)[2] for h in cue.headers if h in before), before).strip()
    closer, found, _ = after.partition(str(ANSWER.content))
    if not found or answer_end in closer:
        closer = after[: close.end()]
    return opening, close[0], closer
