"""Token IDs to text, one at a time and at a constant cost for each."""

from codecs import utf_8_decode
from collections.abc import Mapping, Sequence

from render_serve.render.output.vocabulary import Vocabulary

# With byte fallback, `tokenizers` writes one U+FFFD for each bad byte, not for each sequence.
_EACH_BAD_BYTE = dict.fromkeys(range(0xDC80, 0xDD00), "\ufffd")


class Detokenizer:
    """`marks` holds the text to give for some special tokens, whether or not others are skipped."""

    __slots__ = ("_marks", "_skip_special", "_texts", "_vocabulary", "pending", "previous")

    def __init__(
        self, vocabulary: Vocabulary, skip_special_tokens: bool, marks: Mapping[int, str]
    ) -> None:
        self._vocabulary = vocabulary
        self._texts = vocabulary.texts
        self._skip_special = skip_special_tokens
        self._marks = marks
        self.pending = b""  # The start of a character.
        self.previous: int | None = None

    def follow(self, prompt_tail: Sequence[int]) -> None:
        """Goes on from a prompt's last three tokens, which may end within a character.

        After an added token, such as a turn's header, a new text starts. It loses the space that
        some tokenizers put before each text.
        """
        for token_id in prompt_tail:
            self.step(token_id)
            if token_id in self._vocabulary.added:
                self.pending, self.previous = b"", None

    def step(self, token_id: int) -> str:
        text = self._texts.get(token_id)
        if text is not None and not self.pending and self.previous is not None:
            self.previous = token_id
            return text
        if token_id in self._marks:
            return self.finish() + self._marks[token_id]
        if self._skip_special and token_id in self._vocabulary.special:
            return ""
        data = self._vocabulary.piece(token_id, self.previous)
        if data is None:  # Many models have more logits than tokens.
            return ""
        self.previous = token_id
        return self._decode(self.pending + data, final=False)

    def finish(self) -> str:
        return self._decode(self.pending, final=True)

    def _decode(self, data: bytes, final: bool) -> str:
        if self._vocabulary.byte_fallback:
            text, used = utf_8_decode(data, "surrogateescape", final)
            text = text.translate(_EACH_BAD_BYTE)
        else:
            text, used = utf_8_decode(data, "replace", final)
        self.pending = data[used:]
        return text
