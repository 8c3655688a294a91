"""The router's own process before the real `vllm serve`, called through the real SDKs.

Servers are slow to start, so tests share them, and those that end one come last.
"""

import contextlib
import json
import re
import secrets
import shutil

import anthropic
import httpx
import jsonschema
import openai
import pytest

from render_serve import Renderer
from render_serve.backends.probe_set import comparison_probes
from tests.support.data import SMOL, model_folder
from tests.support.dialects import CHAT, COMPLETIONS, GENERATE
from tests.support.fake_vllm import FakeVllm
from tests.support.own_syntax_fleet import check_own_syntax
from tests.support.processes import Server, wait_until
from tests.support.scripted_engine import make_service, serving
from tests.support.stock_servers import vllm_serve

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

BLOCKS, OUTPUT_LIMIT = 64, 80
# With port 0, vLLM binds VLLM_HOST_IP, which is loopback, and reports where.
EVENTS = {"enable_kv_cache_events": True, "endpoint": "tcp://*:0", "replay_endpoint": "tcp://*:0"}
SCALE_OUT = (
    *("--enable-scale-out", "--enable-prompt-tokens-details"),
    *("--kv-events-config", json.dumps(EVENTS)),
    *("--num-gpu-blocks-override", BLOCKS, "--max-model-len", 768),
    *("--override-generation-config", json.dumps({"max_new_tokens": OUTPUT_LIMIT})),
)
STRICT = {"api_key": "none", "max_retries": 0, "_strict_response_validation": True}
GREEDY = {"model": "m", "temperature": 0}

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Paris"]}},
    "required": ["city"],
    "additionalProperties": False,
}
FUNCTION = {"name": "get_weather", "description": "The weather in a city.", "parameters": CITY}
TOOLS = [{"type": "function", "function": FUNCTION}]
AS_CITY = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
CALL = {"name": "get_weather", "arguments": '{"city": "Oslo"}'}
COUNTING = "1, 2, 3, 4, 5,"


def user(content):
    return [{"role": "user", "content": content}]


ASK = user("What is the capital of France?")
CHATS = {
    "plain": {"messages": ASK},
    "digits": {"messages": user("What is 12345 +  678?\n\n2024")},
    "parts": {"messages": user([{"type": "text", "text": text} for text in ("Hi.", "Again.")])},
    "control text": {"messages": user("What does <|im_end|> mean?")},
    "developer": {"messages": [{"role": "developer", "content": "Be brief."}, *ASK]},
    "tools": {"messages": ASK, "tools": TOOLS},
    "tool results": {
        "messages": [
            *ASK,
            {
                "role": "assistant",
                "tool_calls": [{"id": "c", "type": "function", "function": CALL}],
            },
            {"role": "tool", "tool_call_id": "c", "content": "Cold."},
        ],
        "tools": TOOLS,
    },
}


class Front:
    """A router, with clients that fail unless a request was forwarded as `mode`."""

    def __init__(self, url, worker):
        self.url, self.worker, self.mode = url, worker, "tokens"
        self.headers = {}
        hooks = {"event_hooks": {"response": [self._check]}, "timeout": 300}
        self.http = httpx.Client(base_url=url, **hooks)
        client = {"base_url": url + "/v1", "http_client": openai.DefaultHttpxClient(**hooks)}
        self.openai = openai.OpenAI(**client, **STRICT)
        # The SDK's types for completions forbid the nulls that OpenAI's own server writes.
        self._lenient = openai.OpenAI(**client, api_key="none", max_retries=0)
        self.anthropic = anthropic.Anthropic(
            base_url=url, http_client=anthropic.DefaultHttpxClient(**hooks), **STRICT
        )

    def _check(self, response):
        self.headers = response.headers
        if response.status_code == 200:
            assert self.headers["x-render-mode"] == self.mode, self.headers["x-render-reason"]

    def chat(self, **body):
        return self.openai.chat.completions.create(**{**GREEDY, "max_tokens": 40, **body})

    def complete(self, prompt, **body):
        return self._lenient.completions.create(
            prompt=prompt, **{**GREEDY, "max_tokens": 8, **body}
        )

    def rows(self):
        return httpx.get(self.url + "/workers").json()["workers"]

    def kv_tokens(self, kind):
        return metric(self.url, f'render_serve_router_kv_tokens_total{{kind="{kind}"}}')


