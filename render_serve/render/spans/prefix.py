"""Goes on from tokens that were sampled earlier, with what the template writes after them."""

import bisect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

import numpy as np

from render_serve.protocol.conversation import Message, Notices
from render_serve.protocol.errors import RenderError, refuse
from render_serve.protocol.rendered import KeptPrefix, TokenIds
from render_serve.render import budget, turns
from render_serve.render.adapt import samples
from render_serve.render.loading.tokenizer import ModelTokenizer
from render_serve.render.spans.fit import Comparison, Fit, Misfit
from render_serve.render.spans.frames import Frames
from render_serve.render.spans.layout import Draft, Layout, Reply, lay_out
from render_serve.render.spans.marks import Span
from render_serve.render.spans.words import missing_word

PARAM = "prefix_token_ids"

_HEADER_TOKENS = 64
_STOP_STRING, _LAST_CHARS = 64, 16
_SHORT = 8  # Messages that take no longer to write again than to leave out.
_TRIES = 3  # Each writes the conversation again.
_ANY_WORDS = samples.ANSWER.content
_REASONING_KEPT = (
    "The template would have dropped earlier reasoning. What the kept tokens hold of it stays."
)


class Splice(NamedTuple):
    """After the kept tokens come `closer`, and then the text of `draft` from `resume` on."""

    draft: Draft
    closer: str
    resume: int
    layout: Layout | None = None  # Of all three, if the kept tokens were read.


class Splicer(NamedTuple):
    tokenizer: ModelTokenizer
    as_decoded: Callable[[str], str]

    def splice(self, prefix: KeptPrefix, ids: TokenIds, draft: Draft, notes: Notices) -> Splice:
        """`ids` are the prefix's. Raises `RenderError` if the prompt cannot go on from them."""
        if prefix.messages is None:
            return self._checked(ids, draft, notes)
        index, messages = prefix.messages - 1, draft.chat.messages
        if (reply := turns.apart(partial(_from_the_end, draft, index))) is None:
            draft, reply = _from_the_start(draft, index)

        def turn() -> str:
            count = len(ids) - len(prefix.segments[-1].ids)
            before = self.tokenizer.decode(ids[max(count - _HEADER_TOKENS, 0) : count].tolist())
            both = self.tokenizer.decode(ids[max(count - _HEADER_TOKENS, 0) :].tolist())
            cue = draft.frames.cues["tool" if messages[index - 1].role == "tool" else "user"]
            header = next((header for header in cue.headers if header in before), "")
            return both[before.rfind(header) + len(header) :]

        splice = self._after(draft, reply, ids, turn)
        _note_reasoning(messages, index, notes)
        return splice

    def _checked(self, ids: TokenIds, draft: Draft, notes: Notices) -> Splice:
        messages = draft.chat.messages
        draft, layout, fit = self._fit(ids, draft)
        kept, splice = fit.layout, Splice(draft, "", fit.resume)
        if fit.reply:
            *earlier, last = kept.replies
            turn = kept.text[last.start - last.lead :]
            splice = self._after(draft, fit.reply, ids, lambda: turn)
            if not last.end_token and missing_word(messages[last.message], turn, draft.frames.tags):
                # The client has written on, so the rest is a part of the reply.
                last = last._replace(end=last.end + len(splice.closer))
                last = last._replace(end_token=fit.reply.end_token)
                kept = kept._replace(replies=[*earlier, last])
        whole = _joined(kept, splice, layout, fit.reply)
        if fit.difference:
            _check_tools(draft, whole.text)
            why = f"The kept tokens have {fit.difference}, which the template would write now."
            notes.add("prefix_differs", why, PARAM)
        _note_reasoning(messages, kept.replies[-1].message if kept.replies else -1, notes)
        return splice._replace(layout=whole)

    def _fit(self, ids: TokenIds, draft: Draft) -> tuple[Draft, Layout, Fit]:
        """The first replies may be history, which the tokens hold in the template's form."""
        kept, stops = self._read(ids, draft.frames)
        layout, messages = lay_out(draft), draft.chat.messages
        odd = list(
            _stand_ins(draft, layout, range(_unchanged(kept, layout), len(messages))).items()
        )

        def compare(stand_ins: Mapping[int, Message], runs_on: bool) -> tuple[Draft, Layout, Fit]:
            tried = _with(draft, stand_ins) if stand_ins else draft
            own = lay_out(tried) if stand_ins else layout
            fit = Comparison(tried, own, messages, kept, stops, self.as_decoded, runs_on).fit()
            last = fit.layout.replies[-1].message if fit.layout.replies else -1
            sampled = {at: each for at, each in stand_ins.items() if at <= last}
            is_right = len(sampled) == len(stand_ins)
            return (tried, own, fit) if is_right else compare(sampled, runs_on)

        misfits = []
        histories = [*range(min(len(odd), _TRIES)), len(odd)]
        for history, runs_on in [*((each, False) for each in histories), (0, True)]:
            try:
                return compare(dict(odd[history:]), runs_on)
            except Misfit as misfit:
                misfits.append(misfit)
        why = max(misfits, key=lambda misfit: misfit.reached)
        raise RenderError(f"{PARAM} does not fit the messages: {why}", param=PARAM)

    def _read(self, ids: TokenIds, frames: Frames) -> tuple[str, list[Span]]:
        """The text, and where it has stop tokens. The model may also have spelled one out."""
        tokenizer = self.tokenizer
        stop_ids = [i for stop in frames.stops if (i := tokenizer.token_to_id(stop)) is not None]
        places: list[int] = np.flatnonzero(np.isin(ids, stop_ids)).tolist()
        budget.spend(len(places) * 4 * budget.VALUE_BYTES, "the kept tokens' turns", PARAM)
        pieces = []
        for start, stop in pairwise([0, *places, len(ids)]):
            pieces.append(_decode(tokenizer, ids[start:stop].tolist()))
            budget.spend(len(pieces[-1]) * budget.CHAR_BYTES, "the kept tokens' text", PARAM)
        starts = zip(accumulate(map(len, pieces)), places, strict=False)
        spans = [(at, at + len(tokenizer.id_to_token(int(ids[i])) or "")) for at, i in starts]
        return "".join(pieces), spans

    def _after(self, draft: Draft, reply: Reply, ids: TokenIds, turn: Callable[[], str]) -> Splice:
        """`reply` is the template's form of the last turn of `ids`, whose text `turn` gives."""
        frames, chat = draft.frames, draft.chat
        is_open = chat.continue_final_message and reply.message == len(chat.messages) - 1
        if stopped := self._stop_token(ids, frames):
            if is_open:
                refuse(PARAM, f"ends the turn with {stopped}, so its message cannot be continued")
            lacks_opener = stopped != reply.end_token and _opens_next_turn(draft, reply)
            return Splice(draft, reply.end_token if lacks_opener else "", reply.end)
        ours, theirs = draft.text[reply.start - reply.lead : reply.end], turn()
        if ours.startswith(theirs) and str(_ANY_WORDS) not in ours:
            return Splice(draft, ours[len(theirs) :], reply.end)
        if is_open:
            return Splice(draft, "", reply.end)
        if not reply.end_token:  # A stop string may have ended it, short of its end or past it.
            following = draft.text[reply.end : reply.end + _STOP_STRING]
            overlaps = (n for n in range(len(following), 0, -1) if theirs.endswith(following[:n]))
            if overlap := next(overlaps, 0):
                return Splice(draft, "", reply.end + overlap)
            if chat.messages[reply.message].tool_calls and (last := theirs[-_LAST_CHARS:]) in ours:
                return Splice(draft, ours.rpartition(last)[2], reply.end)
        return Splice(draft, _closer(frames, theirs, ours, reply), reply.end)

    def _stop_token(self, ids: TokenIds, frames: Frames) -> str:
        last = self.tokenizer.added_tokens.get(int(ids[-1]))
        if last and (last.content in frames.stops or last.content in frames.ends):
            return str(last.content)
        spelled = [end for end in frames.ends if self.tokenizer.token_to_id(end) is None]
        tail = self.tokenizer.decode(ids[-max(map(len, spelled)) * 4 :].tolist()) if spelled else ""
        return max((end for end in spelled if tail.endswith(end)), key=len, default="")


