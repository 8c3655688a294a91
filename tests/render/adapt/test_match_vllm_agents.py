"""`--match vllm` on what agents send beyond plain turns: live, and as vLLM 0.36.0 rendered it.

To record again, run the slow test with RENDER_SERVE_TEST_RECORD=1.
"""

import json
import logging
import os
from pathlib import Path

import httpx
import pytest

from render_serve.fingerprint.manifest import hash_value
from tests.support import chats
from tests.support.chats import answer, call, calling, parts, say, tool
from tests.support.dialects import CHAT, MESSAGES, RESPONSES
from tests.support.stock_servers import vllm_render_server

RECORD = Path(__file__).with_name("vllm_agents.json")
_SHOW = "{{ [tools, enable_thinking | default('-'), documents] | tojson }}"
TEMPLATES = {
    # Takes strings, and system messages anywhere.
    "lenient": _SHOW + "{{ reasoning_effort }}{{ messages | tojson }}{{ add_generation_prompt }}",
    # Takes parts, wants the system message first, and knows only one effort.
    "strict": _SHOW
    + """{% if reasoning_effort == 'none' %}{{ raise_exception('it must think') }}{% endif %}
{%- for m in messages %}{% if m.role == 'system' and not loop.first %}
  {{- raise_exception('too late') }}{% endif %}
  {{- [m.role, m.reasoning | default('-'), m.tool_calls or 0, m.tool_call_id or 0] | tojson }}
  {%- if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}
    {{- '<' + (p.name if p.type == 'tool_reference' else 'text ' + p.text) + '>' }}
  {%- endfor %}{% endif %}
{%- endfor %}{{ reasoning_effort }}{{ add_generation_prompt }}""",
}

HI = say("user", "Hi")
BILLING = "x-anthropic-billing-header: cch=1;\nBe brief."
CHAT_ONLY = {
    "documents": [{"title": "T"}],
    "add_generation_prompt": False,
    "reasoning_effort": "high",
    "add_special_tokens": True,
    "truncate_prompt_tokens": 9,
    "chat_template": "{{ 1 }}",
    "enable_thinking": False,
}


def block(kind, **fields):
    return {"type": kind, **fields}


def after(*messages, **more):
    return {"messages": [HI, *messages], **more}


CHATS = {
    "thinking field": after(thinking={"type": "disabled"}),
    "enable_thinking field": after(enable_thinking=True),
    "thinking parts": after(say("assistant", [block("thinking", thinking="So."), *parts("A")]), HI),
    "refusal": after(say("assistant", None, refusal="No."), HI),
    "refusal beside text": after(say("assistant", "Well.", refusal="No."), HI),
    "function_call": after(say("assistant", "", function_call=call("{}")["function"]), HI),
    "empty reasoning": after(say("assistant", "A", reasoning_content=""), HI),
    "empty arguments": after(calling(call("")), answer(parts("a", "", "b"))),
    "no calls": after(calling(content="A"), HI, tools=[]),
    "deferred tool": after(tools=[tool() | {"defer_loading": True}]),
    "effort and kwarg": after(reasoning_effort="low", chat_template_kwargs={"enable_thinking": 0}),
}


def anthropic_tool(name, **more):
    return {"name": name, "input_schema": {"type": "object"}, **more}


def result(*content):
    use = say("assistant", [block("tool_use", id="c", name="a", input={"é": 1})])
    return use, say("user", [block("tool_result", tool_use_id="c", content=list(content))])


def change(kind, **target):
    named = "tool_definition" if "definition" in target else "tool_reference"
    return say("system", [block(kind, tool=block(named, **target))])


