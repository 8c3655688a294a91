"""The Compare tab names what broke the shared prefix, and marks it."""

import copy
import functools

import pytest
from playwright.sync_api import expect

from render_serve import Renderer
from tests.support.data import SMOL, model_folder, shared
from tests.support.inspector import chat, paste
from tests.support.scripted_engine import make_service, serving

pytestmark = pytest.mark.slow

# Like Qwen3's: tools follow the system text, and only the last turn keeps its reasoning.
TEMPLATE = """<|im_start|>system
{% if messages[0].role == 'system' %}{{ messages[0].content }}{% endif %}
{% if mood %}Mood: {{ mood }}
{% endif %}{% for tool in tools or [] %}{{ tool | tojson }}
{% endfor %}<|im_end|>
{% for m in messages if m.role != 'system' %}<|im_start|>{{ m.role }}
{% if m.reasoning_content and loop.revindex < 3 %}<think>{{ m.reasoning_content }}</think>
{% endif %}{{ m.content or '' }}
{%- for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% if opens %}<think>{% endif %}{% endif %}"""


@pytest.fixture(scope="module")
def base():
    renderer = Renderer.from_pretrained(
        model_folder(SMOL), chat_template=TEMPLATE, max_model_len=200_000
    )
    with serving(make_service(renderer)) as url:
        yield url


def edited(body, *path, to):
    body = copy.deepcopy(body)
    functools.reduce(lambda value, key: value[key], path[:-1], body)[path[-1]] = to
    return body


def compare(page, first, second):
    paste(page, first, 0)
    paste(page, second, 1)
    return page.locator("#verdict .culprit")


def test_the_message_that_differs_in_long_requests_is_named_and_marked(page, base, tmp_path):
    texts = [f"Turn {i} left {'word ' * 1000}" for i in range(101)]
    first = chat(*texts)
    second = edited(first, "messages", 71, "content", to=texts[71].replace("left", "right"))
    page.goto(base + "/ui/#compare")
    expect(compare(page, first, second)).to_have_text("messages[71] differs.")
    expect(page.locator(".stats").last).to_contain_text("102,")
    for view, marked in [
        ("numbered", [" left", " right"]),
        ("text", [" left", " right"]),
        ("ids", ["2049, ", "1048, "]),
    ]:
        page.select_option("#view", view)
        expect(page.locator(".pane .parting")).to_have_text(marked)
        for pane in page.locator(".pane").all():
            expect(pane.locator(".parting")).to_be_in_viewport()
            expect(pane.locator(".label")).to_have_attribute("data-text", "messages[71] ▸")
        page.screenshot(path=tmp_path / f"{view}.png")
    page.select_option("#view", "text")
    named = "".join(page.locator(".pane").last.locator(".named").all_text_contents())
    assert named == second["messages"][71]["content"] + "<|im_end|>"


def tool(name):
    return {"type": "function", "function": {"name": name, "parameters": {"type": "object"}}}


