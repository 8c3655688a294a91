"""KV events as vLLM writes them, a publisher with its replay socket, and a check of the index."""

import asyncio
import hashlib
from collections import Counter, defaultdict

import msgspec
import zmq

CLEARED = {"type": "AllBlocksCleared"}


def handles(tokens, size, salt=None, adapter=None):
    """An engine's own names for the blocks, unrelated to the router's hashes."""
    ends = range(size, len(tokens) + 1, size)
    texts = (repr((salt, adapter, list(tokens[:end]))) for end in ends)
    return [int.from_bytes(hashlib.sha256(text.encode()).digest()[-8:]) for text in texts]


def stored(tokens, size=16, first=0, salt=None, adapter=None, **more):
    """The prompt's full blocks, from block number `first` on."""
    names = handles(tokens, size, salt, adapter)
    event = {
        "type": "BlockStored",
        "block_hashes": names[first:],
        "parent_block_hash": names[first - 1] if first else None,
        "token_ids": list(tokens[first * size : len(names) * size]),
        "block_size": size,
        "lora_id": adapter and 1,
        "medium": "GPU",
        "lora_name": adapter,
    }
    if adapter is not None:
        event["extra_keys"] = [[adapter] for _ in names[first:]]
    if salt is not None and not first:
        keys = adapter and [adapter]
        event["extra_keys"] = [[*(keys or ()), salt], *[keys] * (len(names) - 1)]
    return event | more


def offloaded(name, medium="CPU", group=0, **more):
    """As by default: only the name of the chunk's last block."""
    empty = stored([]) | {"block_size": 0}
    return empty | {"block_hashes": [name], "medium": medium, "group_idx": group, **more}


def removed(names, **more):
    return {"type": "BlockRemoved", "block_hashes": names, "medium": "GPU", **more}


def batch(*events, boot_id=None):
    return msgspec.msgpack.encode([1.5, events, 0, *([boot_id] if boot_id else [])])


def check_index(index):
    """Raises `AssertionError` if the index contradicts itself."""
    sizes = [len(cache.hashes) + len(cache.pages or ()) for cache in index._caches]
    offloads = [defaultdict(int) for _ in range(3)]
    for places in filter(None, (cache.places for cache in index._caches)):
        sizes += [len(places._evicted), *(len(tier.handles) for tier in places.tiers)]
        assert all(places.tiers[0].handles[name] >> group & 1 for name, group in places._copies)
        for tier, holders in zip(places.tiers, offloads, strict=True):
            assert all(value % 2**64 for value in tier.handles.values())
            blocks = {(value >> 64) % 2**64 for value in tier.handles.values()}
            assert tier.groups.keys() <= blocks
            for block in blocks:
                holders[block] |= tier.bit
    for holders, possible in zip(index._all_holders[1:], offloads[1:], strict=True):
        assert all(bits and not bits & ~possible[block] for block, bits in holders.items())
    assert index.blocks == sum(sizes) <= index._max_blocks
    holders = defaultdict(int)
    for cache in index._caches:
        assert cache.copies.keys() <= cache.hashes.keys()
        counts = Counter(entry % 2**64 for entry in cache.hashes.values())
        assert cache.twins == {block: n - 1 for block, n in counts.items() if n > 1}
        balance = Counter((entry >> 64) % 2**64 for entry in cache.hashes.values())
        parents = {(entry >> 64) % 2**64: (entry >> 128) - 1 for entry in cache.hashes.values()}
        assert cache.holes == {
            block: n for block, n in parents.items() if block and not counts[block]
        }
        balance.subtract(counts)
        assert cache.balance == {block: n for block, n in balance.items() if n}
        for block in counts:
            holders[block] |= cache.bit
    assert holders == index._holders


class Publisher:
    def __init__(self, context, topic_in_replay=True):
        self._live, self._replay = context.socket(zmq.XPUB), context.socket(zmq.ROUTER)
        self.endpoint, self.replay_endpoint = (
            f"tcp://127.0.0.1:{socket.bind_to_random_port('tcp://127.0.0.1')}"
            for socket in (self._live, self._replay)
        )
        self._topic = [b"kv"] if topic_in_replay else []
        self.kept, self.next, self.boot_id, self.replays = {}, 0, None, 0
        self.task = asyncio.create_task(self._serve_replays())

    async def subscribed(self):
        await self._live.recv()

    async def publish(self, *events, lost=False, payload=None):
        number, self.next = self.next, self.next + 1
        self.kept[number] = payload or batch(*events, boot_id=self.boot_id)
        if not lost:
            await self._live.send_multipart([b"kv", number.to_bytes(8), self.kept[number]])

    def restart(self, boot_id=None):
        self.kept, self.next, self.boot_id = {}, 0, boot_id

    async def _serve_replays(self):
        while True:
            client, _, start = await self._replay.recv_multipart()
            for number, payload in list(self.kept.items()):
                if number >= int.from_bytes(start):
                    frames = [client, b"", *self._topic, number.to_bytes(8), payload]
                    await self._replay.send_multipart(frames)
            await self._replay.send_multipart([client, b"", *self._topic, b"\xff" * 8, b""])
            self.replays += 1
