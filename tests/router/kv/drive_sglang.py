"""Runs a workload through SGLang's own radix caches, in SGLang's Python. See test_engines.py."""

import json
import sys
from array import array
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import launch  # noqa: F401 - From tests/support/sglang_on_cpu. It stands in for GPU packages.
import msgspec
import torch
from sglang.srt.disaggregation.kv_events import KVEventBatch
from sglang.srt.managers.req_types import _compute_pad_values
from sglang.srt.mem_cache.base_prefix_cache import EvictParams, InsertParams, MatchPrefixParams
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.events import MM_ROUTING_LABELS
from sglang.srt.mem_cache.kv.plan import TREE_TOKEN, TreeSlot
from sglang.srt.mem_cache.radix_cache import RadixCache, RadixKey
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

IMAGE = 2**62 + 999_999


def key(events, tokens, salt, adapter):
    """As its scheduler does, which registers the adapter's name for the events."""
    lora_id = adapter and adapter.ljust(32, "0")
    events.lora_names.register(SimpleNamespace(lora_id=lora_id, extra_key=lora_id), adapter)
    return RadixKey(array("q", tokens), lora_id, cache_salt=salt)


def taken(events):
    return [msgspec.msgpack.encode(KVEventBatch(0.0, events.take())).hex()]


def padded(prompt, images):
    prompt = list(prompt)
    for start, end, uuid, label in images:
        pads = _compute_pad_values(uuid.encode())
        MM_ROUTING_LABELS.register(pads, label)
        prompt[start:end] = (pads * len(prompt))[: end - start]
    return prompt


def on_gpu(requests, size, dynamo=False):
    pool = mock.Mock(page_size=size, device="cpu")
    cache = RadixCache.create_simulated(
        False, pool, size, enable_kv_cache_events=True, dynamo_kv_event_format=dynamo
    )
    events = cache.kv_events
    for number, (prompt, output, salt, adapter, *images) in enumerate(requests):
        prompt, owner = padded(prompt, images), (salt, adapter)
        # Its scheduler leaves out the last token in the same way.
        match = cache.match_prefix(MatchPrefixParams(key=key(events, prompt[:-1], *owner)))
        image = [[*prompt[:20], *[IMAGE] * 20, *prompt[20:]]] * (number % 10 == 0)
        for tokens in (prompt, prompt + output, *image):
            cache.insert(InsertParams(key=key(events, tokens, *owner)))
        cache.evict(EvictParams(num_tokens=max(cache.total_size() - 1600, 0)))
        yield match.device_prefix_len, taken(events), 0


def with_host(requests, size, write_back):
    """HiCache's tree. Its controller needs a GPU, so nodes are moved between the tiers here."""
    params = CacheInitParams(
        False, mock.Mock(), mock.Mock(page_size=size, device="cpu"), size,
        enable_kv_cache_events=True, tree_core_backend="python",
        tree_slots=(TreeSlot(component="FULL", family=TREE_TOKEN),),
    )  # fmt: skip
    cache = UnifiedRadixCache(params)
    tree, events = cache.tree_core, cache.tree_core.kv_events
    tree.set_hicache_enabled()
    tree.is_write_back, tree.write_through_threshold = write_back, sys.maxsize

    def back_up(node):
        if node.parent and not node.backuped:
            if not write_back:
                back_up(node.parent)
            tree.commit_backup(node.id, torch.arange(len(node.key)), {})
            tree.finish_write_through(tree.mark_write_through_pending([node.id], node.id), node.id)

    for prompt, output, *owner in requests:
        match = cache.match_prefix(MatchPrefixParams(key=key(events, prompt[:-1], *owner)))
        if loaded := match.host_hit_length:
            node = match.best_match_node
            tree.commit_load_back(node, torch.arange(loaded), *tree.build_load_back_spec(node))
            cache.dec_lock_ref(node, cache.inc_lock_ref(node).to_dec_params())
            tree.finish_load_back(node)
        for tokens in (prompt, prompt + output):
            new = InsertParams(key=key(events, tokens, *owner), value=torch.arange(len(tokens)))
            last = cache.insert(new).last_device_node
        if not write_back and last is not None:
            back_up(tree.node_by_id(last))
        while tree.evictable_size() > 640:
            leaf = min(tree.evictable_device_leaves, key=lambda n: (n.last_access_time, n.id))
            back_up(leaf)
            cache._apply_eviction_result(tree.demote(leaf.id))
        on_host = sum(len(node.key) for node in tree._node_arena.values() if node.backuped)
        cache.evict_host(max(on_host - 2000, 0))
        yield match.device_prefix_len + loaded, taken(events), loaded


traces = {
    name: list((with_host if "write_back" in case else on_gpu)(**case))
    for name, case in json.load(sys.stdin).items()
}
Path(sys.argv[1]).write_text(json.dumps(traces))
