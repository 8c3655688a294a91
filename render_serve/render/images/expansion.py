"""Puts each image's text in its placeholder's place, and finds its tokens afterwards.

The text is expanded before it is encoded, as transformers does it: Gemma 3's newlines join those
beside them.
"""

import bisect
import functools
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from render_serve.protocol.errors import RenderError, refuse
from render_serve.protocol.images import ImageFile, ImageSpan
from render_serve.protocol.rendered import TokenIds
from render_serve.render import budget, turns
from render_serve.render.encoding.stages import Ranges, overlaps
from render_serve.render.images.processor import ImageProcessor, UnknownProcessor

_SIZES = 32  # Expansions that are kept. A client's screenshots have few sizes.
_CHAR_BYTES = 8  # In the prompt, which may take four bytes a character, and in its segments.


class Edge(NamedTuple):
    """What an expansion has before its first embedding, or after its last."""

    text: str
    ids: list[int]


class Expansion(NamedTuple):
    text: str
    embeds: int
    lead: Edge
    trail: Edge


class Expander:
    def __init__(
        self,
        processor: ImageProcessor,
        encode: Callable[[str], list[int]],
        decode: Callable[[list[int]], str],
    ) -> None:
        self.processor = processor
        self._encode, self._decode = encode, decode
        self._placeholder_id, self._embed_id = map(
            self._token, (processor.placeholder, processor.embed)
        )
        self._of_size = functools.lru_cache(_SIZES)(self._expansion)
        self._inner_ids = functools.lru_cache(_SIZES)(self._encode_inner)

    def _token(self, text: str) -> int:
        once, twice = self._encode(text), self._encode(2 * text)
        if len(once) != 1 or twice != 2 * once:
            why = f"the tokenizer has no token {text} for its processor, {self.processor.name}"
            raise UnknownProcessor(why)
        return once[0]

    def of_file(self, file: ImageFile, param: str) -> Expansion:
        try:
            return self._of_size(file.width, file.height)
        except ValueError as error:
            refuse(param, str(error))

    def _expansion(self, width: int, height: int) -> Expansion:
        text, embed = self.processor.expand(width, height), self.processor.embed
        if embed not in text:
            raise ValueError(f"is an image of {width}x{height} pixels, which gives no tokens")
        edges = text.partition(embed)[0], text.rpartition(embed)[2]
        lead, trail = (Edge(edge, self._encode(edge) if edge else []) for edge in edges)
        return Expansion(text, text.count(embed), lead, trail)

    def _encode_inner(self, expansion: str) -> TokenIds:
        """From the first embedding to the last."""
        embed = self.processor.embed
        inner = expansion[expansion.index(embed) : expansion.rindex(embed)] + embed
        return np.array(self._encode(inner), np.uint32)

    def expand(
        self, text: str, literal: Ranges, sizes: Sequence[tuple[int, int]]
    ) -> tuple[str, Ranges, Ranges]:
        """The text, `literal` in it, and each image's place. A literal placeholder stays."""
        length, places = len(self.processor.placeholder), list(self._places(text, literal))
        if len(places) != len(sizes):
            raise RenderError(
                f"the chat template writes {self.processor.placeholder} {len(places)} times, "
                f"and the number of images is {len(sizes)}",
                param="messages",
            )
        fills = [self._of_size(*size).text for size in sizes]
        moves = [*accumulate((len(fill) - length for fill in fills), initial=0)]
        budget.require(moves[-1] * _CHAR_BYTES, "the images' tokens", "messages")
        turns.hold(moves[-1] * (1 if text.isascii() else 4))
        gaps = zip([0, *(at + length for at in places)], [*places, len(text)], strict=True)
        pieces = [
            p for (a, b), fill in zip(gaps, [*fills, ""], strict=True) for p in (text[a:b], fill)
        ]
        shifts = (moves[bisect.bisect(places, start)] for start, _ in literal)
        moved = [(a + shift, b + shift) for (a, b), shift in zip(literal, shifts, strict=True)]
        filled = [(at + moves[n], at + length + moves[n + 1]) for n, at in enumerate(places)]
        return "".join(pieces), moved, filled

    def _places(self, text: str, literal: Ranges) -> Iterator[int]:
        placeholder, at = self.processor.placeholder, 0
        while (at := text.find(placeholder, at)) >= 0:
            if not overlaps(literal, at, at + len(placeholder)):
                yield at
            at += len(placeholder)

    def spans(
        self, ids: TokenIds, files: Sequence[tuple[ImageFile, str]], param: str, given: bool
    ) -> list[ImageSpan]:
        """`files` has each image with its path. `param` is to blame for IDs that do not fit.

        `given` IDs were not all made from these images. Another shape may have as many embeddings.
        """
        expansions = [self.of_file(*file) for file in files]
        places = np.flatnonzero(ids == self._embed_id)
        if len(places) != (total := sum(expansion.embeds for expansion in expansions)):
            why = f"the prompt has {len(places)} {self.processor.embed} tokens"
            raise RenderError(f"{why}, and its images need {total}", param=param)
        spans: list[ImageSpan] = []
        done = end = 0
        for (file, path), (text, embeds, lead, trail) in zip(files, expansions, strict=True):
            first, last = int(places[done]), int(places[done + embeds - 1]) + 1
            if given and not np.array_equal(ids[first:last], self._inner_ids(text)):
                refuse(param, f"has other tokens from {first} on than the image at {path}")
            # Two images may share the token between them. It counts for the first.
            start, end, done = max(first - len(lead.ids), end), last + len(trail.ids), done + embeds
            head, tail = ids[start:first].tolist(), ids[last:end].tolist()
            bare = [self._placeholder_id]
            if head != lead.ids:
                said = self._decode(head)
                if spans and spans[-1].end == start and len(said) < len(lead.text):
                    spans[-1] = self._without(spans[-1], lead.text.removesuffix(said))
                elif said.endswith(lead.text):
                    bare[:0] = self._encode(said.removesuffix(lead.text))
            if tail != trail.ids:
                bare += self._encode(self._decode(tail).removeprefix(trail.text))
            spans.append(ImageSpan(file, start, end, self._embed_id, bare, path))
        return spans

    def framed(self, ids: TokenIds, spans: Sequence[ImageSpan]) -> Iterator[ImageSpan]:
        """With the marker that a template may write on each side, such as `<|vision_start|>`."""
        edges = {edge for span in spans for edge in (span.start, span.end - 1)}

        def is_marker(at: int) -> bool:
            is_free = 0 <= at < len(ids) and at not in edges
            return is_free and self._decode([int(ids[at])]) in self.processor.markers

        for span in spans:
            start, end = span.start - is_marker(span.start - 1), span.end + is_marker(span.end)
            yield span._replace(start=start, end=end)

    def _without(self, span: ImageSpan, ending: str) -> ImageSpan:
        """For a span whose last token holds text that the next image brings."""
        text = self._decode(list(span.unexpanded))
        return span._replace(unexpanded=self._encode(text.removesuffix(ending)))
