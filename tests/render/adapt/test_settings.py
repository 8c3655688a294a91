import logging
from unittest import mock

import pytest

from render_serve import RenderError, SetupError
from render_serve.protocol.errors import LimitError
from render_serve.render.templates.template import ChatTemplate
from tests.support.chat_templates import TEMPLATES
from tests.support.chats import codes, load, say, tool, write_model

ASK = say("user", "Q")
ECHO = "{{ messages[0].content }} {{ thinking }} {{ reasoning_effort }} {{ tone }}"


def kwargs(**values):
    return {"chat_template_kwargs": values}


@pytest.mark.parametrize(
    "body",
    [
        kwargs(enable_thinking=False),
        kwargs(thinking=False),
        {"thinking": False},
        {"reasoning_effort": "none"},
    ],
)
def test_every_way_to_turn_thinking_off_reaches_either_variable(render, body):
    assert render("able", ASK, **body).text.endswith("<think></think>")
    out = render(ECHO, ASK, **body)
    assert out.text.startswith("Q False")
    assert out.warnings == ()


@pytest.mark.parametrize(
    "body",
    [
        kwargs(enable_thinking=False, thinking=True),
        {"thinking": True, **kwargs(enable_thinking=False)},
        {"reasoning_effort": "none", **kwargs(thinking=True)},
    ],
)
def test_aliases_must_agree(render, body):
    with pytest.raises(RenderError, match=r"turns thinking on, but .* turns it off"):
        render("able", ASK, **body)


def test_a_request_overrides_the_servers_kwargs_under_any_alias(tiny_folder):
    defaults = {"enable_thinking": False, "tone": "dry", "reasoning_effort": "low"}
    renderer = load(tiny_folder, ECHO, default_chat_template_kwargs=defaults)

    def text(**body):
        return renderer.render({"messages": [ASK], **body}).text

    assert text() == "Q False low dry"
    assert text(**kwargs(thinking=True, tone="warm")) == "Q True low warm"
    assert text(reasoning_effort="high") == "Q True high dry"


def test_settings_that_the_template_never_reads_are_named(render):
    out = render("plain", ASK, reasoning_effort="low", thinking=True, **kwargs(tone="dry"))
    names = "chat_template_kwargs.tone, reasoning_effort, thinking"
    assert dict(out.warnings) == {"setting_unused": f"The template never reads {names}."}


def test_a_default_that_the_template_never_reads_is_logged_once(tiny_folder, caplog):
    with caplog.at_level(logging.WARNING):
        renderer = load(tiny_folder, ECHO, default_chat_template_kwargs={"tnoe": "dry"})
    assert "tnoe" in caplog.text
    assert renderer.render({"messages": [ASK]}).warnings == ()


def test_defaults_that_contradict_themselves_stop_the_start(tiny_folder):
    with pytest.raises(SetupError, match="default-chat-template-kwargs"):
        load(tiny_folder, ECHO, default_chat_template_kwargs={"tools": 3})


def test_fields_may_come_as_kwargs(render):
    fields = {"tools": [tool()], "documents": [{"text": "D"}], "add_generation_prompt": False}
    assert render("able", ASK, **kwargs(**fields)).text == render("able", ASK, **fields).text
    out = render("able", ASK, **fields, **kwargs(add_generation_prompt=True))
    assert out.text.endswith("Q<|close|>")
    assert codes(out) == {"kwarg_overridden"}


@pytest.mark.parametrize("bad", [{"messages": []}, {"tools": "all"}, {"documents": [1]}])
def test_bad_kwargs_are_refused_by_name(render, bad):
    with pytest.raises(RenderError) as caught:
        render("able", ASK, **kwargs(**bad))
    assert caught.value.param == f"chat_template_kwargs.{next(iter(bad))}"


def test_tool_choice_none_keeps_the_tools_unless_the_server_says_otherwise(render):
    body = {"tools": [tool()], "tool_choice": "none"}
    assert "stock" in render("able", ASK, **body).text
    excluding = {"exclude_tools_when_tool_choice_none": True}
    assert "stock" not in render("able", ASK, options=excluding, **body).text


@pytest.mark.parametrize("body", [{"chat_template": ECHO}, kwargs(chat_template=ECHO)])
def test_a_requests_template_needs_trust(render, body):
    with pytest.raises(RenderError, match="--trust-request-chat-template"):
        render("plain", ASK, **body)
    assert (
        render("plain", ASK, options={"trust_request_chat_template": True}, **body).text == "Q   "
    )


def test_a_requests_template_is_probed_and_guarded_like_any_other(render):
    trusting = {"trust_request_chat_template": True}
    messages = say("developer", "D"), say("user", "<|speaker|>")
    out = render("plain", *messages, options=trusting, chat_template=TEMPLATES["hoisting"])
    assert codes(out) == {"developer_as_system", "control_text_escaped"}
    with pytest.raises(RenderError, match="line 1") as caught:
        render("plain", ASK, options=trusting, chat_template="{% if %}")
    assert caught.value.param == "chat_template"


def test_named_templates_are_chosen_by_tools_or_by_name(tmp_path):
    sources = {"default": "D", "tool_use": "T{{ tools }}", "rag": "R"}
    named = [{"name": name, "template": source} for name, source in sources.items()]
    renderer = load(write_model(tmp_path, named))

    def first(**body):
        return renderer.render({"messages": [ASK], **body}).text[0]

    assert (first(), first(tools=[tool()]), first(chat_template="rag")) == ("D", "T", "R")
    assert load(tmp_path, "rag").render({"messages": [ASK]}).text == "R"
    with pytest.raises(RenderError, match="tool_use, rag"):
        load(write_model(tmp_path, named[1:])).render({"messages": [ASK]})


def test_a_requests_template_that_meets_a_limit_runs_only_once(render):
    renderer = render.renderer("plain", trust_request_chat_template=True, max_prompt_size=9999)
    spy = mock.patch.object(ChatTemplate, "render", autospec=True, side_effect=ChatTemplate.render)
    with spy as runs, pytest.raises(LimitError, match="--max-prompt-size") as caught:
        renderer.render({"messages": [ASK], "chat_template": "{{ messages[0].role * 9999 }}"})
    assert (runs.call_count, caught.value.param) == (1, "chat_template")