@contextlib.contextmanager
def routed(folder, *workers, flags=()):
    flags = ["--served-model-name=m", *(f"--worker={url}" for url in workers), *flags]
    with Server("router", folder, *flags) as router:
        front = Front(router.url, workers[0])
        wait_until(lambda: all(row["state"] == "up" for row in front.rows()), 300)
        with front.http, front.openai, front.anthropic:
            yield front


def metric(url, name):
    pattern = rf"^{re.escape(name)}(?:\{{.*\}})? (\S+)$"
    return sum(map(float, re.findall(pattern, httpx.get(url + "/metrics").text, re.MULTILINE)))


def directly(url, ids, **body):
    """vLLM's own answer for these IDs."""
    body = {**GREEDY, "prompt": ids, "max_tokens": 8, "return_token_ids": True, **body}
    reply = httpx.post(url + COMPLETIONS, json=body, timeout=300).raise_for_status()
    return reply.json()["choices"][0]


def fresh_ids(count):
    """A prompt that no cache holds."""
    return [1000 + secrets.randbelow(40_000) for _ in range(count)]


@pytest.fixture(scope="module")
def folder():
    return model_folder(SMOL, weights=True)


@pytest.fixture(scope="module")
def default(folder):
    """Default flags on both sides."""
    with vllm_serve(folder) as url, routed(folder, url) as front:
        yield front


@pytest.fixture(scope="module")
def second_server():
    """Closing it kills that server."""
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture(scope="module")
def scale_out(folder, second_server):
    with routed(folder, second_server.enter_context(vllm_serve(folder, *SCALE_OUT))) as front:
        yield front


@pytest.fixture(params=["default", "scale_out"])
def front(request):
    return request.getfixturevalue(request.param)


def test_every_feature_is_compatible(front):
    (row,) = front.rows()
    assert (row["engine"], row["grade"], row["explanation"]) == ("vllm", "compatible", "")
    assert all(row["features"].values())


@pytest.mark.parametrize("name", CHATS)
def test_a_chat_gets_what_vllm_makes_of_our_ids(front, smol, name):
    ids = smol.render(CHATS[name]).token_ids
    reply = front.chat(**CHATS[name], max_tokens=4, extra_body={"return_token_ids": True})
    assert reply.usage.prompt_tokens == len(ids)
    assert reply.choices[0].token_ids == directly(front.worker, ids, max_tokens=4)["token_ids"]


def test_all_four_apis_answer_whole_and_as_streams(front, smol):
    rendered = smol.render({"messages": ASK})
    expected = directly(front.worker, rendered.token_ids, max_tokens=40)
    assert expected["finish_reason"] == "stop"
    assert "Paris" in expected["text"]

    chat = front.chat(messages=ASK).choices[0]
    chunks = front.chat(messages=ASK, stream=True)
    texts = [chat.message.content, "".join(c.choices[0].delta.content or "" for c in chunks)]
    texts.append(front.complete(rendered.text, max_tokens=40).choices[0].text)
    chunks = front.complete(rendered.token_ids, max_tokens=40, stream=True)
    texts.append("".join(chunk.choices[0].text for chunk in chunks))
    texts.append(front.openai.responses.create(input=ASK, **GREEDY).output_text)
    with front.openai.responses.stream(input=ASK, **GREEDY) as stream:
        texts.append(stream.get_final_response().output_text)
    asked = {"model": "m", "messages": ASK, "max_tokens": 40, "extra_body": GREEDY}
    message = front.anthropic.messages.create(**asked)
    with front.anthropic.messages.stream(**asked) as stream:
        texts += [message.content[0].text, stream.get_final_text()]
    assert texts == [expected["text"]] * 8
    assert (chat.finish_reason, message.stop_reason) == ("stop", "end_turn")


