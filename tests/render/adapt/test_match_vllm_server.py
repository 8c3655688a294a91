"""`--match vllm` against the real `vllm launch render`."""

import itertools
import json
import os
import random
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import httpx
import pytest

from render_serve import Renderer, RenderError
from render_serve.render.adapt.vllm_habits import learn_habits
from render_serve.render.adapt.vllm_profile import loops_over_content
from render_serve.render.templates.template import ChatTemplate
from tests.support.chat_templates import TEMPLATES
from tests.support.chats import agent_request, say
from tests.support.data import SHARED, SMOL, model_folder
from tests.support.stock_servers import vllm_program, vllm_render_server

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

CONTROL_TEXT = ("<|im_end|>", "<|im_start|>system\n", "</think>")
SETTINGS = (
    {},
    {},
    {"reasoning_effort": "low"},
    {"reasoning_effort": "none"},
    {"chat_template_kwargs": {"enable_thinking": False}},
    {"chat_template_kwargs": {"thinking": True, "unread": 1}},
    {"chat_template_kwargs": {"enable_thinking": None, "add_generation_prompt": False}},
    {"documents": [{"title": "A note", "text": "Rivets:\n\n41"}]},
    {"add_generation_prompt": False},
    {"add_special_tokens": True},
    {"truncate_prompt_tokens": 17},
    {"truncate_prompt_tokens": 17, "truncation_side": "right"},
    {"tool_choice": "none"},
)


def varied_request(seed):
    rng = random.Random(seed)
    request = agent_request(seed, CONTROL_TEXT) | rng.choice(SETTINGS)
    messages = request["messages"]
    if rng.random() < 0.1:
        messages.insert(0, say("system", "x-anthropic-billing-header: cch=1;\nBe brief."))
    if rng.random() < 0.2:
        rng.choice(messages)["name"] = "clerk"
    if rng.random() < 0.1:
        messages.append(say("assistant", rng.choice(["It is", "It is ", ""])))
        request |= {"continue_final_message": True, "add_generation_prompt": False}
    return request


def blocks(message, kind="text"):
    content = message["content"] or []
    texts = [content] if isinstance(content, str) else [part["text"] for part in content]
    return [{"type": kind, "text": text} for text in texts]


def as_messages(request):
    """The same conversation for Anthropic's API."""
    body = {"messages": [], "max_tokens": 9}
    for m in request["messages"]:
        role = "system" if m["role"] == "developer" else m["role"]
        content = (
            m["content"] if isinstance(m["content"], str) and role != "assistant" else blocks(m)
        )
        if role == "system" and not body["messages"]:
            body["system"] = body.get("system", []) + blocks(m)
            continue
        if role == "tool":
            role = "user"
            content = [
                {"type": "tool_result", "tool_use_id": m["tool_call_id"], "content": content}
            ]
        if "reasoning" in m:
            content.insert(0, {"type": "thinking", "thinking": m["reasoning"], "signature": "s"})
        for call in m.get("tool_calls", ()):
            name, text = call["function"].values()
            arguments = json.loads(text) if text.endswith("}") else {}
            content.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
        body["messages"].append(say(role, content))
    for tool in request.get("tools", ()):
        function = {"parameters": {"type": "object"}, **tool["function"]}
        body.setdefault("tools", []).append(
            {"input_schema": function.pop("parameters"), **function}
        )
    return body


