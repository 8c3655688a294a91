"""What each token ID stands for, worked out on first use so that start-up costs nothing."""

import json
import re
from collections.abc import Iterable

from tokenizers import Tokenizer

# Decoders under which a token's text depends on no neighbour, but only on being the first.
_CONTEXT_FREE = {"ByteLevel", "ByteFallback", "Fuse", "Metaspace", "Replace", "Strip"}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_FIRST_MARK = 0xDD00


def _byte_level_alphabet() -> dict[str, int]:
    """Printable bytes stand for themselves, and the rest take the code points from 256 up."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    return {chr(b): b for b in printable} | {chr(256 + i): b for i, b in enumerate(others)}


BYTE_OF_CHAR = _byte_level_alphabet()


def _decoder_types(backend: Tokenizer) -> set[str]:
    if backend.decoder is None:
        return set()
    pending, types = [json.loads(backend.decoder.__getstate__())], set()
    while pending:
        step = pending.pop()
        pending += step.get("decoders", ())
        types.add(step["type"])
    return types - {"Sequence"}


class Vocabulary:
    """Safe to share between threads."""

    def __init__(self, backend: Tokenizer) -> None:
        self._backend = backend
        added = backend.get_added_tokens_decoder()
        self.added = {token_id: token.content for token_id, token in added.items()}
        self.added_ids = {content: token_id for token_id, content in self.added.items()}
        self.special = frozenset(token_id for token_id, token in added.items() if token.special)
        types = _decoder_types(backend)
        self._byte_level = "ByteLevel" in types
        self.byte_fallback = "ByteFallback" in types
        self._context_free = types <= _CONTEXT_FREE
        # Ordinary tokens seen so far that are whole characters wherever they stand but first.
        self.texts: dict[int, str] = {}

    def piece(self, token_id: int, previous: int | None) -> bytes:
        """What `token_id` adds after `previous`, or at the start. Empty if there is no such ID."""
        token = self._backend.id_to_token(token_id) if 0 <= token_id < 1 << 32 else None
        if token is None:
            return b""
        if self._byte_level:
            known = all(char in BYTE_OF_CHAR for char in token)
            data = bytes(BYTE_OF_CHAR[char] for char in token) if known else token.encode()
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

    def has(self, token_id: int) -> bool:
        return 0 <= token_id < 1 << 32 and self._backend.id_to_token(token_id) is not None

    def _decode(self, token_ids: list[int]) -> bytes:
        text: str = self._backend.decode(token_ids, skip_special_tokens=False)
        return text.encode()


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