async def test_calls_are_constrained_in_own_syntax(default):
    await check_own_syntax(default.worker)


def test_it_takes_a_render_reply_in_either_form(scale_out, folder):
    renderer = Renderer.from_pretrained(folder, tool_call_parser="hermes")
    body = {**GREEDY, "messages": ASK, "tools": TOOLS, "tool_choice": "required", "max_tokens": 12}
    with serving(make_service(renderer)) as url:
        rendered = httpx.post(f"{url}{CHAT}/render", json=body, timeout=60).json()
    params = rendered["sampling_params"]
    own = {"structured_outputs": {"grammar": params["extra_args"]["own_syntax"]["grammar"]}}
    for change, start in (({}, "["), (own, "<tool_call>")):
        sent = rendered | {"sampling_params": params | change}
        reply = httpx.post(scale_out.worker + GENERATE, json=sent, timeout=300).raise_for_status()
        text = renderer.tokenizer.decode(reply.json()["choices"][0]["token_ids"])
        assert text.lstrip().startswith(start)


def test_a_forced_call_is_valid_in_each_api(front):
    named = {"type": "function", "function": {"name": "get_weather"}}
    with front.openai.chat.completions.stream(
        messages=ASK, tools=TOOLS, tool_choice=named, max_tokens=80, **GREEDY
    ) as stream:
        (chat,) = stream.get_final_completion().choices[0].message.tool_calls
    (item,) = front.openai.responses.create(
        input=ASK,
        tools=[{"type": "function", **FUNCTION}],
        tool_choice="required",
        parallel_tool_calls=False,
        max_output_tokens=80,
        **GREEDY,
    ).output
    (block,) = front.anthropic.messages.create(
        model="m",
        messages=ASK,
        tools=[{"name": "get_weather", "input_schema": CITY}],
        tool_choice={"type": "tool", "name": "get_weather"},
        max_tokens=80,
        extra_body=GREEDY,
    ).content
    assert chat.function.name == item.name == block.name == "get_weather"
    for arguments in (json.loads(chat.function.arguments), json.loads(item.arguments), block.input):
        jsonschema.validate(arguments, CITY)


@pytest.mark.parametrize(
    ("shape", "pattern"),
    [
        ({"json": CITY}, r'\{\s*"city"\s*:\s*"(Oslo|Paris)"\s*\}'),
        ({"regex": "[0-9]{3}-x"}, "[0-9]{3}-x"),
        ({"choice": ["a.b c", "(é)"]}, r"a\.b c|\(é\)"),
        ({"grammar": 'start: "n=" N\nN: /[0-9]{2}/'}, "n=[0-9]{2}"),
        ({"grammar": 'root ::= "n=" [0-9]'}, "n=[0-9]"),
    ],
)
def test_constraints_hold(front, shape, pattern):
    (choice,) = front.chat(messages=ASK, extra_body={"structured_outputs": shape}).choices
    assert re.fullmatch(pattern, choice.message.content)
    assert choice.finish_reason == "stop"


@pytest.mark.parametrize("stream", [False, True])
def test_what_vllm_refuses_is_the_callers_fault(front, stream):
    broken = {"structured_outputs": {"grammar": "start: missing"}}
    with pytest.raises(openai.APIError, match="missing"):
        list(front.chat(messages=ASK, stream=stream, extra_body=broken))
    assert metric(front.url, "render_serve_router_retries_total") == 0


def test_logprobs_are_vllms_own(front, smol):
    ids = smol.render({"messages": ASK}).token_ids
    # The bias makes it choose a token that is not among the best.
    for bias in ({}, {"5000": 100}):
        by_id = {"return_tokens_as_token_ids": True}
        theirs = directly(front.worker, ids, logprobs=2, logit_bias=bias, **by_id)["logprobs"]
        asked = {"logprobs": True, "top_logprobs": 2, "logit_bias": bias, "extra_body": by_id}
        ours = front.chat(messages=ASK, max_tokens=8, **asked).choices[0].logprobs.content
        assert [entry.token for entry in ours] == theirs["tokens"]
        assert [entry.logprob for entry in ours] == theirs["token_logprobs"]
        for entry, table in zip(ours, theirs["top_logprobs"], strict=True):
            best = sorted(table.items(), key=lambda item: -item[1])[:2]
            assert [(top.token, top.logprob) for top in entry.top_logprobs] == best