TOOLS = [anthropic_tool("a"), anthropic_tool("b", defer_loading=True), anthropic_tool("c")]
FOUND = block("tool_reference", tool_name="b")
ANTHROPICS = {
    "late system": after(say("system", "Late."), HI, say("system", parts("a", "b")), system="S"),
    "only late system": after(say("system", "Late."), say("system", BILLING)),
    "billing string": after(system=BILLING),
    "billing block": after(system=parts(BILLING, "S")),
    "thinking enabled": after(thinking=block("enabled", budget_tokens=1024), max_tokens=2000),
    "thinking adaptive": after(thinking=block("adaptive"), output_config={"effort": "max"}),
    "thinking disabled": after(thinking=block("disabled"), output_config={"effort": "high"}),
    "thinking between tools": after(thinking=block("between_tools")),
    "hidden thought": after(say("assistant", [block("thinking", thinking="", signature="s")]), HI),
    "redacted thought": after(say("assistant", [block("redacted_thinking", data="x")]), HI),
    "empty user": after(say("assistant", "A"), say("user", parts("")), HI),
    "result in parts": after(*result(*parts("a", "", "b"))),
    "empty result": after(*result()),
    "result with a search": after(*result(block("search_result", title="T", content=parts("x")))),
    "tool reference": after(*result(*parts("Found."), FOUND), tools=TOOLS),
    "lone tool reference": after(*result(FOUND), say("user", [FOUND, *parts("Go.")]), tools=TOOLS),
    "schema without a type": after(tools=[{"name": "a", "input_schema": {"properties": {}}}]),
    "tool changes": after(
        change("tool_addition", name="b"),
        change("tool_addition", definition=anthropic_tool("d")),
        change("tool_addition", definition=anthropic_tool("a", description="New.")),
        change("tool_removal", name="c"),
        tools=TOOLS,
    ),
    "chat fields": after(**CHAT_ONLY),
}


def items(*entries, **more):
    return {"input": [HI, *entries], **more}


def function(name, **more):
    return block("function", name=name, parameters={"type": "object"}, **more)


def space(*tools):
    return block("namespace", name="n", description="About.", tools=list(tools))


def thought(*texts):
    return block("reasoning", id="r", summary=[block("summary_text", text=text) for text in texts])


def said(*texts):
    return block("message", role="assistant", content=[block("output_text", text=t) for t in texts])


def search(*found):
    asked = block("tool_search_call", call_id="s", execution="client", arguments={"query": "é"})
    return asked, block("tool_search_output", call_id="s", execution="client", tools=list(found))


USE = block("function_call", call_id="c", name="a", arguments="{}")
OUTPUT = block("function_call_output", call_id="c", output="41")
GRAMMAR = block("grammar", syntax="lark", definition="start: /.+/")
PATCH = block("custom", name="patch", description="Edits.", format=GRAMMAR)
SEARCH = block("tool_search", execution="client", description="Finds.", parameters={"a": 1})
DEFERRED = function("b", description="Bé.", defer_loading=True, strict=False)
OPENAIS = {
    "custom tools": items(
        block("custom_tool_call", call_id="c", name="patch", input="é\n"),
        block("custom_tool_call_output", call_id="c", output="Done."),
        tools=[PATCH, block("custom", name="bare"), space(PATCH), block("web_search")],
    ),
    "tools in an item": items(
        block("additional_tools", role="developer", tools=[function("z"), space(function("y"))]),
        block("additional_tools", role="developer", tools=[function("a", description="New.")]),
        tools=[function("a"), space(function("x")), function("b")],
    ),
    "search for a declared tool": items(*search(DEFERRED), tools=[SEARCH, DEFERRED]),
    "search for other tools": items(*search(DEFERRED, space(function("x")), PATCH), tools=[SEARCH]),
    "two thoughts": items(thought("a", "b"), thought("c"), said("A"), HI),
    "thought after text": items(said("A"), thought("a"), USE, OUTPUT),
    "empty thought": items(thought(), USE, OUTPUT),
    "text around a call": items(said("A", "B"), USE, said("C"), OUTPUT),
    "text after a call": items(USE, said("A"), OUTPUT),
    "empty answer": items(said(), HI),
    "another agent": items(
        block(
            "agent_message",
            content=[
                block("input_text", text="a"),
                block("encrypted_content", encrypted_content="b"),
            ],
        )
    ),
    "effort": items(reasoning={"effort": "high"}, instructions="S"),
    "chat fields": items(**CHAT_ONLY),
}
CASES = {
    f"{path} {name}": (path, {"model": "m", **extra, **body})
    for path, bodies, extra in (
        (CHAT, CHATS, {}),
        (MESSAGES, ANTHROPICS, {"max_tokens": 9}),
        (RESPONSES, OPENAIS, {}),
    )
    for name, body in bodies.items()
}


