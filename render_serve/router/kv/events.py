"""Decodes KV cache events: ours, vLLM's and SGLang's, as maps or as the older arrays."""

from array import array
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import msgspec
import numpy as np

from render_serve.protocol.rendered import TokenIds

# An engine's own name for a block. It is never recomputed, only matched with later events.
Handle: TypeAlias = int | bytes


class Stored(NamedTuple):
    handles: Sequence[Handle]
    parent: Handle | None
    token_ids: TokenIds
    block_size: int
    cache_salt: str | None = None
    group: int = 0  # Hybrid models keep several caches, and report each.
    copies: bool = False  # Whether a block that is already known is now held once more.


class Removed(NamedTuple):
    handles: Sequence[Handle]
    group: int = 0


class Cleared(NamedTuple):
    pass


class Unusable(NamedTuple):
    """Blocks were stored in a tier or in layers that cannot serve a whole prefix."""

    recurrent: bool = False


Event: TypeAlias = Stored | Removed | Cleared | Unusable


class EventBatch(NamedTuple):
    events: Sequence[Event]
    boot_id: str | None = None


class BadEvents(ValueError):
    """The payload is in no known form, so the publisher's cache is no longer known."""


_STORED = ("block_hashes", "parent_block_hash", "token_ids", "block_size", "lora_id", "medium")
_ARRAY_FIELDS = {
    "BlockStored": (*_STORED, "lora_name", "extra_keys", "group_idx", "kv_cache_spec_kind"),
    "BlockRemoved": ("block_hashes", "medium", "group_idx"),
}
_WHOLE_PREFIX_KINDS = (None, "full_attention", "mla_attention", "sink_full_attention")
# In no prompt, so neither its block nor a later one can match. It stands for an image or adapter.
_FOREIGN = 2**32 - 1


def unpack(payload: bytes) -> Any:
    try:
        return msgspec.msgpack.decode(payload)
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise BadEvents(f"not msgpack: {error}") from error


def decode_batch(payload: bytes) -> EventBatch:
    """Reads `[timestamp, events, rank, boot ID]`, of which the last two may be absent."""
    match unpack(payload):
        case [_, events, _, str(boot_id), *_]:
            return EventBatch(decode_events(events), boot_id)
        case [_, events, *_]:
            return EventBatch(decode_events(events))
    raise BadEvents("a batch must be an array of a timestamp and events")


def decode_events(items: object) -> list[Event]:
    """Leaves out unknown event types."""
    if not isinstance(items, list):
        raise BadEvents("events must be an array")
    return [event for item in items if (event := _event(_as_map(item))) is not None]


def _as_map(item: object) -> Mapping[str, Any]:
    match item:
        case {"type": str()} if isinstance(item, dict):
            return item
        case [str(kind), *values]:
            return dict(zip(_ARRAY_FIELDS.get(kind, ()), values, strict=False), type=kind)
    raise BadEvents("an event must be a map with a type, or an array that starts with one")


def _event(item: Mapping[str, Any]) -> Event | None:
    if item["type"] == "AllBlocksCleared":
        return Cleared()
    if item["type"] not in _ARRAY_FIELDS:
        return None
    if not _serves_prefixes(item):
        recurrent = item.get("kv_cache_spec_kind") == "mamba"
        return Unusable(recurrent) if item["type"] == "BlockStored" else None
    handles, group = item.get("block_hashes"), item.get("group_idx") or 0
    if not isinstance(handles, list) or not set(map(type, handles)) <= {int, bytes}:
        raise BadEvents("block_hashes must be an array of integers or byte strings")
    if not isinstance(group, int):
        raise BadEvents("group_idx must be an integer")
    if item["type"] == "BlockRemoved":
        return Removed(handles, group)
    return _stored(item, handles, group) if handles else None


def _serves_prefixes(item: Mapping[str, Any]) -> bool:
    return (
        item.get("medium") in (None, "GPU")
        and item.get("kv_cache_spec_kind") in _WHOLE_PREFIX_KINDS
        and item.get("ownership") is None
        and item.get("locality") != "REMOTE"
    )


def _stored(item: Mapping[str, Any], handles: list[Handle], group: int) -> Stored:
    parent, size = item.get("parent_block_hash"), item.get("block_size")
    if not isinstance(parent, int | bytes | None):
        raise BadEvents("parent_block_hash must be an integer, a byte string or nil")
    token_ids = _token_ids(item.get("token_ids"))
    if not isinstance(size, int) or size < 1 or len(token_ids) != size * len(handles):
        raise BadEvents("token_ids must hold block_size tokens for each block")
    salt, extra_keys = item.get("cache_salt"), item.get("extra_keys") or []
    if not isinstance(salt, str | None) or not isinstance(extra_keys, list):
        raise BadEvents("cache_salt must be a string, and extra_keys an array")
    if item.get("lora_id") is not None or item.get("lora_name") is not None:
        token_ids[0] = _FOREIGN
    for position, keys in enumerate(extra_keys[: len(handles)]):
        match keys:
            case None | []:
                pass
            case [str(text)] if position == 0 and parent is None:
                salt = text
            case _:
                token_ids[position * size] = _FOREIGN
                break
    # vLLM, which alone names a group, may hold a block several times and reports each removal. Its
    # reports of reuse look like stores from a prompt's start, so those cannot count: a copy too few
    # is mended by the next report, and one too many would stay for good.
    copies = parent is not None and "group_idx" in item
    return Stored(handles, parent, token_ids, size, salt, group, copies)


def _token_ids(values: object) -> TokenIds:
    if not isinstance(values, list):
        raise BadEvents("token_ids must be an array")
    try:
        if values and isinstance(values[0], list):  # With EAGLE: each token and the next.
            values = [first for first, _ in values]
        # SGLang writes an image as values of up to 63 bits.
        wide = np.frombuffer(array("Q", values), np.uint64)
    except (TypeError, ValueError, OverflowError) as error:
        raise BadEvents("token_ids must be unsigned integers") from error
    return np.minimum(wide, _FOREIGN).astype(np.uint32)
