"""SmolLM2 on the real vLLM and Granite on our worker, behind one router with default flags."""

import openai
import pytest
from transformers import AutoTokenizer

from tests.support.data import GRANITE, SMOL, model_folder
from tests.support.processes import Server, wait_until
from tests.support.stock_servers import vllm_serve

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

ASK = [
    {"role": "system", "content": "Answer in one sentence."},
    {"role": "user", "content": "What is the capital of France?"},
]


def test_each_model_gets_the_ids_that_transformers_makes_for_it():
    folders = {name: model_folder(name, weights=True) for name in (SMOL, GRANITE)}
    with (
        vllm_serve(folders[SMOL], "--served-model-name", SMOL) as vllm,
        Server("worker", GRANITE, "--max-model-len", 512) as ours,
        Server(
            "router", SMOL, "--add-model", GRANITE, "--worker", vllm, "--worker", ours.url
        ) as it,
        openai.OpenAI(base_url=it.url + "/v1", api_key="none", max_retries=0) as client,
    ):
        report = client.with_options(base_url=it.url)
        wait_until(
            lambda: all(m["ready"] for m in report.get("/workers", cast_to=object)["models"])
        )
        assert [card.id for card in client.models.list()] == [SMOL, GRANITE]
        for name, worker in ((SMOL, vllm), (GRANITE, ours.url)):
            raw = client.chat.completions.with_raw_response.create(
                model=name, messages=ASK, temperature=0, extra_body={"return_token_ids": True}
            )
            reply, tokenizer = raw.parse(), AutoTokenizer.from_pretrained(folders[name])
            expected = tokenizer.apply_chat_template(ASK, add_generation_prompt=True)["input_ids"]
            assert (raw.headers["x-render-worker"], raw.headers["x-render-mode"]) == (
                worker,
                "tokens",
            )
            assert (reply.model, reply.prompt_token_ids) == (name, expected)
            assert "Paris" in reply.choices[0].message.content
        with pytest.raises(openai.NotFoundError):
            client.chat.completions.create(model="other", messages=ASK)
