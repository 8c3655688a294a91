"""fastokens, for the tokenizers and the texts on which it agrees with `tokenizers`."""

import functools
import itertools
import logging
import os
import random
import re
import string
from concurrent.futures import ThreadPoolExecutor

import fastokens._native
from tokenizers import AddedToken, Tokenizer
from tokenizers.models import BPE
from tokenizers.pre_tokenizers import ByteLevel, Digits

from render_serve.render import budget, deadline
from render_serve.render.encoding.byte_level import CHAR_OF_BYTE
from render_serve.render.encoding.stages import Stages, encode_batch, pack

logger = logging.getLogger(__name__)

_SECONDS_PER_CHAR = 3e-8
# A text this long had no place to cut, and may be one word.
_UNCUT_CHARS = 1 << 13
_SECONDS_PER_UNCUT_CHAR = 4e-7
_BYTES_PER_UNCUT_BYTE = 64
# A thread keeps the space in which it merged its longest word.
_HUGE_CHARS = 1 << 18

# For an expression that it does not know, fastokens uses PCRE2. That has its own idea of a word
# and of a POSIX class, and takes U+180E for a space. Matches are also reused from the previous
# text, which is wrong if the expression looks further ahead than a character or so.
_RISKY_SYNTAX = re.compile(r"\\[wWbB]|\[:|\(\?[=!](?!\\?.\))")
_FALSE_SPACE = "\u180e"

_UTF8_BYTES = (*range(0xC0), *range(0xC2, 0xF5))
_split_numerals = Digits(individual_digits=True).pre_tokenize_str

# What pre-tokenizers tell apart: contractions, case, digits, line ends and runs of spaces.
_ASCII_PARTS = (
    *("a", "I", "the", "Word", "HTTP", "camelCase", "x" * 70, "0", "42", "1234567", "3.14"),
    *("'", "''", "'s", "'T", "'re", "'ve", "'m", "'LL", "'d", "_", "/", ".", '":', "->", "=" * 40),
    *(" ", " ", " ", "  ", " " * 37, "\n", "\n\n", "\r\n", "\t", "\v", "\0", "\x04", "\x1c"),
)
_WIDE_PARTS = (
    *"éßſKİǅʰяΩ中あア한ก٣²½Ⅷ，。’—€▁😀\x85\xa0\u200d\u2028\u3000\ufeff\ufffd",
    *("e\u0301", "\u0316", "\u1100\u1161", "\u06e0\u07fd", "कि", "\U00050000", "\U0010ffff"),
)
# Letters, marks and digits from Unicode 14 to 17 show whether the two have the same tables.
_RECENT = (
    "\u0870\u1ac1\U00016ac0\U00011f04\U00011f00\U00011f50\U0002ebf0\u1c89\u0897\U00010d40"
    "\u088f\u1acf\U00011de0\U000323b0"
)


def _with_digits_as_tokens(stages: Stages) -> Tokenizer | None:
    """For a tokenizer that splits off each numeral, one that is the same if they are all ASCII.

    fastokens has a quick scanner for ByteLevel only when that is the sole pre-tokenizer. An added
    token cuts the text just as `Digits` does, and leaves it so.
    """
    match stages.pre_tokenizers:
        case [
            {"type": "Digits", "individual_digits": True},
            {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True},
        ] if not stages.normalizers:
            model, digits = stages.backend.model, list(string.digits)
            if stages.encode_bare(digits, first=True) == [[model.token_to_id(d)] for d in digits]:
                tokenizer = Tokenizer(model)
                tokenizer.pre_tokenizer = ByteLevel(add_prefix_space=False)
                tokenizer.add_tokens([AddedToken(digit, normalized=False) for digit in digits])
                return tokenizer
    return None


@functools.cache
def _possible_numerals() -> re.Pattern[str]:
    """`tokenizers` is asked, because Python may have other Unicode tables."""
    plane = "".join(map(chr, (*range(0x80, 0xD800), *range(0xE000, 0x10000))))
    alone = "".join(piece for piece, _ in _split_numerals(plane) if len(piece) == 1)
    return re.compile(f"[{alone}\U00010000-\U0010ffff]")


def _has_wide_numeral(text: str) -> bool:
    found = {match[0] for match in _possible_numerals().finditer(text)}
    return bool(found) and len(_split_numerals("a" + "".join(found))) > 1


