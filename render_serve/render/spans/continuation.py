"""Makes a prompt of kept tokens and the encoded text that follows them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from render_serve.protocol.conversation import Notices
from render_serve.protocol.errors import LimitError, RenderError, refuse
from render_serve.protocol.rendered import KeptPrefix, Segment, TokenIds
from render_serve.render.encoding.stages import Encoded, Ranges
from render_serve.render.lengths import check_fits, checked_ids
from render_serve.render.loading.tokenizer import ModelTokenizer
from render_serve.render.spans.drafts import ending
from render_serve.render.spans.layout import Draft, Layout
from render_serve.render.spans.prefix import PARAM, Splice, Splicer


class Continued(NamedTuple):
    encoded: Encoded
    kept_tokens: int
    layout: Layout | None  # None unless the kept tokens were read.


class Continuer(NamedTuple):
    tokenizer: ModelTokenizer
    encode: Callable[[str, Ranges], Encoded]  # Adds no special tokens.
    id_limit: int
    context: int | None

    def go_on(
        self, prefix: KeptPrefix, draft: Draft, masked: bool, notes: Notices
    ) -> Continued | None:
        """None if a prefix that the caller did not send cannot be kept."""
        try:
            return self._go_on(prefix._replace(messages=None) if masked else prefix, draft, notes)
        except RenderError as error:
            if prefix.messages is None or isinstance(error, LimitError):
                raise
            return None

    def _go_on(self, prefix: KeptPrefix, draft: Draft, notes: Notices) -> Continued:
        if draft.chat.truncation is not None:
            refuse("truncate_prompt_tokens", f"cannot be combined with {PARAM}")
        kept = np.concatenate([segment.ids for segment in prefix.segments])
        if prefix.messages is None:
            checked_ids(kept, self.id_limit, PARAM)
            check_fits(len(kept), self.context, PARAM)
        splice = Splicer(self.tokenizer, self._as_decoded).splice(prefix, kept, draft, notes)
        new = self._encode_after(kept, splice)
        ids = np.concatenate([kept, *(segment.ids for segment in new)])
        return Continued(
            Encoded(ids, len(kept), [*prefix.segments, *new]), len(kept), splice.layout
        )

    def _encode_after(self, kept: TokenIds, splice: Splice) -> Sequence[Segment]:
        """A tokenizer may treat the start of a text apart, so something is encoded before it."""
        last = self.tokenizer.added_tokens.get(int(kept[-1]))
        draft, closer, resume, _ = splice
        if draft.text.endswith(closer, 0, resume):  # Then it may hold text that is to be escaped.
            closer, resume = "", resume - len(closer)
        for lead in (last.content if last else "\n", ""):
            known = self.encode(lead, ()).ids if lead else kept[:0]
            text, literal = ending(draft, resume, lead + closer)
            if text == lead:
                return ()
            ids, _, segments = self.encode(text, literal)
            if np.array_equal(ids[: len(known)], known):
                break
        if not segments or len(segments[0].ids) <= len(known):
            return [Segment(ids[len(known) :])]
        return [Segment(segments[0].ids[len(known) :]), *segments[1:]]

    def _as_decoded(self, text: str) -> str:
        """What `text` reads as in the middle of a prompt, once it is encoded and decoded."""
        lead = next((str(token.content) for token in self.tokenizer.added_tokens.values()), "")
        decoded = self.tokenizer.decode(self.encode(lead + text, ()).ids.tolist())
        return decoded.removeprefix(lead)
