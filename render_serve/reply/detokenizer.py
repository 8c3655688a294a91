"""Token IDs to text, one at a time and at a constant cost for each."""

import json
import re
from codecs import utf_8_decode
from collections.abc import Iterable, Mapping, Sequence

from render_serve.fingerprint.facts import flatten_steps
from render_serve.render.encoding.byte_level import BYTE_OF_CHAR
from render_serve.render.loading.tokenizer import ModelTokenizer

# Decoders under which a token's text depends on no neighbour, but only on being the first.
_CONTEXT_FREE = {"ByteLevel", "ByteFallback", "Fuse", "Metaspace", "Replace", "Strip"}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_FIRST_MARK = 0xDD00
# With byte fallback, `tokenizers` writes one U+FFFD for each bad byte, not for each sequence.
_EACH_BAD_BYTE = dict.fromkeys(range(0xDC80, 0xDD00), "\ufffd")


def _decoder_types(tokenizer: ModelTokenizer) -> set[str]:
    backend = tokenizer.backend
    if backend is None:  # Python code has no decoder to look at, but its tokens give it away.
        if tokenizer.decode([tokenizer.token_to_id("Ġ") or 0]) == " ":
            return {"ByteLevel"}
        return {"ByteFallback"}
    decoder = backend.decoder and json.loads(backend.decoder.__getstate__())
    return {step["type"] for step in flatten_steps(decoder)}


class Vocabulary:
    """Safe to share between threads."""

    def __init__(self, tokenizer: ModelTokenizer) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens
        self.added = {token_id: token.content for token_id, token in added.items()}
        self.added_ids = {content: token_id for token_id, content in self.added.items()}
        self.special = frozenset(token_id for token_id, token in added.items() if token.special)
        types = _decoder_types(tokenizer)
        self._byte_level = "ByteLevel" in types
        self.byte_fallback = "ByteFallback" in types
        self._context_free = types <= _CONTEXT_FREE
        # Ordinary tokens seen so far that are whole characters wherever they stand but first.
        self.texts = tokenizer.texts

    def piece(self, token_id: int, previous: int | None) -> bytes | None:
        """What `token_id` adds after `previous`, or at the start. None if there is no such ID."""
        if self._byte_level and (text := self.texts.get(token_id)) is not None:
            return text.encode()
        known = 0 <= token_id < self._tokenizer.vocab_size
        token = self._tokenizer.id_to_token(token_id) if known else None
        if token is None:
            return None
        if self._byte_level:
            mapped = all(char in BYTE_OF_CHAR for char in token)
            data = bytes(BYTE_OF_CHAR[char] for char in token) if mapped else token.encode()
        elif self.byte_fallback and (byte := _BYTE_TOKEN.fullmatch(token)):
            data = bytes.fromhex(byte[1])
            if previous is None and data.isascii():
                return self._decode([token_id])
        elif previous is None:
            return self._decode([token_id])
        else:
            before = token_id if self._context_free else previous
            data = self._decode([before, token_id])[len(self._decode([before])) :]
        if self._context_free and token_id not in self.special:
            text = data.decode(errors="replace")
            if text.encode() == data:
                self.texts[token_id] = text
        return data

    def inner_piece(self, token_id: int) -> bytes:
        """What `token_id` stands for in the middle of a text."""
        text = self.texts.get(token_id)
        return (self.piece(token_id, token_id) or b"") if text is None else text.encode()

    def _decode(self, token_ids: list[int]) -> bytes:
        return self._tokenizer.decode(token_ids).encode()


class Marks:
    """Gives each special token that a parser looks for a character that no text can hold.

    The characters are lone surrogates. So a model that spells out `<|call|>`, say in quoting a
    user, has written text and not a marker.
    """

    def __init__(self, vocabulary: Vocabulary, markers: Iterable[str]) -> None:
        joined = "\0".join(markers)
        used = sorted(i for i in vocabulary.special if vocabulary.added[i] in joined)
        self.by_id = {token_id: chr(_FIRST_MARK + n) for n, token_id in enumerate(used)}
        self.shown = {ord(mark): vocabulary.added[i] for i, mark in self.by_id.items()}
        self.hidden = dict.fromkeys(self.shown, "")

    def apply(self, text: str) -> str:
        """`text` as a parser sees it when the model writes it with its special tokens."""
        for code, token in sorted(self.shown.items(), key=lambda item: -len(item[1])):
            text = text.replace(token, chr(code))
        return text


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
            if token_id in self._vocabulary.added:
                self.pending, self.previous = b"", None
            elif prompt_tail[-1] not in self._vocabulary.added:
                self.step(token_id)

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
