"""Cuts a long stretch of ordinary text where that provably changes no ID.

A cut lies between two characters. It is followed through the pipeline: each step must treat the
two sides apart, until one splits the text there, or until a BPE model that has no token across
it. A step that is not understood allows no cut.
"""

import functools
import re
import unicodedata

from tokenizers.models import BPE

from render_serve.render.encoding.regex_cuts import SplitPattern, Unsupported
from render_serve.render.encoding.stages import Stages, Step
from render_serve.render.searching import search

# None of these composes with the character before it, in any normal form.
_CANDIDATE = re.compile('[a-z0-9а-я\u4e00-\u9fa5][ \n",，。]')
_TRIES = 8
_BYTE_LEVEL = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


@functools.lru_cache(maxsize=64)
def _parse(source: str) -> SplitPattern | None:
    try:
        return SplitPattern(source)
    except Unsupported:
        return None


class Cutter:
    def __init__(self, stages: Stages, chunk_chars: int) -> None:
        self._stages = stages
        self._chunk_chars = chunk_chars
        self._normalizers = stages.normalizers
        # SentencePiece's Prepend puts back the very space that the cut then leaves out.
        self._skip = 0
        match stages.normalizers:
            case [
                {"type": "Prepend", "prepend": mark},
                {"type": "Replace", "pattern": {"String": " "}, "content": content},
            ] if mark == content:
                self._normalizers, self._skip = stages.normalizers[1:], 1
        self._is_safe = functools.lru_cache(maxsize=8192)(self._prove)

    def cut(self, text: str) -> list[str]:
        """Chunks whose IDs, joined, are the text's. Appending changes only the last of them."""
        chunks: list[str] = []
        start, at, failures = 0, self._chunk_chars, 0
        while (pair := search(_CANDIDATE, text, at, 2)) and (at := pair.end()) < len(text):
            if self._is_safe(pair[0]):
                chunks.append(text[start : at - 1])
                start = at - 1 + self._skip
            elif (failures := failures + 1) % _TRIES:
                continue
            at += self._chunk_chars
        chunks.append(text[start:])
        return chunks

    def _prove(self, pair: str) -> bool:
        if (self._skip or self._stages.first_gap_differs) and pair[1] != " ":
            return False
        for step in self._normalizers:
            if (changed := _normalize(step, pair)) is None:
                return False
            pair = changed
        left, right = pair[0], pair[1]
        for step in self._stages.pre_tokenizers:
            if step["type"] == "Metaspace":
                if right not in (" ", step["replacement"]):
                    return False
                right = step["replacement"]
                splits = True if step["split"] else None
            else:
                splits = _splits(step, left, right)
            if splits is not None:
                return splits
        return right == "▁" and self._no_token_spans(left)

    def _no_token_spans(self, left: str) -> bool:
        model = self._stages.backend.model
        return (
            isinstance(model, BPE)
            and not (model.ignore_merges or model.continuing_subword_prefix)
            and not model.end_of_word_suffix
            and None not in (model.token_to_id(left), model.token_to_id("▁"))
            and left not in self._before_mark
        )

    @functools.cached_property
    def _before_mark(self) -> frozenset[str]:
        vocabulary = self._stages.backend.get_vocab(with_added_tokens=False)
        return frozenset(re.findall("(.)(?=▁)", "\n".join(vocabulary)))


def _normalize(step: Step, pair: str) -> str | None:
    match step:
        case {"type": "NFC" | "NFD" | "NFKC" | "NFKD" as form}:
            return pair if unicodedata.is_normalized(form, pair) else None
        case {"type": "Lowercase"}:
            return pair
        case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
            return pair.replace(" ", "▁")
    return None


def _splits(step: Step, left: str, right: str) -> bool | None:
    """True if the step splits at the cut, None if it passes it on unharmed, else False."""
    match step:
        case {"type": "WhitespaceSplit"}:
            return True if right in " \n" else None
        case {"type": "Digits"}:
            return True if left.isdigit() else None
        case {"type": "ByteLevel", "use_regex": True, "add_prefix_space": adds_space}:
            return (right == " " or not adds_space) and bool(_regex(_BYTE_LEVEL, left, right))
        case {"type": "Split", "pattern": {"Regex": source}, "behavior": "Isolated"}:
            return _regex(source, left, right)
        case {"type": "Split", "pattern": {"String": str(text)}, "invert": False}:
            passes = step["behavior"] == "MergedWithPrevious" and len(text) == 1
            return None if passes and text not in (left, right) else False
    return False


def _regex(source: str, left: str, right: str) -> bool | None:
    pattern = _parse(source)
    if pattern is None or not pattern.is_blind(left, right):
        return False
    return True if pattern.starts_match(right) or pattern.starts_match(left) else None
