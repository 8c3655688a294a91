"""Decodes KV cache events: ours, vLLM's and SGLang's, as maps or as the older arrays."""

import re
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import msgspec
import numpy as np

from render_serve.backends.sglang_images import read_label
from render_serve.fingerprint.blocks import IMAGE_UUID_PREFIX
from render_serve.protocol.rendered import TokenIds

# An engine's own name for a block. It is never recomputed, only matched with later events.
Handle: TypeAlias = int | bytes

GPU, HOST, STORAGE = range(3)
GROUPS = 64  # Later cache groups are left out.
RECURRENT, WHOLE_PREFIX = 0, 2**40  # Windows: one state, or every block.


class ImagePiece(NamedTuple):
    """The part of an image that lies in one of an event's blocks."""

    block: int
    digest: str
    begins: bool  # False if the image may have begun in the block before.


class Stored(NamedTuple):
    handles: Sequence[Handle]
    parent: Handle | None
    token_ids: TokenIds
    block_size: int
    cache_salt: str | None = None
    group: int = 0  # Hybrid models keep several caches, and report each.
    copies: bool = False  # Whether a block that is already known is now held once more.
    adapter: str | None = None
    names_adapters: bool = False  # Whether the event shows that its engine names them.
    images: Sequence[ImagePiece] = ()  # In order.


class Sparse(NamedTuple):
    """Blocks on the GPU, of layers that need only the `window` tokens before where they resume."""

    handles: Sequence[Handle]
    group: int
    block_size: int
    window: int
    from_start: bool  # Whether they are a prompt's first blocks, with none left out.


class Offloaded(NamedTuple):
    handles: Sequence[Handle]
    group: int
    tier: int
    chunked: bool  # Whether each handle ends a chunk, which is loaded whole or not at all.
    content: Stored | None = None  # If the event has tokens. Its handles end with `handles`.


class Removed(NamedTuple):
    handles: Sequence[Handle]
    group: int = 0
    tier: int = GPU


class Cleared(NamedTuple):
    pass


class Unusable(NamedTuple):
    """Blocks were stored in a place, or by layers, whose rules for reuse are unknown."""


Event: TypeAlias = Stored | Sparse | Offloaded | Removed | Cleared | Unusable


class EventBatch(NamedTuple):
    events: Sequence[Event]
    boot_id: str | None = None


class BadEvents(ValueError):
    """The payload is in no known form, so the publisher's cache is no longer known."""


class _Wire(msgspec.Struct, gc=False):
    """The fields are checked only once it is known that the event matters."""

    type: str
    block_hashes: Any = None
    parent_block_hash: Any = None
    token_ids: Any = None
    block_size: Any = None
    lora_id: Any = None
    medium: Any = None
    lora_name: Any = msgspec.UNSET
    extra_keys: Any = None
    group_idx: Any = msgspec.UNSET
    kv_cache_spec_kind: Any = None
    kv_cache_spec_sliding_window: Any = None
    cache_salt: Any = None
    mm_routing_spans: Any = None
    ownership: Any = None
    locality: Any = None


_Items: TypeAlias = list[_Wire | list[Any]]


class _Batch(msgspec.Struct, array_like=True, gc=False):
    timestamp: Any
    events: _Items
    rank: Any = None
    boot_id: Any = None


_decode_batch = msgspec.msgpack.Decoder(_Batch).decode
_UNREADABLE = (ValueError, TypeError, OverflowError, RecursionError)
_HANDLE_TYPES = frozenset({int, bytes})
_STORED = ("block_hashes", "parent_block_hash", "token_ids", "block_size", "lora_id", "medium")
_GROUP = ("group_idx", "kv_cache_spec_kind", "kv_cache_spec_sliding_window")
_ARRAY_FIELDS = {
    "BlockStored": (*_STORED, "lora_name", "extra_keys", *_GROUP),
    "BlockRemoved": ("block_hashes", "medium", "group_idx"),
}
_WHOLE_PREFIX_KINDS = (None, "full_attention", "mla_attention", "sink_full_attention")
_WINDOW_KINDS = ("sliding_window", "sliding_window_mla")
_VLLM_TIERS = {"CPU": HOST, "STORAGE": STORAGE}
_TIERS = _VLLM_TIERS | {"CPU_PINNED": HOST, "DISK": STORAGE, "EXTERNAL": STORAGE}
# In no prompt, so neither its block nor a later one can match. It stands for an unnamed image, say.
_FOREIGN = 2**32 - 1
# What we sent as `uuid`. vLLM may put a tag before it, and before that an adapter's name or hash.
_OUR_IMAGE = re.compile(rf"(?:.*:)?{IMAGE_UUID_PREFIX}([0-9a-f]{{64}})")


