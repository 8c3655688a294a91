"""The interface of an encoder, and the choice between the plain and the tuned one."""

import functools
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from tokenizers import Tokenizer

from render_serve.protocol.rendered import TokenIds
from render_serve.render.encoding.added_tokens import Gap
from render_serve.render.encoding.fast import FastPieces, admit
from render_serve.render.encoding.stages import Encoded, Ranges, Stages, clip, encode_batch
from render_serve.render.encoding.tuned import TunedEncoder
from render_serve.render.options import RenderOptions


class Encoder(Protocol):
    def encode(
        self,
        text: str,
        *,
        add_special_tokens: bool = False,
        literal: Sequence[tuple[int, int]] = (),
        cache_salt: str | None = None,
    ) -> Encoded:
        """The IDs that `tokenizers` gives for `text`. Safe to call from several threads.

        `literal` holds sorted, disjoint character ranges. An added token that overlaps one is
        not recognised: its characters are encoded as ordinary text, with the text around them.
        """


class PlainEncoder:
    """The reference: one call to `tokenizers`, unless there are literal ranges."""

    def __init__(self, backend: Tokenizer) -> None:
        self._backend = backend
        self._stages = Stages(backend)

    def encode(
        self,
        text: str,
        *,
        add_special_tokens: bool = False,
        literal: Sequence[tuple[int, int]] = (),
        cache_salt: str | None = None,
    ) -> Encoded:
        if literal:
            return Encoded(self._encode_around(text, literal, add_special_tokens))
        (ids,) = encode_batch(self._backend, [text], add_special_tokens)
        return Encoded(np.array(ids, dtype=np.uint32))

    def _encode_around(self, text: str, literal: Ranges, add_special_tokens: bool) -> TokenIds:
        body: list[int] = []
        for part in self._stages.split(text, literal):
            if isinstance(part, Gap):
                gap = text[part.start : part.stop]
                body += self._stages.encode_gap(gap, part.start == 0, clip(literal, part))
            else:
                body.append(part)
        frame = self._stages.frame(add_special_tokens)
        return np.array([i for at in frame for i in (body if at is None else [at])], np.uint32)


class EncoderParts:
    """What is costly to make of one tokenizer. Encoders with caches of their own can share it."""

    def __init__(self, backend: Tokenizer) -> None:
        self._backend = backend

    @functools.cached_property
    def stages(self) -> Stages:
        return Stages(self._backend)

    @functools.cached_property
    def fast(self) -> FastPieces | None:
        return admit(self.stages)


def make_encoder(
    backend: Tokenizer, options: RenderOptions, parts: EncoderParts | None = None
) -> Encoder:
    is_random = getattr(backend.model, "dropout", None)
    if is_random or (not options.cache and options.encoder == "tokenizers"):
        return PlainEncoder(backend)
    parts = parts or EncoderParts(backend)
    fast = parts.fast if options.encoder == "auto" else None
    return TunedEncoder(parts.stages, options.cache_size if options.cache else 0, fast)