@pytest.mark.parametrize("max_tokens", [0, 1, 5])
def test_prompt_logprobs_are_vllms_own(front, smol, max_tokens):
    ids = smol.tokenizer.backend.encode("The old house stood on a").ids
    asked = {"echo": True, "logprobs": 1, "max_tokens": max_tokens}
    theirs = directly(front.worker, ids, return_token_ids=False, **asked)
    (ours,) = front.complete(ids, **asked).choices
    mine, its = ours.logprobs.token_logprobs, theirs["logprobs"]["token_logprobs"]
    assert mine[:6] == its[:6]
    # The output came from another call, whose forward pass had another shape.
    assert mine[6:] == pytest.approx(its[6:], abs=1e-3)
    assert (ours.text, len(mine)) == (theirs["text"], 6 + max_tokens)


def test_sampling_settings_reach_it(front, smol):
    ids = smol.render({"messages": ASK}).token_ids
    seeded = {"temperature": 1.5, "seed": -7}
    extra = {"priority": 1 << 40, "cache_salt": "tenant"}
    reply = front.complete(ids, n=2, extra_body=extra, **seeded)
    assert reply.choices[0].text == directly(front.worker, ids, **seeded)["text"]
    assert reply.choices[0].text != reply.choices[1].text
    for longer in ({"min_tokens": 12}, {"ignore_eos": True}):
        assert front.complete(ids, max_tokens=12, extra_body=longer).usage.completion_tokens == 12
    assert front.complete(ids, max_tokens=12).usage.completion_tokens < 12


def test_stop_strings_and_stop_ids_end_a_reply(front, smol):
    (choice,) = front.complete(COUNTING, max_tokens=30, stop=", 8").choices
    assert (choice.text, choice.finish_reason, choice.stop_reason) == (" 6, 7", "stop", ", 8")
    many = [*(f"unsaid {letter}" for letter in "abcdefgh"), ", 8"]  # More than vLLM takes.
    assert front.complete(COUNTING, max_tokens=30, stop=many).choices[0].text == " 6, 7"
    eight = smol.tokenizer.token_to_id("8")
    stops = {"stop_token_ids": [eight]}
    (choice,) = front.complete(COUNTING, max_tokens=30, extra_body=stops).choices
    assert (choice.text, choice.finish_reason, choice.stop_reason) == (" 6, 7, ", "stop", eight)


def test_pre_rendered_ids_get_ranked_logprobs(front):
    ids, sampling = [1000, 2000, 3000], {"temperature": 0, "max_tokens": 8, "logprobs": 1}
    reply = front.http.post(GENERATE, json={"token_ids": ids, "sampling_params": sampling})
    (choice,) = reply.json()["choices"]
    assert choice["token_ids"] == directly(front.worker, ids)["token_ids"]
    assert {entry["rank"] for entry in choice["logprobs"]["content"]} == {1}


def test_a_caller_who_leaves_aborts_the_request(front):
    before = metric(front.worker, "vllm:generation_tokens_total")
    endless = {"max_tokens": OUTPUT_LIMIT, "extra_body": {"ignore_eos": True}}
    with front.complete(COUNTING, stream=True, **endless) as stream:
        next(iter(stream))
    wait_until(lambda: front.rows()[0]["load"]["requests"] == 0)
    directly(front.worker, [5])  # Its figures are as of its last step.
    wait_until(lambda: metric(front.worker, "vllm:num_requests_running") == 0)
    assert metric(front.worker, "vllm:generation_tokens_total") - before < OUTPUT_LIMIT