def unpack(payload: bytes) -> Any:
    try:
        return msgspec.msgpack.decode(payload)
    except _UNREADABLE as error:
        raise BadEvents(f"not msgpack: {error}") from error


def decode_batch(payload: bytes) -> EventBatch:
    try:
        batch = _decode_batch(payload)
    except _UNREADABLE as error:
        raise BadEvents(f"not a msgpack array of a timestamp and events: {error}") from error
    boot_id = batch.boot_id
    return EventBatch(_events(batch.events), boot_id if isinstance(boot_id, str) else None)


def decode_events(items: object) -> list[Event]:
    try:
        wire = msgspec.convert(items, _Items)
    except msgspec.ValidationError as error:
        raise BadEvents(f"not an array of events: {error}") from error
    return _events(wire)


def _events(items: _Items) -> list[Event]:
    """Leaves out unknown event types, and joins removals: vLLM writes one for each block."""
    events: list[Event] = []
    removed, removed_group = list[Handle](), None
    for item in items:
        if isinstance(item, list):
            item = _from_array(item)
        if (kind := item.type) not in _ARRAY_FIELDS:
            if kind == "AllBlocksCleared":
                events.append(Cleared())
                removed_group = None
            continue
        handles, group = item.block_hashes, item.group_idx or 0
        if item.medium in (None, "GPU") and item.locality != "REMOTE":
            tier: int | None = GPU
        else:
            tier = _tier(item)
        # An owner is a store beside the engine, with rules of its own.
        if tier is None or item.ownership is not None:
            if kind == "BlockStored":
                events.append(Unusable())
            continue
        if not isinstance(handles, list) or not _HANDLE_TYPES.issuperset(map(type, handles)):
            raise BadEvents("block_hashes must be an array of integers or byte strings")
        if not isinstance(group, int) or group < 0:
            raise BadEvents("group_idx must be an integer, and not negative")
        if kind == "BlockStored":
            removed_group = None
            if group >= GROUPS:
                events.append(Unusable())
            elif tier != GPU:
                events.append(_offloaded(item, handles, group, tier))
            elif item.kv_cache_spec_kind not in _WHOLE_PREFIX_KINDS:
                events.append(_sparse(item, handles, group))
            elif handles:
                events.append(_stored(item, handles, group))
        elif tier != GPU:
            events.append(Removed(handles, group, tier))
        elif group == removed_group:
            removed += handles
        else:
            removed, removed_group = handles, group
            events.append(Removed(removed, group))
    return events


def _from_array(item: list[Any]) -> _Wire:
    match item:
        case [str(kind), *values]:
            return _Wire(kind, **dict(zip(_ARRAY_FIELDS.get(kind, ()), values, strict=False)))
    raise BadEvents("an event must be a map with a type, or an array that starts with one")


def _tier(item: _Wire) -> int | None:
    """Storage that is remote still serves its publisher, and other memory does not."""
    tier = _TIERS.get(item.medium) if isinstance(item.medium, str) else None
    return tier if item.locality != "REMOTE" or tier == STORAGE else None


def _sparse(item: _Wire, handles: list[Handle], group: int) -> Sparse | Unusable:
    """vLLM leaves out the handles of the blocks that it does not keep, but not their tokens."""
    kind, size, window = item.kv_cache_spec_kind, item.block_size, item.kv_cache_spec_sliding_window
    if kind == "mamba":
        window = RECURRENT
    elif kind not in _WINDOW_KINDS or not isinstance(window, int) or window < 1:
        return Unusable()
    if not isinstance(size, int) or size < 1 or not isinstance(item.token_ids, list):
        raise BadEvents("block_size must be a positive integer, and token_ids an array")
    gapless = len(item.token_ids) == size * len(handles) > 0
    return Sparse(handles, group, size, window, gapless and item.parent_block_hash is None)


