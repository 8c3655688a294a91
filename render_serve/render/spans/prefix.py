"""Goes on from tokens that were sampled earlier, with what the template writes after them."""

import bisect
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from render_serve.protocol.conversation import Message, Notices
from render_serve.protocol.errors import LimitError, RenderError, refuse
from render_serve.protocol.rendered import KeptPrefix, TokenIds
from render_serve.render import budget
from render_serve.render.loading.tokenizer import ModelTokenizer
from render_serve.render.spans.fit import PARAM, Comparison, Fit, missing_word
from render_serve.render.spans.frames import Frames
from render_serve.render.spans.layout import Draft, Layout, Reply, Span, lay_out

_HEADER_TOKENS = 16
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
        spoken = (at for at in range(index - 1, 0, -1) if _is_anchor(messages[at]))
        first = next(spoken, 0)
        draft, layout = self._whole_turn(draft, lay_out(draft, first), index, first)
        last_turn = ids[-len(prefix.segments[-1].ids) - _HEADER_TOKENS :]
        _note_reasoning(draft, index, notes)
        return self._after(draft, _reply_of(layout, index), last_turn)

    def _checked(self, ids: TokenIds, draft: Draft, notes: Notices) -> Splice:
        kept, stops = self._read(ids, draft.frames)
        layout = lay_out(draft)
        scattered = {reply.message for reply in layout.replies if reply.is_scattered}
        # The tokens hold such a message as the model wrote it, or else as the template does.
        drafts = [self._one_turn_each(draft, scattered), draft] if scattered else [draft]
        for tried in drafts:
            own = layout if tried is draft else lay_out(tried)
            try:
                fit = Comparison(tried, own, kept, stops, self.as_decoded).fit()
                break
            except RenderError as error:
                if tried is draft or isinstance(error, LimitError):
                    raise
        if fit.message is None:
            splice = Splice(tried, "", fit.resume)
        else:
            splice, fit = self._after_fit(tried, own, fit, ids, draft.chat.messages[fit.message])
        _note_reasoning(draft, max((r.message for r in fit.layout.replies), default=-1), notes)
        whole = _joined(fit.layout, splice, own)
        if fit.difference:
            _check_tools(draft, whole.text)
            why = f"The kept tokens have {fit.difference}, which the template would write now."
            notes.add("prefix_differs", why, PARAM)
        return splice._replace(layout=whole)

    def _after_fit(
        self, draft: Draft, layout: Layout, fit: Fit, ids: TokenIds, message: Message
    ) -> tuple[Splice, Fit]:
        *earlier, theirs = fit.layout.replies
        ours = _reply_of(layout, theirs.message)
        sampled = fit.layout.text[theirs.start - theirs.lead :]
        lacks_words = missing_word(message, sampled)
        if not theirs.end_token and draft.text.startswith(sampled, start := ours.start - ours.lead):
            rest = draft.text[start + len(sampled) : ours.end]
            if lacks_words or not ours.end_token:  # The client has written on.
                theirs = theirs._replace(end=theirs.end + len(rest), end_token=ours.end_token)
                fit = fit._replace(layout=fit.layout._replace(replies=[*earlier, theirs]))
            return Splice(draft, rest, ours.end), fit
        if lacks_words and not ours.is_scattered:
            lack = f"{lacks_words[:40]!r} of messages[{theirs.message}]"
            refuse(PARAM, f"does not fit the messages: the reply that it holds lacks {lack}")
        return self._after(draft, ours, ids, sampled), fit

    def _read(self, ids: TokenIds, frames: Frames) -> tuple[str, list[Span]]:
        """The text, and where it has stop tokens. The model may also have spelled one out."""
        tokenizer = self.tokenizer
        stop_ids = [i for stop in frames.stops if (i := tokenizer.token_to_id(stop)) is not None]
        places: list[int] = np.flatnonzero(np.isin(ids, stop_ids)).tolist()
        budget.spend(len(places) * 4 * budget.VALUE_BYTES, "the kept tokens' turns", PARAM)
        pieces = []
        for start, stop in pairwise([0, *places, len(ids)]):
            pieces.append(tokenizer.decode(ids[start:stop].tolist()))
            budget.spend(len(pieces[-1]) * budget.CHAR_BYTES, "the kept tokens' text", PARAM)
        starts = zip(accumulate(map(len, pieces)), places, strict=False)
        spans = [(at, at + len(tokenizer.id_to_token(int(ids[i])) or "")) for at, i in starts]
        return "".join(pieces), spans

    def _whole_turn(
        self, draft: Draft, layout: Layout, index: int, first: int
    ) -> tuple[Draft, Layout]:
        if not any(reply.is_scattered for reply in layout.replies if reply.message == index):
            return draft, layout
        draft = self._one_turn_each(draft, {index})
        return draft, lay_out(draft, first)

    def _one_turn_each(self, draft: Draft, scattered: set[int]) -> Draft:
        """The model wrote each of these in one turn, so no part of one may follow that turn."""
        splits = "parallel_calls_split" in draft.changes
        messages = [
            message._replace(content="", tool_calls=message.tool_calls[: 1 if splits else None])
            if index in scattered
            else message
            for index, message in enumerate(draft.chat.messages)
        ]
        return draft.with_messages(messages)

    def _after(self, draft: Draft, reply: Reply, ids: TokenIds, turn: str | None = None) -> Splice:
        """`reply` is the template's own form of the turn that `ids` end with."""
        frames, chat = draft.frames, draft.chat
        stopped = self._stop_token(ids, frames)
        if chat.continue_final_message and reply.message == len(chat.messages) - 1:
            if stopped:
                refuse(PARAM, f"ends the turn with {stopped}, so its message cannot be continued")
            return Splice(draft, "", reply.end)
        if stopped:
            lacks_opener = reply.end_token in frames.openers and stopped != reply.end_token
            return Splice(draft, reply.end_token if lacks_opener else "", reply.end)
        turn = self.tokenizer.decode(ids.tolist()) if turn is None else turn
        if frames.think_open and turn.rfind(frames.think_open) > turn.rfind(frames.think_close):
            closer = frames.think_closer
        else:
            closer = "" if chat.messages[reply.message].tool_calls else frames.answer_closer
        return Splice(draft, closer + reply.end_token, reply.end)

    def _stop_token(self, ids: TokenIds, frames: Frames) -> str:
        last = self.tokenizer.added_tokens.get(int(ids[-1]))
        if last and (last.content in frames.stops or last.content in frames.ends):
            return str(last.content)
        spelled = [end for end in frames.ends if self.tokenizer.token_to_id(end) is None]
        tail = self.tokenizer.decode(ids[-max(map(len, spelled)) * 4 :].tolist()) if spelled else ""
        return max((end for end in spelled if tail.endswith(end)), key=len, default="")


