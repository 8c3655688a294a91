"""Which parser a template gets, and what start-up says when the proof fails."""

import logging

import httpx
import pytest

from render_serve.api.app import create_app
from render_serve.api.server_options import ServerOptions
from render_serve.api.service import Service
from render_serve.cli.served_model import load_model
from render_serve.render.options import RenderOptions
from render_serve.reply.detection import choose_parsers
from render_serve.reply.parsing.families import CALL_FORMATS
from render_serve.reply.reader import ReadOptions
from tests.support.call_samples import template_for
from tests.support.invented_formats import TEXT, chat, each, pairs, thought
from tests.support.replies import TOOLS, Model, Reply, write_model

ARGUMENTS = "{{ c.arguments | tojson }}"
CALL = "<go>{{ c.name }} " + ARGUMENTS + "</go>"


@pytest.fixture
def model_of(tmp_path):
    return lambda template, **options: Model(write_model(tmp_path, template), **options)


def test_a_named_family_keeps_its_name_and_takes_the_templates_spelling(model_of):
    call = '<tool_call>{"name":"{{ c.name }}","arguments":' + ARGUMENTS + "}</tool_call>"
    parsers = choose_parsers(model_of(chat(TEXT + each(call))).renderer)
    assert (parsers.calls, parsers.faults) == ("hermes", ())
    assert parsers.call_format.syntax.form.startswith('<tool_call>{"name":"$name",')


def test_a_marker_that_many_families_share_names_none_of_them(model_of):
    model = model_of(chat(TEXT + each(CALL.replace("go>", "tool_call>"))))
    assert (model.format.tool_call_parser, model.format.faults) == ("template", ())


def test_a_familys_own_token_brings_its_stop_tokens(model_of):
    call = '<|python_tag|>{"tool": "{{ c.name }}", "input": ' + ARGUMENTS + "}"
    model = model_of(chat(TEXT + each(call, end="<|eom_id|>")))
    assert (model.format.tool_call_parser, model.format.faults) == ("llama3_json", ())
    assert model.format.stop_token_ids == tuple(model.encode("<|eom_id|>"))


def test_a_known_stop_token_after_a_learned_call_stops(model_of):
    model = model_of(chat(TEXT + each(CALL, end="<|eom|>")))
    assert model.format.tool_call_parser == "template"
    assert model.format.stop_token_ids == tuple(model.encode("<|eom|>"))


def test_a_marker_that_the_prompt_asks_for_outranks_bare_history(model_of):
    bare = chat(
        TEXT + each('{"name": "{{ c.name }}", "arguments": ' + ARGUMENTS + "}", between=",")
    )
    assert model_of(bare).format.tool_call_parser == "template"
    model = model_of("Write calls as functools[...]." + bare)
    assert (model.format.tool_call_parser, model.format.faults) == ("phi4_mini_json", ())
    reply = model.read_text(
        'functools[{"name": "find", "arguments": {}}]', ReadOptions(tools=TOOLS)
    )
    assert reply == Reply(calls=(("find", "{}"),))


def test_a_flag_that_contradicts_the_template_wins_and_is_reported(model_of):
    model = model_of(chat(TEXT + each(CALL)), tool_call_parser="kimi_k2")
    parsers = choose_parsers(model.renderer)
    assert parsers.call_format is CALL_FORMATS["kimi_k2"]
    assert parsers.faults == ("A call, as the template writes it, is read as no call.",)


def test_a_reported_name_can_be_given_as_a_flag(model_of):
    flags = {"tool_call_parser": "template", "reasoning_parser": "template"}
    replies = model_of(chat(TEXT + each(CALL)), **flags).format
    assert (replies.tool_call_parser, replies.reasoning_parser) == ("template", None)


@pytest.mark.parametrize("flag", ["tool_call_parser", "reasoning_parser"])
def test_a_parser_that_is_turned_off_is_no_fault(model_of, flag):
    assert model_of(template_for("hermes"), **{flag: "none"}).format.faults == ()


