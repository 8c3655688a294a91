"""`--record` on a router that is a real process, before workers with real weights."""

import contextlib
import json
import os
import resource

import anthropic
import httpx
import openai
import pytest

from render_serve import read_samples
from tests.support.data import ROOT, SMOL, model_folder
from tests.support.processes import Server, run, wait_until
from tests.support.records import plain_samples
from tests.support.stock_servers import vllm_serve

pytestmark = pytest.mark.slow

QUESTIONS = ["Invent a name for a cat.", "And one for a dog?", "Which is better?"]


def model():
    return [model_folder(SMOL, weights=True), "--served-model-name", "smol"]


@pytest.fixture(scope="module")
def worker():
    with Server("worker", *model(), "--dtype", "float32", "--threads", 1) as server:
        yield server


@pytest.fixture(scope="module")
def reference():
    import torch
    from transformers import AutoModelForCausalLM

    weights = AutoModelForCausalLM.from_pretrained(model()[0], dtype=torch.float32)

    @torch.no_grad()
    def logprobs(ids, temperature=1.0):
        logits = weights(torch.tensor([ids])).logits[0, :-1] / temperature
        return [0.0, *logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]].tolist()]

    return logprobs


@contextlib.contextmanager
def recording(url, folder):
    with Server("router", *model(), "--worker", url, "--record", folder) as router:
        yield router.wait("/ready")


def state(router):
    def settled():
        found = httpx.get(router.url + "/server_info").json()["router"]["record"]
        return None if found["queued"] else found

    return wait_until(settled)


def sdk(router):
    return openai.OpenAI(base_url=router.url + "/v1", api_key="none", max_retries=0)


def masked(sample, values):
    return [v for v, bit in zip(values, sample["assistant_tokens_mask"], strict=True) if bit]


def test_a_conversation_over_two_routers_is_one_sample_with_the_models_logprobs(
    worker, reference, tmp_path
):
    """A caller that sends its own IDs, with a fork at the end."""
    ids, replies = [1, 4093, 198], []
    with recording(worker.url, tmp_path) as one, recording(worker.url, tmp_path) as other:
        for router, n in ((one, 1), (other, 1), (one, 2)):
            body = {"prompt": ids, "n": n, "max_tokens": 12, "logprobs": 0, "temperature": 0.7}
            body |= {"logprobs_mode": "processed_logprobs", "return_token_ids": True, "seed": 1}
            replies.append(httpx.post(router.url + "/v1/completions", json=body).json())
            ids = [*ids, *replies[-1]["choices"][0]["token_ids"], 198, 504]
        for router in (one, other):  # What is still queued must be flushed.
            router.process.terminate()
            router.process.wait()
    samples = list(read_samples(tmp_path))
    assert (len(samples), samples) == (2, plain_samples(tmp_path))
    assert ids[:-2] in [sample["token_ids"] for sample in samples]
    trained = sum(sum(sample["assistant_tokens_mask"]) for sample in samples)
    assert trained == sum(reply["usage"]["completion_tokens"] for reply in replies)
    for sample in samples:
        assert [turn["reply_id"] for turn in sample["turns"]] == [r["id"] for r in replies]
        expected = masked(sample, reference(sample["token_ids"], 0.7))
        assert masked(sample, sample["logprobs"]) == pytest.approx(expected, abs=2e-3)


def test_an_sdks_turns_are_one_sample_with_the_models_logprobs(worker, reference, smol, tmp_path):
    messages, ids = [], []
    with recording(worker.url, tmp_path) as router, sdk(router) as client:
        for turn, question in enumerate(QUESTIONS):
            messages.append({"role": "user", "content": question})
            # So hot that it spells words with tokens that encoding them again would not give.
            options = {"temperature": 2, "max_tokens": 96, "seed": turn, "logprobs": True}
            create = client.chat.completions.create
            chunks = list(create(model="smol", messages=messages, stream=True, **options))
            text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
            messages.append({"role": "assistant", "content": text})
            ids.append(chunks[0].id)
        assert state(router)["written"] == 3
        (served,) = (report := httpx.get(router.url + "/workers").json())["workers"]
    (sample,) = map(json.loads, run("samples", tmp_path).stdout.splitlines())
    assert [turn["reply_id"] for turn in sample["turns"]] == ids
    last_prompt = sample["token_ids"][: sample["turns"][-1]["start"]]
    assert smol.render({"messages": messages[:-1]}).token_ids != last_prompt
    assert (sample["model"], sample["fingerprint"]) == ("smol", report["fingerprint"])
    assert sample["weights"] == served["weights"]["reported"]
    expected = masked(sample, reference(sample["token_ids"]))
    assert masked(sample, sample["logprobs"]) == pytest.approx(expected, abs=2e-3)


