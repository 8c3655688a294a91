import json

import pytest

from render_serve import Renderer, RenderError
from tests.support.replies import write_model

# Shows what Kimi-K3's own prompt code would be given.
TEMPLATE = (
    "{{ [tools or none, thinking | default(none), thinking_effort | default(none), "
    "tool_choice | default(none), response_format | default(none), "
    "response_schema | default(none)] | tojson }}\n"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ m.tools | default('') }}{% endfor %}"
)
USER = {"role": "user", "content": "Hi"}


@pytest.fixture(scope="module")
def renderer(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("kimi"), TEMPLATE, model_type="kimi_k3")
    return Renderer.from_pretrained(folder)


def tool(name, **fields):
    return {"type": "function", "function": {"name": name, **fields}}


def shown(renderer, **request):
    return json.JSONDecoder().raw_decode(renderer.render({"messages": [USER], **request}).text)[0]


def test_kwargs_come_from_the_request_and_null_tool_fields_go(renderer):
    schema = {"type": "object", "default": None}
    assert shown(
        renderer,
        tools=[tool("f", description=None, parameters=schema)],
        tool_choice="required",
        reasoning_effort="max",
        response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
    ) == [[tool("f", parameters=schema)], True, "max", "required", "json_schema", schema]


def test_the_callers_kwargs_win(renderer):
    kwargs = {"thinking_effort": "low"}
    assert shown(renderer, reasoning_effort="max", chat_template_kwargs=kwargs)[2] == "low"
    assert shown(renderer, reasoning_effort="none")[1:3] == [False, None]
    with pytest.raises(RenderError, match="low, high, max"):
        shown(renderer, chat_template_kwargs={"thinking_effort": "medium"})


@pytest.mark.parametrize(
    ("sent", "near"), [("minimal", "low"), ("medium", "high"), ("xhigh", "max")]
)
def test_an_effort_that_it_lacks_becomes_a_near_one(renderer, sent, near):
    assert shown(renderer, reasoning_effort=sent)[2] == near
    (warning,) = renderer.render({"messages": [USER], "reasoning_effort": sent}).warnings
    assert warning.code == "reasoning_effort_changed"


def test_three_tokens_are_left_out_of_usage(renderer):
    assert renderer.render({"messages": [USER]}).uncounted_tokens == 3


def test_tools_may_ride_on_an_empty_system_message(renderer):
    messages = [{"role": "system", "content": "", "tools": [tool("later")]}, USER]
    assert "later" in renderer.render({"messages": messages}).text


@pytest.mark.parametrize(
    ("content", "name"), [("Text.", "g"), ("", "f"), ("", "1g"), ("", "g" * 257), ("", "")]
)
def test_bad_message_tools_are_refused(renderer, content, name):
    messages = [USER, {"role": "system", "content": content, "tools": [tool(name)]}]
    with pytest.raises(RenderError) as refusal:
        renderer.render({"messages": messages, "tools": [tool("f")]})
    assert refusal.value.param.startswith("messages[1].tools")
