"""A tokenizer's pipeline taken apart, so that a part of a text can be encoded by itself.

`tokenizers` first cuts the text at the added tokens that are not normalised. It then treats
each gap alone: it normalises it, cuts it at the other added tokens, and encodes what is left.
A gap's IDs therefore depend only on its text and, for Metaspace, on whether it comes first.
"""

import array
import bisect
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from tokenizers import AddedToken, Tokenizer
from tokenizers.models import WordLevel

from render_serve.fingerprint.facts import flatten_steps
from render_serve.protocol.errors import RenderError
from render_serve.protocol.rendered import Segment, TokenIds
from render_serve.render import budget, deadline
from render_serve.render.encoding.added_tokens import AddedTokens, Gap, Rule, token_finder

Ranges: TypeAlias = Sequence[tuple[int, int]]
Step: TypeAlias = dict[str, Any]

_SECONDS_PER_CHAR = 4e-7  # Roughly, for `tokenizers`.
_BYTES_PER_BYTE = 160  # It keeps a string and offsets for each word, and for each token.
_BODY = 0xFFFF_FFFF


class Encoded(NamedTuple):
    ids: TokenIds  # May be read-only.
    cached_tokens: int = 0
    segments: Sequence[Segment] = ()  # Empty if the encoder does not keep them.


def pack(ids: list[int]) -> bytes:
    return array.array("I", ids).tobytes()


def expect_tokenizers(texts: Sequence[str], share: float = 1) -> None:
    """Call this before `tokenizers` encodes `texts`, or does that share of the work."""
    size = sum(map(budget.utf8_size, texts)) * share
    budget.require(int(size * _BYTES_PER_BYTE), "a long text with no place to split it")
    deadline.expect(size * _SECONDS_PER_CHAR)


def encode_batch(
    tokenizer: Tokenizer, texts: list[str], add_special_tokens: bool = False
) -> list[list[int]]:
    expect_tokenizers(texts)
    try:
        encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
    except BaseException as error:
        # Its regular expression engine gives up on, say, ten million spaces in a row. That
        # arrives as a Rust panic, whose class cannot be imported and is not an `Exception`.
        if type(error).__name__ != "PanicException":
            raise
        raise RenderError(f"the model's tokenizer cannot encode this text: {error}") from None
    return [encoding.ids for encoding in encodings]


def overlaps(ranges: Ranges, start: int, stop: int) -> bool:
    at = bisect.bisect_right(ranges, start, key=lambda span: span[1])
    return at < len(ranges) and ranges[at][0] < stop


def clip(ranges: Ranges, gap: Gap) -> Ranges:
    """The ranges that touch `gap`, counted from its start."""
    low = bisect.bisect_right(ranges, gap.start, key=lambda span: span[1])
    high = bisect.bisect_left(ranges, gap.stop, key=lambda span: span[0])
    return [(start - gap.start, stop - gap.start) for start, stop in ranges[low:high]]