def _is_anchor(message: Message) -> bool:
    """Whether its text is sure to be found in the prompt."""
    content = message.content
    parts = content if isinstance(content, tuple) else (content,)
    has_words = any(isinstance(part, str) and part.strip() for part in parts)
    return message.role in ("user", "tool") and has_words


def _reply_of(layout: Layout, index: int) -> Reply:
    at = bisect.bisect_right(layout.replies, index, key=lambda reply: reply.message)
    if not at or layout.replies[at - 1].message != index:
        refuse(PARAM, f"cannot be kept: the template shows no turn for messages[{index}]")
    return layout.replies[at - 1]


def _note_reasoning(draft: Draft, index: int, notes: Notices) -> None:
    """Those are the messages up to `index`. The template's warning no longer holds for them."""
    if "reasoning_dropped" not in notes:
        return
    messages = draft.chat.messages
    if any(message.reasoning for message in messages[: index + 1]):
        notes.add("reasoning_kept", _REASONING_KEPT)
        if not any(message.reasoning for message in messages[index + 1 :]):
            del notes["reasoning_dropped"]


def _check_tools(draft: Draft, text: str) -> None:
    for at, tool in enumerate(draft.chat.tools):
        name = tool["function"]["name"]
        if name not in text and name in draft.text:
            refuse(PARAM, f"does not fit the request: it does not show tools[{at}], {name[:80]!r}")


def _joined(kept: Layout, splice: Splice, template: Layout) -> Layout:
    resume = splice.resume
    shift = len(kept.text) + len(splice.closer) - resume
    bodies = [
        old or (new and new[0] >= resume and (new[0] + shift, new[1] + shift)) or None
        for old, new in zip(kept.bodies, template.bodies, strict=True)
    ]
    done = kept.replies[-1].message if kept.replies else -1
    later = [
        reply._replace(start=reply.start + shift, end=reply.end + shift)
        for reply in template.replies
        if reply.start >= resume and reply.message > done
    ]
    text = kept.text + splice.closer + template.text[resume:]
    return Layout(text, bodies, [*kept.replies, *later])
