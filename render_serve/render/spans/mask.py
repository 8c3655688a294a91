"""A prompt's layout to its loss mask, and to the tokens of each message."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple, TypeAlias

from render_serve.protocol.conversation import Conversation, Notices
from render_serve.protocol.errors import LimitError, RenderError
from render_serve.protocol.rendered import MessageSpan, TokenIds
from render_serve.render import budget
from render_serve.render.spans.generation_tags import tagged_spans
from render_serve.render.spans.layout import Draft, Layout, Reply, lay_out
from render_serve.render.spans.marks import Span
from render_serve.render.spans.offsets import Cut, Offsets, Spellings

_Doubt: TypeAlias = tuple[int, str]  # A message, and why its part of the mask is not exact.

_SPAN_BYTES = 640  # With its JSON.
_MASK_BYTES = 16
_NAMED_CAUSES = 4

_PARAM = "return_assistant_tokens_mask"
_NO_REPLY = "the prompt shows no reply for it"
_NO_END = "the prompt has no end token for it, so nothing trains the model to stop"
_ACROSS_START = (
    "its first token also holds text from before the reply: it is 1, but could not have been "
    "sampled after that text"
)
_ACROSS_END = "its last token also holds text from after the reply, and is 1"
_UNTAGGED = "the template's generation tags leave it out"
_UNTAGGED_END = "the template's generation tags leave out its end token"


class Mask(NamedTuple):
    mask: list[int]
    spans: Sequence[MessageSpan]


def mask_of(
    draft: Draft,
    layout: Layout | None,
    ids: TokenIds,
    kept_tokens: int,
    spellings: Spellings,
    has_tags: bool,
    notes: Notices,
) -> Mask:
    """`layout` is that of a prompt that begins with kept tokens. Any other is the draft's."""
    chat = draft.chat
    size = len(ids) * _MASK_BYTES + len(chat.messages) * _SPAN_BYTES
    budget.spend(size, "the assistant tokens mask", "messages")
    follows_tags = has_tags and not kept_tokens
    tagged = tagged_spans(partial(draft.write, chat), draft.text) if follows_tags else None
    before, after = spellings.frame if chat.add_special_tokens and not kept_tokens else (0, 0)
    frame = max(before - ("bos_not_added" in notes), 0), after
    offsets = Offsets(layout.text if layout else draft.text, ids, spellings, kept_tokens, frame)
    try:
        layout = layout or lay_out(draft)
    except RenderError as error:
        if not tagged or isinstance(error, LimitError):
            raise
        why = f"The generation tags are followed unchecked, with no spans: {error.message}."
        notes.add("mask_not_exact", why, _PARAM)
        return Mask(_tagged_mask(offsets, tagged, len(ids)), [])
    edges = ((reply.start, reply.end) for reply in layout.replies)
    cuts = offsets.cuts(chain(*edges, *filter(None, layout.bodies)))
    replies = [_tokens(cuts, reply.start, reply.end) for reply in layout.replies]
    # What closes a reply that was cut off is ours, and was not sampled.
    replies = [(a, min(b, kept_tokens) if a < kept_tokens else b) for a, b in replies]
    doubts = [*_doubts(layout, cuts, kept_tokens), *_without_reply(layout, chat)]
    mask = _tagged_mask(offsets, tagged, len(ids)) if tagged else _ones(replies, len(ids))
    if tagged:
        doubts[:0] = _left_out(layout.replies, replies, mask)
    elif follows_tags and 1 in mask:
        why = "edits what its generation tags wrote" if tagged is None else "tags nothing here"
        why = f"The template {why}, so the mask does not follow its tags."
        notes.add("generation_tags_unused", why, _PARAM)
    _warn(doubts, notes)
    if 1 not in mask:
        notes.add("mask_empty", "The mask is all zeros: the prompt shows no reply.", _PARAM)
    return Mask(mask, _spans(layout, replies, cuts, chat))


