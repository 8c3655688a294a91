"""Runs a workload through vLLM's own KV cache manager, in vLLM's Python. See test_engines.py."""

import json
import sys
from pathlib import Path

import msgspec
import torch
from vllm.distributed.kv_events import KVEventBatch
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as layout
from vllm.v1.core import kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.request import Request


def group(kind, size):
    spec = layout.AttentionSpec(block_size=size, num_kv_heads=1, head_size=1, dtype=torch.float32)
    if kind == "mamba":
        spec = layout.MambaSpec(block_size=size, shapes=((1,),), dtypes=(torch.float32,))
        config = managers.MambaManager.config(enable_prefix_caching=True)
    elif kind == "window":
        config = managers.SlidingWindowManager.config(sliding_window=32)
    else:
        config = managers.FullAttentionManager.config()
    return layout.KVCacheGroup({kind: spec}, config, size)


def lora(name):
    return name and LoRARequest(name, ord(name[0]), f"/adapters/{name}")


def feature(start, end, uuid, _):
    return MultiModalFeatureSpec(
        None, "image", f"uuid:{uuid}", PlaceholderRange(start, end - start)
    )


def run(requests, kinds=("full",), size=16, hash_size=None, lookahead=0, reports=False):
    groups = [group(kind, size) for kind in kinds]
    config = layout.KVCacheConfig(1600 // size * len(groups), [], groups, 0)
    hash_size = hash_size or size
    manager = KVCacheManager(
        config, 4096, size, hash_size, num_hash_lookahead_tokens=lookahead,
        enable_kv_cache_events=True,
    )  # fmt: skip
    hasher = kv_cache_utils.get_request_block_hasher(hash_size, sha256, lookahead)
    extra = {"kv_cache_report_mode": "full"} if reports else None
    sampling, running = SamplingParams(max_tokens=99, extra_args=extra), []
    for number, (prompt, output, salt, adapter, *images) in enumerate(requests):
        request = Request(
            str(number), prompt, sampling, None, mm_features=[feature(*each) for each in images],
            cache_salt=salt, lora_request=lora(adapter), block_hasher=hasher,
        )  # fmt: skip
        manager.new_step_starts()
        blocks, hit, _ = manager.get_computed_blocks(request)
        # A recurrent state is kept only where a chunk ends, so the scheduler ends one there.
        cut = (len(prompt) - 1) // hash_size * hash_size if "mamba" in kinds else 0
        cut = cut if cut > hit else len(prompt)
        assert manager.allocate_slots(request, cut - hit, hit, blocks) is not None
        if cut < len(prompt):
            request.num_computed_tokens = cut
            manager.new_step_starts()
            assert manager.allocate_slots(request, len(prompt) - cut) is not None
        for token in output:
            request.num_computed_tokens = request.num_tokens
            request.append_output_token_ids(token)
            manager.new_step_starts()
            assert manager.allocate_slots(request, 1) is not None
        running.append(request)
        if len(running) > 2:
            manager.free(running.pop(0))
        manager.block_pool.free_blocks(manager.take_kv_cache_block_copies()[1])
        yield hit, [msgspec.msgpack.encode(KVEventBatch(0.0, manager.take_events())).hex()], 0


def main(run):
    kv_cache_utils.init_none_hash(sha256)
    traces = {name: list(run(**case)) for name, case in json.load(sys.stdin).items()}
    Path(sys.argv[1]).write_text(json.dumps(traces))


if __name__ == "__main__":
    main(run)