def test_a_prompt_that_closes_the_reasoning_before_an_answers_marker(model_of):
    reply = "<muse>{{ m.reasoning or '' }}</muse><say>" + TEXT + "</say>"
    model = model_of(chat(reply, "<muse></muse>"))
    prompt = model.renderer.render({"messages": [{"role": "user", "content": "Hi"}]}).ids
    assert model.read_text("<say>Hello</say>", ReadOptions(), prompt) == Reply("Hello")
    assert model.format.faults == ()


def test_a_label_that_ends_every_turn_is_no_content(model_of):
    model = model_of(chat(thought("<muse>", "</muse>") + TEXT + "<|out|>turn<|go|>"))
    assert model.read_text("Hello<|out|>turn<|go|>", ReadOptions()) == Reply("Hello")
    assert model.format.faults == ()


def test_one_call_a_turn_is_no_fault(model_of):
    first_only = chat(TEXT + each(CALL)).replace("in m.tool_calls", "in m.tool_calls[:1]")
    replies = model_of(first_only).format
    assert (replies.tool_call_parser, replies.faults) == ("template", ())


def test_the_proof_names_the_values_that_do_not_come_back(model_of):
    one_line = pairs("<k>{{ k }}</k><v>{{ v.split('\\n')[0] if v is string else v | tojson }}</v>")
    [fault] = model_of(chat(TEXT + each("<go>{{ c.name }}" + one_line + "</go>"))).format.faults
    assert fault.startswith("A call with a string of several lines, as the template writes it, is")
    assert '"if x:"' in fault


def test_markup_that_would_reach_the_content_is_a_fault(model_of):
    [fault] = model_of(chat("Well: " + TEXT)).format.faults
    assert fault.startswith("An answer, as the template writes it, is read with the content 'Well")


@pytest.mark.parametrize(
    "reply",
    [
        each("{{ c.name }}{{ c.arguments.values() | join }}"),
        each("{{ c.name }}" + ARGUMENTS + ARGUMENTS),
        each("{{ c.name }}" + pairs("{{ k }}{{ v }}")),
        each("{{ c.name }}" + ARGUMENTS),
        each(ARGUMENTS + "{{ c.name }}"),
        each("$name $id {{ c.name }}$arguments" + ARGUMENTS),
        each("{{ c.name }} " + pairs("{{ k }} {{ v }}", " ")),
        "{{ m.reasoning }} {{ m.reasoning }}" + each(CALL * 2),
    ],
)
def test_a_strange_template_starts_and_its_faults_are_true(model_of, reply):
    model = model_of(chat(TEXT + reply))
    assert all(fault[0].isupper() and fault.endswith(".") for fault in model.format.faults)
    if not model.format.faults:
        assert model.read_text("Hello there", ReadOptions(tools=TOOLS)) == Reply("Hello there")


def test_a_template_that_meets_a_limit_is_not_probed_further(model_of):
    endless = "{% macro again() %}{{ again() }}{% endmacro %}"
    probe_only = "{% if 'quokka' in m.content | lower %}{{ again() }}{% endif %}"
    [fault] = model_of(endless + chat(probe_only + TEXT)).format.faults
    assert "could not be checked, because the chat template passed the limit" in fault


async def test_faults_are_logged_at_start_up_and_shown_in_the_status(tmp_path, caplog):
    folder = write_model(tmp_path, chat("Well: " + TEXT))
    served = load_model(str(folder), ServerOptions(), RenderOptions())
    warnings = [r.getMessage() for r in caplog.records if r.levelno == logging.WARNING]
    assert warnings == [f"replies may be misread. {served.replies.faults[0]}"]
    app = create_app(Service(role="render", models=[served], options=ServerOptions()), [])
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://t") as client:
        info = (await client.get("/server_info")).json()
    assert info["parser_faults"] == list(served.replies.faults)