class Stages:
    def __init__(self, backend: Tokenizer) -> None:
        self.backend = backend
        # The same pipeline around a one-word model: cheap to serialise and to copy.
        shell = Tokenizer(WordLevel({"": _BODY}, unk_token=""))
        shell.post_processor = backend.post_processor
        self._frames = [shell.encode("a", add_special_tokens=add).ids for add in (False, True)]
        shell = token_finder([])
        shell.normalizer, shell.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        layout = json.loads(shell.to_str())
        self.normalizers = flatten_steps(layout["normalizer"])
        self.pre_tokenizers = flatten_steps(layout["pre_tokenizer"])
        later = [
            {**step, "prepend_scheme": "never"} if step.get("prepend_scheme") == "first" else step
            for step in self.pre_tokenizers
        ]
        self.first_gap_differs = later != self.pre_tokenizers
        layout["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": later}
        pre_tokenizers = Tokenizer.from_str(json.dumps(layout)).pre_tokenizer, shell.pre_tokenizer
        self._bare = [self._assemble(backend.normalizer, step) for step in pre_tokenizers]
        self._bare_normalized = [self._assemble(None, step) for step in pre_tokenizers]

        added: dict[int, AddedToken] = backend.get_added_tokens_decoder()
        rules: list[dict[str, Rule]] = [{}, {}]
        for token_id, token in sorted(added.items()):
            text = self._normalize(token.content) if token.normalized else token.content
            rule = Rule(token_id, token.lstrip, token.rstrip, token.single_word)
            rules[token.normalized].setdefault(text, rule)
        self.raw_tokens, self.normalized_tokens = map(AddedTokens, rules)
        self._finder = token_finder([])
        self._finder.normalizer = backend.normalizer
        self._finder.add_tokens([token for token in added.values() if token.normalized])
        self._special = {i: token.content for i, token in added.items() if token.special}

    def frame(self, add_special_tokens: bool) -> list[int | None]:
        """What the post-processor makes of a text, with None in the place of its IDs."""
        return [None if i == _BODY else i for i in self._frames[add_special_tokens]]

    def split(self, text: str, literal: Ranges) -> Iterator[int | Gap]:
        if not literal:
            return self.raw_tokens.split(text)
        return self.raw_tokens.split(text, lambda start, stop: overlaps(literal, start, stop))

    def encode_gap(self, text: str, first: bool, literal: Ranges = ()) -> list[int]:
        """The IDs of a gap from `split`. `first` says that it starts the whole text."""
        ids = self._encode_gap(text, first, literal)
        return self._spell_out(ids, text) if literal else ids

    def encode_bare(self, texts: list[str], first: bool) -> list[list[int]]:
        """The IDs of gaps that hold no added token of either kind."""
        return encode_batch(self._bare[first], texts)

    def bare_tokenizer(self) -> Tokenizer:
        """A new one like that behind `encode_bare`."""
        return self._assemble(self.backend.normalizer, self.backend.pre_tokenizer)

    def holds_normalized_token(self, gap: str) -> bool:
        tokens = self.normalized_tokens
        return bool(tokens.rules and tokens.is_in(self._normalize(gap)))

    def _encode_gap(self, text: str, first: bool, literal: Ranges) -> list[int]:
        """With literal ranges, added tokens are marked as `~id`, so that they are not spelled."""
        if not self.holds_normalized_token(text):
            return self.encode_bare([text], first)[0]
        expect_tokenizers([text])
        normalized = self._normalize(text)
        found = self._finder.encode_batch([text])[0]  # Unlike `encode`, it frees the GIL.
        spans = (span for i, span in zip(found.ids, found.offsets, strict=True) if i)

        def is_literal(start: int, stop: int) -> bool:
            start, stop = next(spans, (0, 0))
            stripped = text[start:stop].strip() or text[start:stop]
            start = text.index(stripped, start)
            return overlaps(literal, start, start + len(stripped))

        ids: list[int] = []
        for part in self.normalized_tokens.split(normalized, is_literal if literal else None):
            if isinstance(part, Gap):
                tokenizer = self._bare_normalized[first and part.start == 0]
                ids += encode_batch(tokenizer, [normalized[part.start : part.stop]])[0]
            else:
                ids.append(~part if literal else part)
        return ids

    def _spell_out(self, ids: list[int], text: str) -> list[int]:
        """A Unigram model has its special tokens as pieces, and would bring them back."""
        spelled: list[int] = []
        for token_id in ids:
            content = self._special.get(token_id, "")
            if len(content) > 1 and content in text:
                halves = (content[:1], content[1:])
                spelled += [t.id for half in halves for t in self.backend.model.tokenize(half)]
            else:
                spelled.append(~token_id if token_id < 0 else token_id)
        return spelled

    def _normalize(self, text: str) -> str:
        if not self.normalizers:
            return text
        expect_tokenizers([text], 1 / 4)
        return str(self.backend.normalizer.normalize_str(text))

    def _assemble(self, normalizer: Any, pre_tokenizer: Any) -> Tokenizer:
        tokenizer = Tokenizer(self.backend.model)  # Shares the model's memory.
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
        return tokenizer
