"""Reads from a prompt's end where the reply begins: before, within or after its reasoning."""

from render_serve.protocol.rendered import TokenIds
from render_serve.reply.detokenizer import Vocabulary
from render_serve.reply.parsing.reply_table import Opening
from render_serve.reply.parsing.syntax import ReasoningFormat

# A turn's header is a few tokens long. Only a reply that the caller began needs the long look.
_SHORT_LOOK, _LONG_LOOK = 16, 16384


class OpeningFinder:
    def __init__(self, vocabulary: Vocabulary, reasoning: ReasoningFormat | None) -> None:
        self._vocabulary = vocabulary
        self._markers: list[tuple[str, Opening, Opening]] = []
        if reasoning is not None:
            # Where the answer has a marker of its own, more reasoning may follow the close.
            self._markers = [
                (reasoning.open, "thinking", "reasoning"),
                (reasoning.answer or reasoning.close, "answer", "content"),
            ]
        own = "\0".join(marker for marker, _, _ in self._markers)
        self._boundaries = frozenset(i for i, text in vocabulary.added.items() if text not in own)
        if reasoning is not None and reasoning.answer:
            self._markers.append((reasoning.close, "start", "start"))

    def find(self, prompt_ids: TokenIds) -> Opening:
        if not self._markers:
            return "start"
        turn = self._last_turn(prompt_ids, _SHORT_LOOK)
        if turn is None:
            turn = self._last_turn(prompt_ids, _LONG_LOOK)
        text = self._text(prompt_ids[-_SHORT_LOOK:].tolist() if turn is None else turn).rstrip()
        marker, just_after, within = max(self._markers, key=lambda entry: text.rfind(entry[0]))
        if text.endswith(marker):
            return just_after
        # Without a boundary, a marker further back may be a user's.
        return within if turn is not None and marker in text else "start"

    def _last_turn(self, prompt_ids: TokenIds, look: int) -> list[int] | None:
        """The tokens since the last added token that is no reasoning marker."""
        tail: list[int] = prompt_ids[-look:].tolist()
        for at in range(len(tail) - 1, -1, -1):
            if tail[at] in self._boundaries:
                return tail[at + 1 :]
        return None

    def _text(self, token_ids: list[int]) -> str:
        vocabulary = self._vocabulary
        return "".join(
            vocabulary.texts.get(i)
            or vocabulary.added.get(i)
            or vocabulary.inner_piece(i).decode(errors="replace")
            for i in token_ids
        )
