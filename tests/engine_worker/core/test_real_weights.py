import pytest
import torch

from render_serve.engine_worker.core.loading import load_engine
from render_serve.engine_worker.engine_options import EngineOptions
from tests.support.data import SMOL, model_folder
from tests.support.engines import request, run

QUESTIONS = ["What is the capital of France?", "Write a Python function that adds two numbers."]


@pytest.fixture(scope="module")
def expected(smol):
    from transformers import AutoModelForCausalLM

    folder = model_folder(SMOL, weights=True)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    cases = []
    for question in QUESTIONS:
        prompt = smol.render({"messages": [{"role": "user", "content": question}]}).token_ids
        whole = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=12)
        cases.append((prompt, whole[0, len(prompt) :].tolist()))
    return cases


@pytest.mark.parametrize("kernels", ["auto", pytest.param("torch", marks=pytest.mark.slow)])
def test_greedy_float32_equals_transformers(expected, kernels):
    options = EngineOptions(
        dtype="float32",
        kernels=kernels,
        threads=1,
        kv_cache_memory_bytes=32 << 20,
        max_num_batched_tokens=24,
    )
    engine = load_engine(model_folder(SMOL, weights=True), options)
    results = run(engine, *(request(prompt, max_tokens=12) for prompt, _ in expected))
    assert [result.tokens for result in results] == [tokens for _, tokens in expected]
    assert [result.deltas[-1].finish_reason for result in results] == ["stop", "length"]
    assert results[1].deltas[0].cached_tokens == 16  # The system prompt.
