"""What a worker's two processes tell each other. The HTTP side numbers sequences and questions.

HTTP to engine          Engine to HTTP
Admit                   one Verdict, and after a good one, outputs in each Report
Close                   (follows every Admit, however the sequence ends)
Truncate, TakeSnapshot  Answer, until one is the last
                        Report, after each step and now and then while idle
                        Failed, and no Report after it
"""

import pickle
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import msgspec

from render_serve.protocol.engine import TokenDelta, TokenRequest
from render_serve.protocol.errors import ServeError
from render_serve.protocol.images import ImageSpan
from render_serve.protocol.rendered import TokenIds

# Its hash, its parent's, its tokens as native uint32, its salt, its adapter, and for each image
# that it overlaps, the digest and the start less the block's. A plain tuple pickles fastest.
Block: TypeAlias = tuple[int, int | None, bytes, str | None, str | None, Sequence[tuple[str, int]]]
Change: TypeAlias = Block | int  # A block that was stored, or the hash of one that was removed.

_REQUEST_PARTS = ("token_ids", "images")
_SAMPLING_PARTS = ("logit_bias", "stop_token_ids", "structured_outputs")

# Pickle takes a microsecond for each named tuple, and a step with logprobs has a thousand.
_encode = msgspec.msgpack.Encoder(enc_hook=pickle.dumps).encode
_decode = msgspec.msgpack.Decoder(list[tuple[int, TokenDelta | bytes]]).decode


class EngineFacts(NamedTuple):
    """The engine's first message, once it has loaded."""

    max_model_len: int
    vocab_size: int
    block_size: int
    num_blocks: int
    max_num_seqs: int
    kernels: str
    weights: str
    adapters: dict[str, str]  # The identity of each one's files, by name.
    has_grammars: bool
    has_images: bool


class Admit(NamedTuple):
    number: int
    request: TokenRequest  # Without its parts.
    keys: list[int]  # Of its parts.
    parts: dict[int, Any]  # Those that the engine does not hold yet.

    def whole(self, held: dict[int, Any]) -> TokenRequest:
        """Adds the new parts to `held`."""
        held.update(self.parts)
        parts = map(held.__getitem__, self.keys)
        return _with_parts(self.request, parts)


class Close(NamedTuple):
    number: int
    unused: list[int]  # The keys of parts that no open sequence has any more.


class Truncate(NamedTuple):
    number: int
    token_ids: TokenIds
    keep: int
    cache_salt: str | None
    images: Sequence[ImageSpan]
    adapter: str | None


class TakeSnapshot(NamedTuple):
    number: int


class Verdict(NamedTuple):
    number: int
    refusal: ServeError | None


class Answer(NamedTuple):
    """The first comes right after the `Report` of the cache that they describe."""

    number: int
    blocks: list[Block]
    last: bool


class Totals(NamedTuple):
    preemptions: int = 0
    encoded_tiles: int = 0
    skipped_tiles: int = 0


class Report(NamedTuple):
    outputs: bytes  # See `pack_outputs`.
    changes: list[Change]
    computed: dict[int, int]  # Tokens, for each sequence that holds blocks.
    kv_usage: float
    totals: tuple[int, int, int]  # The fields of `Totals`.
    began: float  # When its step did, by `perf_counter`, which all processes share.


class Failed(NamedTuple):
    cause: str


def pack_outputs(outputs: list[tuple[int, TokenDelta | ServeError]]) -> bytes:
    return _encode(outputs)


def unpack_outputs(data: bytes) -> Iterator[tuple[int, TokenDelta | ServeError]]:
    for number, result in _decode(data):
        yield number, pickle.loads(result) if isinstance(result, bytes) else result


class SharedParts:
    """Sends each large part of a request once, so that `n` multiplies no picture and no schema.

    A part's key is its `id`, which is unique while this object holds the part.
    """

    def __init__(self) -> None:
        self._parts: dict[int, list[Any]] = {}  # By sequence.
        self._users: Counter[int] = Counter()

    def admit(self, number: int, request: TokenRequest) -> Admit:
        parts = [getattr(request, name) for name in _REQUEST_PARTS]
        parts += [getattr(request.sampling, name) for name in _SAMPLING_PARTS]
        new = {id(part): part for part in parts if id(part) not in self._users}
        keys = list(map(id, parts))
        self._parts[number] = parts
        self._users.update(keys)
        unread: dict[str, Any] = {"segments": (), "stop_hints": (), "trace_headers": {}}
        bare = _with_parts(request, iter([None] * len(parts)), origin=None, **unread)
        return Admit(number, bare, keys, new)

    def close(self, number: int) -> Close | None:
        """None if it is closed already."""
        if number not in self._parts:
            return None
        keys = list(map(id, self._parts.pop(number)))
        self._users.subtract(keys)
        unused = [key for key in dict.fromkeys(keys) if not self._users[key]]
        for key in unused:
            del self._users[key]
        return Close(number, unused)


def _with_parts(request: TokenRequest, parts: Iterator[Any], **others: Any) -> TokenRequest:
    own = {name: next(parts) for name in _REQUEST_PARTS}
    sampling = replace(request.sampling, **{name: next(parts) for name in _SAMPLING_PARTS})
    return replace(request, sampling=sampling, **own, **others)
