"""Writes a conversation again, for those who look for its messages in the prompt."""

import bisect
import datetime
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import accumulate

from render_serve.protocol.conversation import Conversation, Message, Notices, ToolChoice
from render_serve.render.adapt import samples
from render_serve.render.encoding.added_tokens import Gap
from render_serve.render.encoding.stages import Ranges, clip
from render_serve.render.formats.extension import SEAM
from render_serve.render.loading.tokenizer import ModelTokenizer
from render_serve.render.prompt_writer import PromptWriter, Written
from render_serve.render.spans.frames import KnownFrames
from render_serve.render.spans.layout import Draft
from render_serve.render.surrogates import repair_text


class Drafter:
    def __init__(
        self, writer: PromptWriter, tokenizer: ModelTokenizer, stop_ids: Collection[int]
    ) -> None:
        self._writer = writer
        added = {i: token.content for i, token in tokenizer.added_tokens.items()}
        self._frames = KnownFrames(
            lambda probe: self._text(probe, samples.DATE),
            list(added.values()),
            frozenset(added[i] for i in stop_ids if i in added),
        )

    def draft(
        self, chat: Conversation, written: Written, date: datetime.date, notes: Notices
    ) -> Draft:
        pieces = written.text.split(SEAM)
        seams, literal = list(accumulate(map(len, pieces[:-1]))), written.literal
        if seams:
            ends = [at + (n + 1) * len(SEAM) for n, at in enumerate(seams)]
            moves = (bisect.bisect_right(ends, start) * len(SEAM) for start, _ in literal)
            literal = [(a - move, b - move) for (a, b), move in zip(literal, moves, strict=True)]

        def write(other: Conversation) -> str:
            return self._text(other, date)

        def with_messages(messages: Sequence[Message]) -> Draft:
            other, own = replace(chat, messages=messages), Notices()
            if messages[0] is samples.ASK and chat.tools:  # A probe. Real tools take long to write.
                other = replace(other, tools=[samples.TOOL], tool_choice=ToolChoice())
            return self.draft(other, self._writer.write(other, date, True, own), date, own)

        text, frames = repair_text("".join(pieces)), self._frames.of(chat)
        codes = frozenset(notes)
        return Draft(
            chat, text, literal, seams, codes, frames, write, with_messages, written.images
        )

    def _text(self, chat: Conversation, date: datetime.date) -> str:
        return repair_text(self._writer.write(chat, date, True, Notices()).text.replace(SEAM, ""))


def ending(draft: Draft, start: int, before: str) -> tuple[str, Ranges]:
    """`before` and the draft's text from `start` on, as an encoder takes them."""
    seams = draft.seams[bisect.bisect_left(draft.seams, start) :]
    pieces = [draft.text[a:b] for a, b in zip([start, *seams], [*seams, None], strict=True)]
    literal = []
    for begin, end in clip(draft.literal, Gap(start, len(draft.text))):
        move = len(before) + bisect.bisect_right(seams, start + begin) * len(SEAM)
        literal.append((max(begin, 0) + move, end + move))
    return before + SEAM.join(pieces), literal