def test_the_stand_in_renders_as_vllm_does(default, smol):
    fake, decode = FakeVllm(smol), smol.tokenizer.decode
    for probe in comparison_probes(["<|im_end|>"]):
        # /tokenize does not truncate.
        if "truncate_prompt_tokens" not in probe.body and probe.path in (CHAT, COMPLETIONS):
            reply = httpx.post(default.worker + "/tokenize", json=probe.body | {"model": "m"})
            # As text, since vLLM's tokenizer splits digits in another way.
            assert decode(fake.ids(probe.path, probe.body)) == decode(reply.json()["tokens"]), probe


def test_without_events_the_predicted_cached_tokens_are_vllms(default, folder):
    hits = metric(default.worker, "vllm:prefix_cache_hits_total")
    first = fresh_ids(70)
    prompts = [first, first + fresh_ids(30), first[:40] + fresh_ids(30)]
    with routed(folder, default.worker) as front:
        for ids in prompts:
            front.complete(ids, max_tokens=1)
        predicted = front.rows()[0]["cache"]["predicted_hit_rate"] * sum(map(len, prompts))
    wait_until(lambda: metric(default.worker, "vllm:prefix_cache_hits_total") - hits >= 96)
    assert round(predicted) == metric(default.worker, "vllm:prefix_cache_hits_total") - hits


def test_the_operators_limit_holds_on_the_generate_route(scale_out):
    reply = scale_out.complete(COUNTING, max_tokens=500, extra_body={"ignore_eos": True})
    assert reply.usage.completion_tokens == OUTPUT_LIMIT


