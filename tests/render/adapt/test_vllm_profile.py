"""The rules of `--match vllm`, one by one. Its neighbour checks them against the real server."""

import json

import pytest

from render_serve.protocol.conversation import Conversation, Message, Notices, ToolCall
from render_serve.render.adapt.vllm_profile import VllmProfile, vllm_settings
from render_serve.render.options import RenderOptions
from render_serve.render.templates.template import ChatTemplate


def fit(*messages, template="", tools=()):
    conversation = Conversation(messages=messages, tools=tools)
    return VllmProfile(ChatTemplate(template)).fit(conversation, Notices())


def test_it_implies_vllms_loader_and_control_tokens():
    options = RenderOptions(match="vllm")
    assert (options.tokenizer_loader, options.control_tokens) == ("transformers", "parse")
    assert RenderOptions(match="vllm", control_tokens="reject").control_tokens == "reject"


@pytest.mark.parametrize(
    ("template", "wants_parts"),
    [
        ("{% for m in messages %}{{ m.content }}{% endfor %}", False),
        ("{% for m in messages %}{% for p in m['content'] | list %}{% endfor %}{% endfor %}", True),
        (
            "{% set r = messages[1:] %}"
            "{% for m in r %}{% for p in m.content %}{% endfor %}{% endfor %}",
            True,
        ),
        ("{% for p in messages[0].content %}{% endfor %}", False),
        ("{% for p in content %}{% endfor %}", True),
        ("{% macro f(content) %}{% for p in content %}{% endfor %}{% endmacro %}", False),
        (
            "{% macro f(x) %}{% for p in x %}{% endfor %}{% endmacro %}"
            "{% for m in messages %}{{ f(m.content) }}{% endfor %}",
            True,
        ),
    ],
)
def test_the_content_form_follows_the_templates_syntax(template, wants_parts):
    content = fit(Message("user", ("a", "", "b")), template=template)["messages"][0]["content"]
    assert content == (
        [{"type": "text", "text": t} for t in ("a", "", "b")] if wants_parts else "a\nb"
    )


def test_a_developer_turn_pulls_all_instructions_to_the_top():
    chat = [Message("system", "S"), Message("user", "Q"), Message("developer", "D")]
    assert fit(*chat)["messages"] == [
        {"role": "system", "content": "S\n\nD"},
        {"role": "user", "content": "Q"},
    ]
    assert len(fit(*chat, template="{# 'developer' #}")["messages"]) == 3


def test_calls_and_tools_take_vllms_shape():
    broken = Message("assistant", None, (ToolCall("c", "f", '{"a": '),))
    tools = [{"function": {"x": 1, "strict": True, "name": "f"}, "type": "function"}]
    assert json.dumps(fit(broken, tools=tools)) == (
        '{"messages": [{"role": "assistant", "content": "", "tool_calls": [{"id": "c", '
        '"function": {"arguments": {}, "name": "f"}, "type": "function"}]}], '
        '"tools": [{"type": "function", "function": {"name": "f", "description": null, '
        '"parameters": null, "strict": true}}]}'
    )


def test_settings():
    kwargs = {"a": "auto", "b": None, "thinking": False, "add_generation_prompt": False}
    request = Conversation(messages=(), reasoning_effort="low", chat_template_kwargs=kwargs)
    assert vllm_settings(request, {"a": 1}).chat_template_kwargs == {
        "a": 1,
        "thinking": False,
        "enable_thinking": True,
        "reasoning_effort": "low",
    }
