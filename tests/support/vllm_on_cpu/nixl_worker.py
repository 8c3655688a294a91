"""The transformers worker with its keys and values in vLLM's blocks, which NixlConnector moves.

Both sides of the connector are the real ones, as are NIXL and UCX. What the scheduler counts as
computed is read from the blocks and never run again, so a wrong transfer gives a wrong output.
A prompt must fit in one step.

This runs in vLLM's environment, not in ours.
"""

import os

import lora_worker
import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.distributed.kv_transfer import ensure_kv_transfer_initialized, get_kv_transfer_group
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector

LAYER = "layers.0.attention"  # It stands for all of the model's.


class Worker(lora_worker.Worker):
    def init_device(self):
        super().init_device()
        init_distributed_environment(1, 0, self.distributed_init_method, 0, "gloo")
        ensure_model_parallel_initialized(1, 1)
        self.tables, self.computed = {}, {}

    def get_kv_cache_layer_configs(self):
        config = self.model.config.get_text_config()
        self.cell = (config.num_key_value_heads, config.num_hidden_layers, 2, config.head_dim)
        spec = AttentionSpec(
            block_size=self.cache_config.block_size,
            num_kv_heads=config.num_key_value_heads,
            head_size=config.num_hidden_layers * config.head_dim,
            dtype=torch.float32,
        )
        return {LAYER: FullAttentionManager.layer_config(spec)}

    def determine_available_memory(self):
        return 256 << 20

    def initialize_from_config(self, config):
        self.blocks = torch.zeros(config.num_blocks, self.cache_config.block_size, *self.cell)
        cores = os.sched_getaffinity(0)
        with set_current_vllm_config(self.vllm_config):
            ensure_kv_transfer_initialized(self.vllm_config, config)
        os.sched_setaffinity(0, cores)  # The connector pins every server to the same core.
        caches = {LAYER: self.blocks.flatten(3).transpose(1, 2)}
        self.connector = ActiveKVConnector(self.vllm_config, config, caches, None)
        self.connector._polls = False  # That needs a GPU's runner. Each step asks instead.

    def get_kv_connector_handshake_metadata(self):
        return {(0, 0): get_kv_transfer_group().get_handshake_metadata()}

    def execute_model(self, step):
        self.finished = step.finished_req_ids
        for name in self.finished:
            self.tables.pop(name, None)
        for new in step.scheduled_new_reqs:
            self.tables[new.req_id] = list(new.block_ids[0])
        self.computed = {new.req_id: new.num_computed_tokens for new in step.scheduled_new_reqs}
        running = step.scheduled_cached_reqs
        for name, blocks in zip(running.req_ids, running.new_block_ids, strict=True):
            self.tables[name] += blocks[0] if blocks else ()
        if super().execute_model(step) is not None:
            return self.connector.no_forward(step)
        self.connector.pre_forward(step)
        return None

    def logits(self, name, sequence, keep):
        size, cache = self.cache_config.block_size, sequence.cache
        slots = (torch.tensor(self.tables[name])[:, None] * size + torch.arange(size)).flatten()
        cells = self.blocks.flatten(0, 1)  # Token, head, layer, key or value, channel.
        if computed := self.computed.get(name):
            for layer, pair in enumerate(cells[slots[:computed]].permute(2, 3, 1, 0, 4)):
                cache.update(*pair[:, None], layer)
        start = cache.get_seq_length()
        logits = super().logits(name, sequence, keep)
        new = [torch.cat([own.keys, own.values])[:, :, start:] for own in cache.layers]
        cells[slots[start : len(sequence.ids)]] = torch.stack(new).permute(3, 2, 0, 1, 4)
        return logits

    def sample_tokens(self, grammar):
        output = super().sample_tokens(grammar)
        self.connector.finish_forward()
        output.kv_connector_output = self.connector.post_forward(self.finished)
        return output
