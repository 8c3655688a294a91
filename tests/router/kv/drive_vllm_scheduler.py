"""Runs a workload through vLLM's own scheduler and offloading connector. See test_engines.py.

Only the model runner is played here: it samples the given output, and ends each transfer at once.
"""

import json
import math
import tempfile
from pathlib import Path

import msgspec
from drive_vllm import group, lora, main
from vllm import config as settings
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheStage
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

MODEL = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
BLOCK_BYTES = 4096


def scheduler_for(folder, groups, retention=0, offload=None, storage=False):
    (folder / "config.json").write_text(json.dumps(MODEL))
    transfer, smallest = None, min(size for _, size in groups)
    if offload is not None:
        extra = {"cpu_bytes_to_use": 150 * len(groups) * BLOCK_BYTES} | offload
        if storage:
            tier = {"type": "fs", "root_dir": str(folder), "enable_kv_events": True}
            extra |= {"spec_name": "TieringOffloadingSpec", "secondary_tiers": [tier]}
        transfer = settings.KVTransferConfig(
            kv_connector="OffloadingConnector", kv_role="kv_both", kv_connector_extra_config=extra
        )
    config = settings.VllmConfig(
        model_config=settings.ModelConfig(str(folder), skip_tokenizer_init=True, max_model_len=512),
        cache_config=settings.CacheConfig(
            block_size=smallest, prefix_cache_retention_interval=retention
        ),
        scheduler_config=settings.SchedulerConfig(
            max_model_len=512, is_encoder_decoder=False, max_num_batched_tokens=128,
            max_num_seqs=4, async_scheduling=False,
        ),
        kv_events_config=settings.KVEventsConfig(enable_kv_cache_events=True, publisher="null"),
        kv_transfer_config=transfer,
    )  # fmt: skip
    blocks = config.cache_config.num_gpu_blocks = sum(640 // size for _, size in groups)
    layers = [group(*each) for each in groups]
    stage = KVCacheStage(BLOCK_BYTES, frozenset(kind for kind, _ in groups))
    layout = KVCacheConfig(
        blocks, [], layers, retention, global_kv_cache_groups=layers, pipeline_stages=(stage,)
    )
    sizes = math.lcm(*(size for _, size in groups)), smallest
    return Scheduler(config, layout, StructuredOutputManager(config), *sizes)


def step(scheduler, request, tokens):
    planned, done = scheduler.schedule(), None
    if jobs := planned.kv_connector_metadata:
        done = KVConnectorOutput(
            finished_recving={job.req_id for job in jobs.load_jobs.values() if not job.sync},
            kv_connector_worker_meta=OffloadingWorkerMetadata(
                dict.fromkeys([*jobs.load_jobs, *jobs.store_jobs], 1)
            ),
        )
    ids, at = list(planned.num_scheduled_tokens), request.num_tokens
    sampled = [tokens[at : at + (request.num_computed_tokens >= at)] for _ in ids]
    result = ModelRunnerOutput(ids, sampled_token_ids=sampled, kv_connector_output=done)
    replies = scheduler.update_from_output(planned, result).values()
    return [out.prefill_stats for reply in replies for out in reply.outputs if out.prefill_stats]


def run(requests, reports=False, **case):
    """Yields the cached tokens that vLLM reports, the batches, and how many tokens it loaded."""
    with tempfile.TemporaryDirectory() as folder:
        scheduler = scheduler_for(Path(folder), **case)
        size = scheduler.kv_cache_manager.block_pool.hash_block_size
        hasher = kv_cache_utils.get_request_block_hasher(size, sha256)
        extra = {"kv_cache_report_mode": "full"} if reports else None
        for number, (prompt, output, salt, adapter) in enumerate(requests):
            batches, stats = [], []
            scheduler.kv_event_publisher.publish = batches.append
            sampling = SamplingParams(max_tokens=len(output), extra_args=extra)
            request = Request(
                str(number), prompt, sampling, None,
                cache_salt=salt, lora_request=lora(adapter), block_hasher=hasher,
            )  # fmt: skip
            scheduler.add_request(request)
            while scheduler.has_requests():
                stats += step(scheduler, request, prompt + output)
            payloads = [msgspec.msgpack.encode(batch).hex() for batch in batches]
            yield stats[0].num_cached_tokens, payloads, stats[0].num_external_cached_tokens
        scheduler.shutdown()


main(run)