TALK = chat("One", "Two", "Three", "Four", "Five")
TOOLS = TALK | {"tools": [tool("a"), tool("b"), tool("c")]}
CLAUDE = TALK | {
    "system": "It is 09:41.",
    "tools": [{"name": name, "input_schema": {"type": "object"}} for name in "ab"],
}
RESULT = {"type": "tool_result", "tool_use_id": "c", "content": "cold"}
USED = CLAUDE | chat("One", [{"type": "tool_use", "id": "c", "name": "a", "input": {}}], [RESULT])
INPUT = {"instructions": "It is 09:41.", "input": TALK["messages"]}
THOUGHT = edited(chat("One", "Two", "Three"), "messages", 1, "reasoning_content", to="Hm.")
OPENS = {"chat_template_kwargs": {"opens": True}}
AS_PARTS = edited(TALK, "messages", 0, "content", to=[{"type": "text", "text": "One"}])
LONG = {"input": chat(*(f"Turn {i} {'word ' * 9000}" for i in range(23)))["messages"]}
CASES = [
    (TOOLS, TOOLS | {"tools": [tool("a"), tool("c"), tool("b")]}, "tools[1] differs."),
    (TOOLS | {"tools": [tool("a")]}, TOOLS, "tools[1] is only in the second request."),
    (TOOLS, edited(TOOLS, "tools", 2, to=tool("d")) | chat("Uno"), "tools[2] differs."),
    (CLAUDE, CLAUDE | {"system": "It is 09:42.", "tools": []}, "system differs."),
    (CLAUDE, edited(CLAUDE, "tools", 1, "name", to="c"), "tools[1] differs."),
    (CLAUDE, edited(CLAUDE, "messages", 2, "content", to="Three!"), "messages[2] differs."),
    (
        USED,
        edited(USED, "messages", 2, "content", 0, "content", to="warm"),
        "messages[2].content[0] differs.",
    ),
    (INPUT, INPUT | {"instructions": "It is 09:42."}, "instructions differs."),
    (INPUT, edited(INPUT, "input", 2, "content", to="Drei"), "input[2] differs."),
    ({"prompt": "a b c"}, {"prompt": "a d c"}, "prompt differs."),
    (TALK, edited(AS_PARTS, "messages", 3, "content", to="Vier"), "messages[3] differs."),
    (TALK, edited(TALK, "messages", 3, "role", to="user"), "messages[3] differs."),
    (
        TALK,
        TALK | {"chat_template_kwargs": {"mood": "calm"}, "temperature": 0},
        "The setting chat_template_kwargs differs.",
    ),
    (
        THOUGHT,
        {"messages": [*THOUGHT["messages"], *TALK["messages"][3:]]},
        "The template rewrites messages[1], which is the same in both requests.",
    ),
    (
        chat("One") | OPENS,
        TALK | OPENS,
        "The template opens messages[1] otherwise than the generation prompt did.",
    ),
    (
        {"input": LONG["input"][:3], "truncation": "auto"},
        LONG | {"truncation": "auto"},
        "truncation cuts the prompts at different places.",
    ),
]


def test_each_kind_of_difference_is_named_by_the_callers_own_path(page, base):
    page.goto(base + "/ui/#compare")
    for first, second, said in CASES:
        expect(compare(page, first, second)).to_have_text(said)


def call(name):
    function = {"name": "a", "arguments": f'{{"city": "{name}"}}'}
    return [{"id": "call12345", "type": "function", "function": function}]


AGENT = {
    "messages": [
        {"role": "system", "content": "It is 09:41."},
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "tool_calls": call("Oslo")},
        {"role": "tool", "tool_call_id": "call12345", "content": "cold"},
        {"role": "assistant", "content": "It is cold."},
        {"role": "user", "content": "Thanks"},
    ],
    "tools": TOOLS["tools"],
}
EDITS = {
    **{
        f"messages[{i}]": edited(AGENT, "messages", i, "content", to="It is")
        for i in (0, 1, 3, 4, 5)
    },
    "messages[2]": edited(AGENT, "messages", 2, "tool_calls", to=call("Bergen")),
    "tools[1]": edited(AGENT, "tools", 1, to=tool("z")),
}


# The last three write the tools right after the system text. Mistral's moves that text to the end.
@pytest.mark.parametrize(
    "name",
    [
        *("trl-qwen3", "mistralai-Mistral-Nemo-Instruct-2407", "GLM-4.6"),
        *("MiniMax-M2", "deepseek-ai-DeepSeek-V3.2", "ibm-granite-granite-4.0"),
    ],
)
def test_the_edit_is_named_under_real_templates(page, name):
    template = shared(f"templates/{name}.jinja").read_text()
    renderer = Renderer.from_pretrained(model_folder(SMOL), chat_template=template)
    with serving(make_service(renderer)) as url:
        page.goto(url + "/ui/#compare")
        paste(page, AGENT, 0)
        for path, body in EDITS.items():
            paste(page, body, 1)
            expect(page.locator("#verdict .culprit")).to_have_text(f"{path} differs.")
        for body, said in [
            (AGENT | {"tools": None}, "tools[0] is only in the first request."),
            (AGENT | {"messages": AGENT["messages"][1:]}, "messages[0] differs."),
        ]:
            paste(page, body, 1)
            expect(page.locator("#verdict .culprit")).to_have_text(said)