def _decode(tokenizer: ModelTokenizer, ids: list[int]) -> str:
    """As a reply is read. With byte fallback, one bad byte would spoil the characters beside it."""
    text = tokenizer.decode(ids)
    if "\ufffd" not in text or (zero := tokenizer.token_to_id("<0x00>")) is None:
        return text
    mended: list[int] = []
    for are_bytes, run in groupby(ids, range(zero, zero + 256).__contains__):
        if are_bytes:
            valid = bytes(each - zero for each in run).decode(errors="replace").encode()
            mended += (zero + byte for byte in valid)
        else:
            mended += run
    return tokenizer.decode(mended)


def _from_the_start(draft: Draft, index: int) -> tuple[Draft, Reply]:
    """Finds the reply of a message, in a draft that makes one turn of it."""
    messages = draft.chat.messages
    first = next((at for at in range(index - 1, 0, -1) if _is_anchor(messages[at])), 0)
    layout = lay_out(draft, first)
    if stand_ins := _stand_ins(draft, layout, [index]):
        draft = _with(draft, stand_ins)
        layout = lay_out(draft, first)
    if (reply := _last_reply(layout, index)) is None:
        refuse(PARAM, f"cannot be kept: the template shows no turn for messages[{index}]")
    return draft, reply


def _from_the_end(draft: Draft, index: int) -> Reply | None:
    """The same, sooner: in a conversation of the last turns only, if its prompt ends alike."""
    if index < _SHORT:
        return None
    try:
        layout = lay_out(short := draft.with_messages([samples.ASK, *draft.chat.messages[index:]]))
    except RenderError:  # The whole conversation will say so too, if it matters.
        return None
    if _stand_ins(short, layout, [1]):
        return None
    reply, shift = _last_reply(layout, 1), len(draft.text) - len(short.text)
    if not (reply and draft.text.endswith(short.text[reply.start - reply.lead :])):
        return None
    return reply._replace(message=index, start=reply.start + shift, end=reply.end + shift)


