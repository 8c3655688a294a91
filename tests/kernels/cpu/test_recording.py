"""Whole steps, recorded and replayed."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from render_serve.engine_worker.models.loader import random_model
from render_serve.kernels.cpu.arena import Recycler
from render_serve.kernels.cpu.backend import CpuKernels
from tests.support.checkpoints import tiny_config
from tests.support.forward import prompt_logits


def prompts(*lengths):
    return [random.Random(length).choices(range(256), k=length) for length in lengths]


def variant(kernels, threads):
    return CpuKernels(kernels.device, kernels.dtype, threads, kernels.isa)


@pytest.mark.parametrize("model_type", ["qwen3", "gpt_oss"])
def test_replay_equals_calling_each_operation(fastest, model_type):
    eager = variant(fastest, 2)
    eager.fuse = lambda forward: forward
    config, chunks = tiny_config(model_type), (3, 1, 600, 2)  # The third outgrows the recording.
    replayed, called = (
        prompt_logits(random_model(config, kernels), prompts(620, 5), chunks)
        for kernels in (fastest, eager)
    )
    assert all(map(torch.equal, replayed, called))


@pytest.mark.parametrize("model_type", ["llama", "gpt_oss"])
def test_logits_do_not_depend_on_batches_chunks_blocks_or_threads(cpu, model_type):
    config = tiny_config(model_type, sliding_window=300)
    long, *others = prompts(600, 40, 300)
    (alone,) = prompt_logits(random_model(config, variant(cpu, 1)), [long])
    model = random_model(config, cpu)
    for batch, chunks, block_size in [
        ([long], (255, 1, 1, 1, 7), 16),
        ([*others, long], (1, 33, 2, 130), 32),
        ([long], (100, 1), 5),
    ]:
        assert torch.equal(prompt_logits(model, batch, chunks, block_size)[-1], alone)


def test_models_on_several_threads_share_the_pool(fastest):
    def run(threads):
        model = random_model(tiny_config("mixtral"), variant(fastest, threads))
        return prompt_logits(model, prompts(200), (1, 9))[0]

    with ThreadPoolExecutor(4) as callers:
        results = list(callers.map(run, [2, 8, 3, 5]))
    assert all(torch.equal(result, run(1)) for result in results)


def test_a_buffer_is_reused_only_when_its_last_view_is_gone():
    recycler = Recycler()
    view = recycler.allocate((4, 8), torch.float32).view(4, 2, 4)[:, 0]
    address, second = view.data_ptr(), recycler.allocate((4, 8), torch.float32)
    assert second.data_ptr() != address
    del view
    assert recycler.allocate((4, 8), torch.float32).data_ptr() == address