def cut_mask(whole: Mask, keep: int, side: str, notes: Notices) -> Mask:
    """For a prompt of which only `keep` tokens were kept, by a cut on `side`."""
    start = len(whole.mask) - keep if side == "left" else 0
    mask, spans = whole.mask[start : start + keep], []
    for span in whole.spans:
        first, last = max(span.start - start, 0), min(span.end - start, keep)
        if first < last or (first == last and span.start == span.end):
            spans.append(span._replace(start=first, end=last))
    if 1 not in mask:
        why = "The mask is all zeros: the cut left none of the assistant's tokens."
        notes.add("mask_empty", why, "truncate_prompt_tokens")
    return Mask(mask, spans)


def _tokens(cuts: dict[int, Cut], start: int, end: int) -> Span:
    """Every token that holds some of the text, which is transformers' rule too."""
    return (cuts[start].before, cuts[end].after) if start < end else (cuts[start].after,) * 2


def _ones(spans: Sequence[Span], length: int) -> list[int]:
    mask = bytearray(length)
    for start, end in spans:
        mask[start:end] = b"\1" * (end - start)
    return list(mask)


def _tagged_mask(offsets: Offsets, tagged: Sequence[Span], length: int) -> list[int]:
    cuts = offsets.cuts(chain(*tagged), spaces_count=True)
    return _ones([_tokens(cuts, *span) for span in tagged], length)


def _spans(
    layout: Layout, replies: Sequence[Span], cuts: dict[int, Cut], chat: Conversation
) -> list[MessageSpan]:
    """In the order of the messages."""
    found = [(reply.message, span) for reply, span in zip(layout.replies, replies, strict=True)]
    replied = {at for at, _ in found}
    bodies = ((at, body) for at, body in enumerate(layout.bodies) if body and at not in replied)
    found += [(at, _tokens(cuts, *body)) for at, body in bodies]
    return [
        MessageSpan(f"messages[{at}]", chat.messages[at].role, *span) for at, span in sorted(found)
    ]


def _doubts(layout: Layout, cuts: dict[int, Cut], kept_tokens: int) -> Iterator[_Doubt]:
    for reply in layout.replies:
        message, start = reply.message, reply.start
        first, last = cuts[start], cuts[reply.end]
        is_kept = first.before < kept_tokens
        if reply.doubt:
            yield message, reply.doubt
        # Decoding shows the space that some tokenizers put before a text.
        if first.before < first.after and not (is_kept and layout.text[start - 1 : start] == " "):
            yield message, _ACROSS_START
        if last.before < last.after:
            yield message, _ACROSS_END
        if not reply.end_token and not is_kept:
            yield message, _NO_END


def _without_reply(layout: Layout, chat: Conversation) -> Iterator[_Doubt]:
    replied = {reply.message for reply in layout.replies}
    for at, message in enumerate(chat.messages):
        if message.role == "assistant" and at not in replied:
            yield at, _NO_REPLY


def _left_out(replies: Sequence[Reply], spans: Sequence[Span], mask: list[int]) -> Iterator[_Doubt]:
    for reply, (start, end) in zip(replies, spans, strict=True):
        if start < end and not mask[end - 1]:
            if 1 not in mask[start:end]:
                yield reply.message, _UNTAGGED
            elif reply.end_token:
                yield reply.message, _UNTAGGED_END


def _warn(doubts: Sequence[_Doubt], notes: Notices) -> None:
    """A prompt has one warning for each code, so this one lists the causes."""
    by_cause: dict[str, list[int]] = {}
    for message, cause in doubts:
        by_cause.setdefault(cause, []).append(message)
    sentences = []
    for cause, messages in list(by_cause.items())[:_NAMED_CAUSES]:
        more = f" and {others} more" if (others := len(set(messages)) - 1) else ""
        sentences.append(f"For messages[{messages[0]}]{more}, {cause}.")
    if sentences:
        why = f"The mask is not exactly what the model would have sampled. {' '.join(sentences)}"
        notes.add("mask_not_exact", why, _PARAM)
