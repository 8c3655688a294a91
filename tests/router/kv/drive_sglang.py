"""Runs a workload through SGLang's own radix cache, in SGLang's Python. See test_engines.py."""

import json
import sys
from array import array
from pathlib import Path
from unittest import mock

import launch  # noqa: F401 - From tests/support/sglang_on_cpu. It stands in for GPU packages.
import msgspec
from sglang.srt.disaggregation.kv_events import KVEventBatch
from sglang.srt.mem_cache.base_prefix_cache import EvictParams, InsertParams, MatchPrefixParams
from sglang.srt.mem_cache.radix_cache import RadixCache, RadixKey

IMAGE = 2**62 + 999_999


def run(requests, size):
    pool = mock.Mock(page_size=size, device="cpu")
    cache = RadixCache.create_simulated(False, pool, size, enable_kv_cache_events=True)
    for number, (prompt, output, salt) in enumerate(requests):

        def key(tokens, salt=salt):
            return RadixKey(array("q", tokens), cache_salt=salt)

        # Its scheduler leaves out the last token in the same way.
        hit = cache.match_prefix(MatchPrefixParams(key=key(prompt[:-1]))).device_prefix_len
        for tokens in (prompt, prompt + output):
            cache.insert(InsertParams(key=key(tokens)))
        if number % 10 == 0:
            cache.insert(InsertParams(key=key([*prompt[:20], *[IMAGE] * 20, *prompt[20:]])))
        cache.evict(EvictParams(num_tokens=max(cache.total_size() - 1600, 0)))
        yield hit, msgspec.msgpack.encode(KVEventBatch(0.0, cache.kv_events.take())).hex()


work = json.load(sys.stdin)
traces = {name: list(run(work["requests"], **case)) for name, case in work["cases"].items()}
Path(sys.argv[1]).write_text(json.dumps(traces))