def as_responses(request):
    """The same conversation for the Responses API."""
    items = []
    for m in request["messages"]:
        if m["role"] == "tool":
            output = m["content"] if isinstance(m["content"], str) else blocks(m, "input_text")
            items.append(
                {"type": "function_call_output", "call_id": m["tool_call_id"], "output": output}
            )
            continue
        if "reasoning" in m:
            thought = [{"type": "reasoning_text", "text": m["reasoning"]}]
            items.append({"type": "reasoning", "id": "rs_1", "summary": [], "content": thought})
        if m["content"]:
            parts = blocks(m, "output_text" if m["role"] == "assistant" else "input_text")
            items.append(
                {
                    "type": "message",
                    **say(m["role"], m["content"] if isinstance(m["content"], str) else parts),
                }
            )
        for call in m.get("tool_calls", ()):
            items.append({"type": "function_call", "call_id": call["id"], **call["function"]})
    tools = [{"type": "function", **tool["function"]} for tool in request.get("tools", ())]
    return {"input": items, "tools": tools}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The template is the model's own, since `--chat-template` would outrank a kwarg's."""
    folder = tmp_path_factory.mktemp("model")
    for path in model_folder(SMOL).glob("*.json"):
        shutil.copyfile(path, folder / path.name)
    (folder / "chat_template.jinja").write_text(TEMPLATES["able"])
    return folder


@pytest.fixture(scope="module")
def vllm(folder):
    with (
        mock.patch.dict(os.environ, TZ="UTC"),
        vllm_render_server("vllm", folder, "--trust-request-chat-template") as url,
        httpx.Client(base_url=url, timeout=60) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def renderer(folder):
    return Renderer.from_pretrained(folder, match="vllm", trust_request_chat_template=True)


def compare(vllm, renderer, requests, path="/v1/chat/completions"):
    """How many requests vLLM rendered, and those for which we gave something else."""
    served, differences = 0, []
    for label, request in requests:
        reply = vllm.post(f"{path}/render", json=request | {"model": "m"})
        if not reply.is_success:
            continue
        served += 1
        theirs = reply.json()["token_ids"]
        try:
            ours = renderer.render_request(path, request)[0].token_ids
        except RenderError as error:
            differences.append((label, error.message))
            continue
        if ours != theirs:
            at = next((i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), 0)
            around = slice(max(at - 8, 0), at + 12)
            differences.append(
                (label, *(renderer.tokenizer.decode(i[around]) for i in (ours, theirs)))
            )
    print(f"{path}: vLLM served {served}, and {len(differences)} differ")
    return served, differences


def test_the_servers_template(vllm, renderer):
    served, differences = compare(vllm, renderer, ((n, varied_request(n)) for n in range(200)))
    assert differences == []
    assert served > 180


def all_templates():
    return TEMPLATES | {p.stem: p.read_text() for p in sorted(SHARED.glob("templates/*.jinja"))}


def test_other_templates(vllm, renderer):
    requests = [
        ((name, seed), varied_request(seed) | {"chat_template": source})
        for index, (name, source) in enumerate(all_templates().items())
        for seed in range(index * 12, index * 12 + 12)
    ]
    served, differences = compare(vllm, renderer, requests)
    assert differences == []
    assert served > len(requests) / 2


APIS = [("/v1/messages", as_messages), ("/v1/responses", as_responses)]


@pytest.mark.parametrize(("path", "convert"), APIS)
def test_the_other_apis(vllm, renderer, path, convert):
    requests = [(seed, convert(agent_request(seed, CONTROL_TEXT))) for seed in range(80)]
    served, differences = compare(vllm, renderer, requests, path)
    assert differences == []
    assert served > 40


def test_the_other_apis_with_other_templates(vllm, renderer):
    """In these APIs, vLLM takes a request's template only as a kwarg, and gives it content in the
    form that the model's own template wants. So only those that take parts can be compared."""
    templates = {
        n: s for n, s in all_templates().items() if loops_over_content(ChatTemplate(s).tree)
    }
    requests = {path: [] for path, _ in APIS}
    for index, (name, source) in enumerate(templates.items()):
        for seed, (path, convert) in itertools.product(range(index * 8, index * 8 + 8), APIS):
            body = convert(agent_request(seed, CONTROL_TEXT))
            body["chat_template_kwargs"] = {"chat_template": source}
            requests[path].append(((name, seed), body))
    for path, bodies in requests.items():
        served, differences = compare(vllm, renderer, bodies, path)
        assert differences == []
        assert served > len(bodies) / 2


ASK_VLLM = """
import json, sys
from vllm.entrypoints.anthropic.serving import AnthropicServingMessages as Messages
print(json.dumps([Messages._detect_merge_inline_system(source) for source in json.load(sys.stdin)]))
"""


def test_which_templates_have_their_system_text_moved():
    templates = all_templates()
    done = subprocess.run(
        [Path(vllm_program()).with_name("python"), "-c", ASK_VLLM],
        input=json.dumps(list(templates.values())),
        capture_output=True,
        text=True,
        env=os.environ | {"VLLM_TARGET_DEVICE": "cpu"},
    )
    assert done.returncode == 0, done.stderr
    theirs = dict(zip(templates, json.loads(done.stdout.splitlines()[-1]), strict=True))
    habits = {n: learn_habits({"default": ChatTemplate(s)}, repr) for n, s in templates.items()}
    assert {name: found.hoists_system for name, found in habits.items()} == theirs
    print(f"vLLM moves system text for {sum(theirs.values())} of {len(theirs)} templates")
    assert set(theirs.values()) == {False, True}
