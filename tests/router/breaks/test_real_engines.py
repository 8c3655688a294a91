"""The real SDKs through the router's own process, beside what real engines say they had cached."""

import json
import secrets

import anthropic
import httpx
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.data import SMOL, model_folder
from tests.support.processes import Server
from tests.support.stock_servers import vllm_serve

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

HEADER = "x-render-cache-break"


@pytest.fixture(scope="module", params=["ours", "vllm"])
def router(request):
    folder = model_folder(SMOL, weights=True)
    if request.param == "ours":
        flags = "--dtype=bfloat16", "--kv-cache-memory-bytes=24MiB", "--max-model-len=1000"
        worker = Server("worker", folder, "--served-model-name=m", *flags)
    else:
        events = json.dumps({"enable_kv_cache_events": True, "endpoint": "tcp://*:0"})
        flags = "--enable-prompt-tokens-details", "--kv-events-config", events
        worker = vllm_serve(folder, *flags, "--num-gpu-blocks-override=64", "--max-model-len=1000")
    with worker as started:
        url = getattr(started, "url", started)
        with Server("router", folder, "--worker", url, "--served-model-name=m") as router:
            yield router.wait("/ready", timeout=300).url


def losses(url):
    families = text_string_to_metric_families(httpx.get(f"{url}/metrics").text)
    name = "render_serve_router_cache_lost_tokens_total"
    return {s.labels["cause"]: s.value for f in families for s in f.samples if s.name == name}


class Chat:
    place = "messages[0]"

    def __init__(self, url):
        self.url, self.history = url, []
        self.rules = f"You are agent {secrets.token_hex(20)}. Answer briefly."

    def ask(self, clock="12:00"):
        """The header, the prompt's length, its cached tokens and the losses that were added."""
        self.history.append({"role": "user", "content": f"Name a colour. {secrets.token_hex(20)}"})
        before = losses(self.url)
        headers, text, prompt, cached = self.send(f"{self.rules} It is {clock}.")
        self.history.append({"role": "assistant", "content": text})
        added = {cause: value - before[cause] for cause, value in losses(self.url).items()}
        return headers.get(HEADER), prompt, cached, {k: v for k, v in added.items() if v}

    def send(self, system):
        messages = [{"role": "system", "content": system}, *self.history]
        with openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", timeout=300) as sdk:
            create = sdk.chat.completions.with_raw_response.create
            raw = create(model="m", messages=messages, max_tokens=4, temperature=0)
            reply = raw.parse()
        details = reply.usage.prompt_tokens_details
        cached = details.cached_tokens if details else 0
        return raw.headers, reply.choices[0].message.content, reply.usage.prompt_tokens, cached


class Responses(Chat):
    place = "instructions"

    def send(self, system):
        fields = {"instructions": system, "input": self.history, "max_output_tokens": 4}
        with openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", timeout=300) as sdk:
            raw = sdk.responses.with_raw_response.create(model="m", temperature=0, **fields)
            reply = raw.parse()
        usage = reply.usage
        cached = usage.input_tokens_details.cached_tokens
        return raw.headers, reply.output_text, usage.input_tokens, cached


class Messages(Chat):
    place = "system"

    def send(self, system):
        fields = {"system": system, "messages": self.history, "extra_body": {"temperature": 0}}
        with (
            anthropic.Anthropic(base_url=self.url, api_key="none", timeout=300) as sdk,
            sdk.messages.stream(model="m", max_tokens=4, **fields) as stream,
        ):
            reply = stream.get_final_message()
        cached = reply.usage.cache_read_input_tokens or 0
        prompt = reply.usage.input_tokens + cached
        return stream.response.headers, reply.content[0].text, prompt, cached


@pytest.mark.parametrize("api", [Chat, Responses, Messages])
def test_a_clock_is_diagnosed_from_the_header_and_lost_is_what_the_engine_missed(router, api):
    conversation = api(router)
    assert conversation.ask()[::3] == (None, {})
    header, earlier, _, added = conversation.ask()
    assert (header, added) == (None, {})
    header, _, cached, added = conversation.ask("12:01")
    assert header == f"{api.place}; lost={earlier - cached}; cause=client"
    assert added == {"client": earlier - cached}


def test_a_conversation_that_others_pushed_out_is_eviction(router):
    conversation = Chat(router)
    conversation.ask()
    earlier = conversation.ask()[1]
    for _ in range(16):
        Chat(router).ask()
    header, _, cached, added = conversation.ask()
    assert cached < earlier // 2
    assert (header, added) == (None, {"eviction": earlier // 16 * 16 - cached})