def test_every_api_is_recorded_and_an_abandoned_stream_is_not(worker, tmp_path):
    question = [{"role": "user", "content": QUESTIONS[0]}]
    with recording(worker.url, tmp_path) as router, sdk(router) as client:
        endless = {"stream": True, "extra_body": {"ignore_eos": True}}
        with client.chat.completions.create(model="smol", messages=question, **endless) as stream:
            next(stream), next(stream)
        with anthropic.Anthropic(base_url=router.url, api_key="none") as other:
            ids = [other.messages.create(model="smol", messages=question, max_tokens=4).id]
        ids.append(client.responses.create(model="smol", input=question, max_output_tokens=16).id)
        body = {"token_ids": [1, 2, 3], "sampling_params": {"max_tokens": 2}}
        reply = httpx.post(router.url + "/inference/v1/generate", json=body)
        ids.append(reply.json()["request_id"])
        wait_until(lambda: not httpx.get(worker.url + "/load").json()["running"])
        state(router)
    assert [sample["reply_id"] for sample in read_samples(tmp_path)] == ids


def test_a_full_disk_fails_no_request(worker, tmp_path):
    with recording(worker.url, tmp_path) as router:

        def ask(room):
            resource.prlimit(router.process.pid, resource.RLIMIT_FSIZE, (room, unlimited))
            body = {"prompt": "Once", "max_tokens": 2}
            reply = httpx.post(router.url + "/v1/completions", json=body).raise_for_status()
            return reply.json()["id"], state(router)["error"]

        unlimited = resource.RLIM_INFINITY
        ids, errors = zip(*map(ask, (unlimited, 100, 100, unlimited)), strict=True)
        metrics = httpx.get(router.url + "/metrics").text
    assert errors == (None, "File too large", "File too large", None)
    assert 'recorded_sequences_total{result="write_failed"} 2.0' in metrics
    assert [sample["reply_id"] for sample in read_samples(tmp_path)] == [ids[0], ids[3]]


@contextlib.contextmanager
def sglang_serve(folder, *flags):
    if not (python := os.environ.get("RENDER_SERVE_TEST_SGLANG")):
        pytest.skip("RENDER_SERVE_TEST_SGLANG does not name a Python that has SGLang")
    command = [python, ROOT / "tests/support/sglang_on_cpu/launch.py"]
    flags = ["--model-path", folder, *flags, "--max-total-tokens", 2048, "--dtype", "float32"]
    with Server(*flags, command=command).wait("/ready", 600) as server:
        yield server.url


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("name", "serve", "divisor"), [("vllm", vllm_serve, 1.0), ("sglang", sglang_serve, 0.3)]
)
def test_a_stock_engines_logprobs_are_aligned_up_to_the_end_token(
    name, serve, divisor, reference, tmp_path
):
    """SGLang's come after temperature, whatever was asked for."""
    question = {"role": "user", "content": "What is the capital of France? Answer in one word."}
    with serve(*model()) as url, recording(url, tmp_path) as router, sdk(router) as client:
        options = {"temperature": 0.3, "max_tokens": 200, "logprobs": True}
        client.chat.completions.create(model="smol", messages=[question], **options)
        state(router)
    (sample,) = read_samples(tmp_path)
    assert sample["weights"].startswith(f"{name}:")
    assert (sample["token_ids"][-1] == 2) == (sample["turns"][0]["finish_reason"] == "stop")
    expected = masked(sample, reference(sample["token_ids"], divisor))
    assert masked(sample, sample["logprobs"]) == pytest.approx(expected, abs=2e-3)