@pytest.fixture(scope="module", params=TEMPLATES)
def model(request, tmp_path_factory):
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    folder = chats.write_model(
        tmp_path_factory.mktemp("model"),
        TEMPLATES[request.param],
        config=config | {"max_position_embeddings": 8192},
        tokenizer_class="PreTrainedTokenizerFast",
    )
    return request.param, folder, chats.load(folder, match="vllm", tokenizer_loader="file")


def ours(renderer):
    return {name: renderer.render_request(*case)[0].token_ids for name, case in CASES.items()}


def hashed(ids):
    return {name: hash_value(values)[:8] for name, values in ids.items()}


def test_as_recorded(model):
    template, _, renderer = model
    assert hashed(ours(renderer)) == json.loads(RECORD.read_text())[template]


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_real_server(model):
    (template, folder, renderer), theirs = model, {}
    with vllm_render_server("vllm", folder) as url:
        for name, (path, body) in CASES.items():
            reply = httpx.post(f"{url}{path}/render", json=body, timeout=60)
            assert reply.is_success, (name, reply.text)
            theirs[name] = reply.json()["token_ids"]
    if os.environ.get("RENDER_SERVE_TEST_RECORD"):
        recorded = json.loads(RECORD.read_text()) | {template: hashed(theirs)}
        RECORD.write_text(json.dumps(recorded, indent=1) + "\n")
    text = renderer.tokenizer.decode
    pairs = ((name, ids, theirs[name]) for name, ids in ours(renderer).items())
    assert [(name, text(a), text(b)) for name, a, b in pairs if a != b] == []


@pytest.mark.parametrize(
    ("case", "code"),
    [
        (f"{CHAT} thinking field", "setting_unused"),
        (f"{CHAT} refusal beside text", "text_dropped"),
        (f"{MESSAGES} result with a search", "blocks_skipped"),
        (f"{MESSAGES} chat fields", "setting_unused"),
        (f"{RESPONSES} chat fields", "setting_unused"),
        (f"{RESPONSES} custom tools", "tool_grammar_ignored"),
    ],
)
def test_what_vllm_loses_is_named(model, case, code):
    assert code in chats.codes(model[2].render_request(*CASES[case])[0])


@pytest.mark.parametrize(
    ("template", "hoists"),
    [
        ("{{ messages }}", False),
        ("{{ bos_token }}{{ messages }}", False),
        ("{{ bos_token + 'x' }}{{ messages }}", True),
        ("{{ strftime_now('%Y') }}{{ messages }}", True),
        ("{% generation %}{{ messages }}{% endgeneration %}", True),
    ],
)
def test_a_template_that_fails_in_bare_jinja_has_its_system_text_moved(tmp_path, template, hoists):
    renderer = chats.load(
        chats.write_model(tmp_path, template), match="vllm", tokenizer_loader="file"
    )
    rendered = renderer.render_request(*CASES[f"{MESSAGES} late system"])[0]
    assert ("SLate.ab" in rendered.text, "system_merged" in chats.codes(rendered)) == (hoists,) * 2


@pytest.mark.parametrize(
    ("config", "files", "given", "advice"),
    [
        ({}, {"chat_template.json": '{"chat_template": "{{ messages }}"}'}, None, None),
        ({}, {"chat_template.json": '{"chat_template": "{{ 1 }}"}'}, None, "--chat-template"),
        ({"model_type": "shieldgemma2"}, {}, None, "--chat-template"),
        ({"model_type": "shieldgemma2"}, {}, "{{ messages }}", None),
        ({"model_type": "minicpmv"}, {}, None, None),
        ({"architectures": ["DeepseekV41ForCausalLM"]}, {}, None, "--tokenizer-mode hf"),
        ({}, {"tekken.json": "", "consolidated.safetensors": ""}, None, "--tokenizer-mode hf"),
    ],
)
def test_start_up_says_when_vllm_would_use_another_template(
    tmp_path, caplog, config, files, given, advice
):
    chats.write_model(tmp_path, "{{ messages }}", config=config)
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with caplog.at_level(logging.WARNING):
        chats.load(tmp_path, given)
        assert caplog.messages == []
        chats.load(tmp_path, given, match="vllm", tokenizer_loader="file")
    assert [advice in message for message in caplog.messages] == ([True] if advice else [])