def _offloaded(item: _Wire, handles: list[Handle], group: int, tier: int) -> Offloaded | Unusable:
    chunked, size, tokens = item.medium in _VLLM_TIERS, item.block_size, item.token_ids
    if not (isinstance(tokens, list) and isinstance(size, int) and handles and tokens):
        return Offloaded(handles, group, tier, chunked)
    if chunked and item.group_idx is msgspec.UNSET:  # From LMCache, with its own chunks.
        return Unusable()
    whole = item.kv_cache_spec_kind in _WHOLE_PREFIX_KINDS and len(tokens) == size * len(handles)
    content = _stored(item, handles, group) if whole else None
    # Chunks that begin alike share handles, so only the last one tells which is held.
    return Offloaded(handles[-1:] if chunked else handles, group, tier, chunked, content)


def _stored(item: _Wire, handles: list[Handle], group: int) -> Stored:
    parent, size = item.parent_block_hash, item.block_size
    if parent is not None and not isinstance(parent, (int, bytes)):
        raise BadEvents("parent_block_hash must be an integer, a byte string or nil")
    token_ids = _token_ids(item.token_ids)
    if not isinstance(size, int) or size < 1 or len(token_ids) != size * len(handles):
        raise BadEvents("token_ids must hold block_size tokens for each block")
    salt, extra_keys = item.cache_salt, item.extra_keys or []
    if not (salt is None or isinstance(salt, str)) or not isinstance(extra_keys, list):
        raise BadEvents("cache_salt must be a string, and extra_keys an array")
    names_adapters = item.lora_name is not msgspec.UNSET
    adapter = item.lora_name if names_adapters else None
    if not (adapter is None or isinstance(adapter, str)):
        raise BadEvents("lora_name must be a string")
    if adapter is None and item.lora_id is not None:
        token_ids[0] = _FOREIGN
    images = _labelled(item.mm_routing_spans, token_ids, size) if item.mm_routing_spans else []
    # vLLM's keys for a block are the adapter's name, a pair for each image, and then the salt.
    plain = None if adapter is None else [adapter]
    has_keys = extra_keys.count(plain) < len(extra_keys)
    for position, keys in enumerate(extra_keys[: len(handles)]) if has_keys else ():
        if plain and isinstance(keys, list) and keys[:1] == plain:
            keys = keys[1:]
        for key in keys if isinstance(keys, list) else () if keys is None else (None,):
            match key:
                case [str(name), int(offset)] if ours := _OUR_IMAGE.fullmatch(name):
                    if offset < size:  # A drafter's keys reach into the next block.
                        images.append(ImagePiece(position, ours[1], offset >= 0))
                case str() if position == 0 and parent is None and key is keys[-1]:
                    salt = key
                case _:
                    token_ids[position * size] = _FOREIGN
    # vLLM, which alone names a group, may hold a block several times and reports each removal. Its
    # reports of reuse look like stores from a prompt's start, so those cannot count: a copy too few
    # is mended by the next report, and one too many would stay for good.
    copies = parent is not None and item.group_idx is not msgspec.UNSET
    return Stored(
        handles, parent, token_ids, size, salt, group, copies, adapter, names_adapters, images
    )


def _labelled(spans: object, token_ids: TokenIds, size: int) -> list[ImagePiece]:
    """Puts our IDs in place of SGLang's pad values. Those without a label of ours match nothing."""
    images = []
    for position, block in enumerate(spans) if isinstance(spans, list) else ():
        at = position * size
        for span in block if isinstance(block, list) and at < len(token_ids) else ():
            match span:
                case [int(start), int(length), str(text)] if ours := read_label(text):
                    if 0 <= start < start + length <= size:
                        token_ids[at + start : at + start + length] = ours[0]
                        images.append(ImagePiece(position, ours[1], start > 0))
    return images


def _token_ids(values: object) -> TokenIds:
    if not isinstance(values, list):
        raise BadEvents("token_ids must be an array")
    try:
        return np.frombuffer(array("I", values), np.uint32)
    except (TypeError, OverflowError):
        pass
    try:
        if values and isinstance(values[0], list):  # With EAGLE: each token and the next.
            values = [first for first, _ in values]
        # SGLang writes an image as values of up to 63 bits.
        wide = np.frombuffer(array("Q", values), np.uint64)
    except (TypeError, ValueError, OverflowError) as error:
        raise BadEvents("token_ids must be unsigned integers") from error
    return np.minimum(wide, _FOREIGN).astype(np.uint32)