def _last_reply(layout: Layout, index: int) -> Reply | None:
    return next((reply for reply in reversed(layout.replies) if reply.message == index), None)


def _is_anchor(message: Message) -> bool:
    """Whether its text is sure to be found in the prompt."""
    content = message.content
    parts = content if isinstance(content, tuple) else (content,)
    has_words = any(isinstance(part, str) and part.strip() for part in parts)
    return message.role in ("user", "tool") and has_words


def _unchanged(kept: str, layout: Layout) -> int:
    """How many messages `kept` begins with just as the template writes them, up to a reply."""
    replies = layout.replies
    at = bisect.bisect(replies, False, key=lambda r: not kept.startswith(layout.text[: r.end]))
    changed = replies[at].message if at < len(replies) else len(layout.bodies)
    return max((reply.message + 1 for reply in replies if reply.message < changed), default=0)


def _stand_ins(draft: Draft, layout: Layout, indices: Sequence[int]) -> dict[int, Message]:
    """The model wrote each reply in one turn. These make one where the template would not."""
    shown = {reply.message for reply in layout.replies}
    scattered = {reply.message for reply in layout.replies if reply.is_scattered}
    most = 1 if "parallel_calls_split" in draft.changes else None
    parts_text = "text_split_from_calls" in draft.changes
    messages, stand_ins = draft.chat.messages, {}
    hidden = {at for at in indices if messages[at].role == "assistant" and at not in shown}
    # Once a later turn has an answer, Harmony drops a turn that has only reasoning.
    earlier = enumerate(messages[: max(hidden, default=0)])
    hidden |= {at for at, m in earlier if m.reasoning and not (m.content or m.tool_calls)}
    for index in sorted({*indices, *hidden}):
        message = messages[index]
        calls = message.tool_calls[:most]
        if calls and (
            index in scattered or calls != message.tool_calls or (parts_text and message.content)
        ):
            stand_ins[index] = message._replace(content="", tool_calls=calls)
        elif index in hidden:
            stand_ins[index] = message._replace(content=_ANY_WORDS)
    return stand_ins


def _with(draft: Draft, stand_ins: Mapping[int, Message]) -> Draft:
    return draft.with_messages([stand_ins.get(*pair) for pair in enumerate(draft.chat.messages)])


def _opens_next_turn(draft: Draft, reply: Reply) -> bool:
    """Whether its end token does, and so is needed even after another stop token."""
    frames = draft.frames
    usual = frames.tags.findall(frames.user_turn.removeprefix(frames.answer_end))[:1]
    return reply.end_token in frames.openers and not draft.text.startswith(tuple(usual), reply.end)


def _closer(frames: Frames, turn: str, ours: str, reply: Reply) -> str:
    """What ends a turn that was cut off. `ours` is the template's form of it."""
    # Where nothing opens the reasoning, the header does.
    opened = turn.rfind(frames.think_open) if frames.think_open else 0
    if frames.think_close and opened > turn.rfind(frames.think_close):
        closer = frames.think_closer.removesuffix(reply.end_token)
    else:
        closer = frames.answer_closer
        closer = closer if ours.endswith(closer + reply.end_token) else ""
    return ("" if turn.endswith(closer) else closer) + reply.end_token


def _note_reasoning(messages: Sequence[Message], index: int, notes: Notices) -> None:
    """Those are the messages up to `index`. The template's warning no longer holds for them."""
    if "reasoning_dropped" not in notes:
        return
    if any(message.reasoning for message in messages[: index + 1]):
        notes.add("reasoning_kept", _REASONING_KEPT)
        if not any(message.reasoning for message in messages[index + 1 :]):
            del notes["reasoning_dropped"]


def _check_tools(draft: Draft, text: str) -> None:
    for at, tool in enumerate(draft.chat.tools):
        name = tool["function"]["name"]
        if name not in text and name in draft.text:
            refuse(PARAM, f"does not fit the request: it does not show tools[{at}], {name[:80]!r}")


def _joined(kept: Layout, splice: Splice, template: Layout, done: Reply | None) -> Layout:
    resume = splice.resume
    shift = len(kept.text) + len(splice.closer) - resume
    bodies = [
        old or (new and new[0] >= resume and (new[0] + shift, new[1] + shift)) or None
        for old, new in zip(kept.bodies, template.bodies, strict=True)
    ]
    later = [
        reply._replace(start=reply.start + shift, end=reply.end + shift)
        for reply in template.replies
        if reply.start >= resume and reply != done
    ]
    text = kept.text + splice.closer + template.text[resume:]
    return Layout(text, bodies, [*kept.replies, *later])