class FastPieces:
    def __init__(self, stages: Stages) -> None:
        # Its own pool would give every core a word cache of tens of megabytes, and spin.
        os.environ.setdefault("FASTOKENS_BPE_THREADS", "1")
        rebuilt = _with_digits_as_tokens(stages)
        tokenizer, rules = rebuilt or stages.bare_tokenizer(), stages.raw_tokens.rules
        # Whether it can be left to find added tokens, by the plainest of rules.
        self.knows_tokens = not (
            stages.normalized_tokens.rules
            or any(rule.lstrip or rule.rstrip or rule.single_word for rule in rules.values())
            or (rebuilt and any(map(str.isdigit, "".join(rules))))
        )
        if self.knows_tokens:  # As special ones, which can be turned off for a piece.
            tokenizer.add_special_tokens([AddedToken(text, normalized=False) for text in rules])
        self._tokenizer = fastokens._native.Tokenizer.from_json_str(tokenizer.to_str())
        self._ascii_numerals_only = rebuilt is not None
        self.ascii_only = False
        byte_level = any(step["type"] == "ByteLevel" for step in stages.pre_tokenizers)
        names = CHAR_OF_BYTE if byte_level else {b: f"<0x{b:02X}>" for b in range(256)}
        # `tokenizers` drops a byte that has no token, or writes `unk`. fastokens may fail on it.
        known = stages.backend.model.token_to_id
        self._missing = bytes(b for b in _UTF8_BYTES if known(names[b]) is None)
        self._misses_ascii = min(self._missing, default=128) < 128

    def accepts(self, text: str) -> bool:
        if text.isascii():
            if not self._misses_ascii:
                return True
        elif (
            self.ascii_only
            or _FALSE_SPACE in text
            or (self._ascii_numerals_only and _has_wide_numeral(text))
        ):
            return False
        if not self._missing:
            return True
        data = text.encode(errors="replace")
        return not any(map(data.__contains__, self._missing))

    def encode(self, texts: list[str]) -> dict[str, bytes]:
        """Packed IDs for those of the texts that it can be trusted with."""
        texts = list(filter(self.accepts, texts))
        sizes = list(map(len, texts))
        uncut = sum(size for size in sizes if size > _UNCUT_CHARS)
        deadline.expect(sum(sizes) * _SECONDS_PER_CHAR + uncut * _SECONDS_PER_UNCUT_CHAR)
        if uncut and max(sizes) > _HUGE_CHARS:
            size = max(map(budget.utf8_size, texts)) * _BYTES_PER_UNCUT_BYTE
            budget.require(size, "a long text with no place to split it")
            with ThreadPoolExecutor(1) as short_lived:
                return short_lived.submit(self._encode, texts).result()
        return self._encode(texts)

    def encode_whole(self, text: str) -> bytes | None:
        """The packed IDs of a short text with its added tokens, if it can be trusted with that."""
        if not self.accepts(text):
            return None
        deadline.expect(len(text) * _SECONDS_PER_CHAR)
        try:
            return bytes(self._tokenizer.encode_batch_flat([text])[0])
        except ValueError:
            return None

    def _encode(self, texts: list[str]) -> dict[str, bytes]:
        try:
            ids, offsets = self._tokenizer.encode_batch_flat(texts, split_special_tokens=True)
        except ValueError:  # Such as its regular expression engine running out of stack.
            return {}
        spans = itertools.pairwise(memoryview(offsets).cast("Q"))
        return {text: ids[4 * a : 4 * b] for text, (a, b) in zip(texts, spans, strict=True)}


def admit(stages: Stages) -> FastPieces | None:
    """Compares the two libraries on this tokenizer. None if fastokens cannot be used for it."""
    if not isinstance(stages.backend.model, BPE) or stages.first_gap_differs:
        return None
    expressions = (step.get("pattern", {}).get("Regex", "") for step in stages.pre_tokenizers)
    if any(map(_RISKY_SYNTAX.search, expressions)):
        logger.info("fastokens may misread this tokenizer's expression, so new text is slower")
        return None
    try:
        fast = FastPieces(stages)
    except ValueError as error:
        logger.info("fastokens cannot load this tokenizer, so new text is slower: %s", error)
        return None
    samples = _samples(stages)
    if not _agree(fast, stages, samples):
        fast.ascii_only = True
        if not _agree(fast, stages, samples):
            logger.info("fastokens is not exact for this tokenizer, so new text is slower")
            return None
        logger.info("fastokens is exact only on ASCII for this tokenizer, and is kept to that")
    # Without ByteLevel it is several times slower, and looking pieces up is worth its while.
    quick = any(step["type"] == "ByteLevel" for step in stages.pre_tokenizers)
    fast.knows_tokens = fast.knows_tokens and quick and _agree_on_tokens(fast, stages, samples)
    return fast


def _agree_on_tokens(fast: FastPieces, stages: Stages, samples: list[str]) -> bool:
    rng, tokens = random.Random(0), list(stages.raw_tokens.rules)
    texts = list(filter(fast.accepts, samples))
    wholes = ["".join(tokens)]
    for token in rng.choices(tokens, k=200) if tokens else ():
        (first, second), cut = rng.sample(texts, 2), rng.randrange(len(token))
        wholes.append(f"{first}{token}{second}{token[:cut]}{rng.choice(tokens)}{token[cut:]}")
    wholes = list(filter(fast.accepts, wholes))
    expected = map(pack, encode_batch(stages.backend, wholes))
    return list(map(fast.encode_whole, wholes)) == list(expected)


def _agree(fast: FastPieces, stages: Stages, samples: list[str]) -> bool:
    texts = list(filter(fast.accepts, samples))
    # Longer texts take other code, which also depends on the processor.
    groups = (texts, list(filter(str.isascii, texts)))
    texts += ["".join(group[::step]) for group in groups for step in (11, 53) if group]
    expected = map(pack, stages.encode_bare(texts, first=True))
    return bool(texts) and fast.encode(texts) == dict(zip(texts, expected, strict=True))


def _samples(stages: Stages) -> list[str]:
    rng = random.Random(0)
    size = stages.backend.get_vocab_size(with_added_tokens=False)
    # The end of a vocabulary is where tokens that no merge leads to are usually put.
    ids = [*rng.sample(range(size), min(size, 500)), *range(max(0, size - 100), size)]
    words = [stages.backend.decode([i], skip_special_tokens=False) for i in ids]
    words += itertools.islice(stages.raw_tokens.rules, 50)  # In a piece, they are plain text.
    samples = [*words, *(f"a{c}'s 1{c}11.{c} {c}A" for c in (*_RECENT, *map(chr, range(256))))]
    for parts in (_ASCII_PARTS, _ASCII_PARTS + _WIDE_PARTS, _ASCII_PARTS * 10 + tuple(words)):
        samples += ["".join(rng.choices(parts, k=k)) for k in (2, 5, 24) for _ in range(60)]
    return samples