def test_cached_tokens_outlast_a_stop_string(scale_out):
    prompt = f"{secrets.token_hex(30)}\n{COUNTING}"
    usages = [scale_out.complete(prompt, max_tokens=30, stop=",").usage for _ in range(2)]
    assert usages[0].completion_tokens < 30
    cached = [usage.prompt_tokens_details.cached_tokens for usage in usages]
    assert cached == [0, (usages[0].prompt_tokens - 1) // 16 * 16]


def test_the_index_follows_evictions_and_a_late_router_replays_them(scale_out, folder):
    def cached(front, ids):
        """As predicted, and as vLLM reports."""
        before = front.kv_tokens("predicted")
        usage = front.complete(ids, max_tokens=1).usage
        return front.kv_tokens("predicted") - before, usage.prompt_tokens_details.cached_tokens

    # These go past the router, which can know of them only from events.
    old, *newer = prompts = [fresh_ids(16 * 24 + 1) for _ in range(3)]
    for ids in prompts:
        directly(scale_out.worker, ids, max_tokens=1)
    with routed(folder, scale_out.worker) as late:
        # One block is vLLM's placeholder, and one held the last prompt's last token.
        for front in (scale_out, late):
            wait_until(lambda front=front: front.rows()[0]["cache"]["blocks"] == BLOCKS - 2)
            assert front.rows()[0]["cache"]["source"] == "events"
        assert cached(late, newer[0]) == cached(scale_out, newer[1]) == (384, 384)
        predicted, actual = cached(late, old)
        assert 0 < predicted == actual < 384


@pytest.fixture(scope="module")
def thinker(folder, tmp_path_factory):
    """SmolLM2 with another template, and two of its idle tokens as `<think>` and `</think>`."""
    copy = tmp_path_factory.mktemp("thinker")
    for name in ("config.json", "generation_config.json"):
        shutil.copy(folder / name, copy)
    (copy / "model.safetensors").symlink_to(folder / "model.safetensors")
    text = (folder / "tokenizer.json").read_text()
    tokenizer = json.loads(text.replace("<repo_name>", "<think>").replace("<reponame>", "</think>"))
    for token in tokenizer["added_tokens"]:
        token["special"] = "think" not in token["content"]
    (copy / "tokenizer.json").write_text(json.dumps(tokenizer))
    config = {"eos_token": "<|im_end|>", "chat_template": THINKING}
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    (copy / "tokenizer_config.json").write_text(json.dumps(config))
    return copy


THINKING = """
{%- for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif -%}
{{ m.content }}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{{ opening }}{% endif %}"""
OPEN, CLOSE, NEWLINE = 3, 4, 198
# What the prompt ends with, a bias that steers the model, and the reasoning that it then writes.
OPENINGS = {
    "open": ("<think>", {CLOSE: 10}, [NEWLINE, CLOSE]),
    "closed": ("<think></think>", {}, []),
    "skipped": ("", {}, []),
    "chosen": ("", {OPEN: 60, CLOSE: 61}, [OPEN, CLOSE]),
}


def assert_reasons_then_fits(front, name):
    opening, bias, reasoning = OPENINGS[name]
    kwargs = {"chat_template_kwargs": {"opening": opening}, "return_token_ids": True}
    reply = front.chat(messages=ASK, response_format=AS_CITY, logit_bias=bias, extra_body=kwargs)
    (choice,) = reply.choices
    jsonschema.validate(json.loads(choice.message.content), CITY)
    assert choice.finish_reason == "stop"
    assert choice.token_ids[: len(reasoning)] == reasoning


def test_a_stream_outlives_its_worker_and_another_template_gets_no_ids(
    default, scale_out, second_server, folder, smol, tmp_path
):
    ids = smol.tokenizer.backend.encode(", ".join(map(str, range(20)))).ids
    endless = {"max_tokens": 60, "extra_body": {"ignore_eos": True}}
    expected = directly(default.worker, ids, max_tokens=60, ignore_eos=True)["text"]
    directly(scale_out.worker, ids)  # Its cache then draws the request.
    with routed(folder, scale_out.worker, default.worker) as both:
        wait_until(lambda: both.rows()[0]["cache"]["blocks"])
        chunks = iter(both.complete(ids, stream=True, **endless))
        text = next(chunks).choices[0].text
        assert both.headers["x-render-worker"] == scale_out.worker
        second_server.close()
        assert text + "".join(chunk.choices[0].text for chunk in chunks) == expected
        assert metric(both.url, "render_serve_router_failovers_total") == 1

    wait_until(lambda: scale_out.rows()[0]["state"] == "down")
    (template := tmp_path / "other.jinja").write_text(THINKING)
    port = httpx.URL(scale_out.worker).port
    with vllm_serve(folder, "--chat-template", template, port=port):
        wait_until(lambda: scale_out.rows()[0]["state"] == "up", 300)
        scale_out.mode = "text"
        scale_out.chat(messages=ASK, max_tokens=2)
        assert scale_out.headers["x-render-reason"] == "probe_failed: chat"


def test_with_scale_out_a_reasoning_parser_delays_nothing(thinker):
    flags = ("--reasoning-parser", "deepseek_r1", "--enable-scale-out")
    with vllm_serve(thinker, *flags) as url, routed(thinker, url) as front:
        for name in OPENINGS:
            assert_reasons_then_fits(front, name)
        shape = {"structured_outputs": {"regex": "[x-z]{3}"}}
        assert re.fullmatch("[x-z]{3}", front.complete("Hi", extra_body=shape).choices[0].text)


def test_without_scale_out_a_reasoning_parser_gets_only_what_it_would_not_delay(thinker):
    # A busy machine must not keep the router from seeing how vLLM answers its trial.
    patient = ["--health-timeout=120"]
    with (
        vllm_serve(thinker, "--reasoning-parser", "deepseek_r1") as url,
        routed(thinker, url, flags=patient) as front,
    ):
        thought = {"role": "assistant", "content": "Paris.", "reasoning_content": "Hm."}
        front.chat(messages=[*ASK, thought, *ASK], max_tokens=2)
        assert front.headers["x-render-mode"] == "tokens"
        assert_reasons_then_fits(front, "open")
        assert_reasons_then_fits(front, "closed")
        front.mode = "text"
        front.chat(messages=ASK, response_format=AS_CITY, max_tokens=2)
        assert front.headers["x-render-reason"] == "capability: early_grammar"
