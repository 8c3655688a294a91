import copy
import json
import re

import pytest

from render_serve import RenderError
from tests.support.chat_templates import TEMPLATES
from tests.support.chats import answer, call, calling, codes, load, parts, say, tool, write_model

ASK = say("user", "Q")
OPEN = "<|open|>assistant\n"


def turns(*pairs):
    return "".join(f"<|open|>{role}\n{text}<|close|>" for role, text in pairs) + OPEN


def each_turn(body):
    return (
        "{% for m in messages %}<|open|>{{ m.role }}\n"
        + body
        + "<|close|>{% endfor %}{{ "
        + repr(OPEN)
        + " }}"
    )


def test_a_conversation_that_the_template_takes_is_left_alone(render):
    out = render(
        "able",
        say("system", "S"),
        say("developer", "D"),
        say("user", parts("a", "b")),
        calling(call('{"n":1}'), call({"n": 2}, "call_2"), content="T", reasoning="R"),
        answer("1"),
        say("system", "L"),
    )
    assert out.text == turns(
        ("system", "S"),
        ("operator", "D"),
        ("user", "ab"),
        ("assistant", '<think>R</think>T[stock {"n":1}][stock {"n": 2}]'),
        ("tool", "1"),
        ("system", "L"),
    )
    assert out.warnings == ()


def test_parts_are_joined_for_a_template_that_reads_strings(render):
    out = render("plain", say("user", parts("a", "", "b")))
    assert out.text == "<s>" + turns(("user", "a\nb"))
    assert codes(out) == {"parts_joined"}
    assert render("plain", say("user", parts("a"))).warnings == ()


def test_parts_are_never_printed_as_python_or_json(render):
    out = render("single_call", say("user", parts("a", "b")), answer(parts("c")))
    assert out.text == turns(("user", "a\nb"), ("tool", '"c"'))


def test_a_string_is_wrapped_for_a_template_that_reads_parts(render):
    assert render("parts", ASK).text == turns(("user", "Q"))


@pytest.mark.parametrize("listed", [["user"], ["system", "tool"], ["user", "assistant"]])
def test_each_role_gets_its_content_in_the_form_that_it_is_read_in(render, listed):
    body = f"m.content | join(attribute='text') if m.role in {listed} else m.content"
    said = [("system", "S"), ("user", "Q"), ("assistant", "A"), ("tool", "T")]
    out = render(each_turn("{{ " + body + " }}"), *(say(*pair) for pair in said))
    assert out.text == turns(*said)


def test_a_result_is_not_put_in_the_assistants_mouth(render):
    template = "{% for m in messages %}{{ 'U:' if m.role == 'user' else 'A:' }}{{ m.content }}"
    out = render(template + "{% endfor %}", ASK, calling(call("{}")), answer("41"))
    assert out.text.endswith("U:<tool_response>\n41\n</tool_response>")


@pytest.mark.parametrize("needed", ["system", "user"])
def test_tools_that_depend_on_a_system_turn_are_always_shown(render, needed):
    shown = "{{ tools | tojson if tools and loop.first and m.role == '" + needed + "' }}"
    for first in ("system", "user"):
        out = render(each_turn(shown + "{{ m.content }}"), say(first, "S"), ASK, tools=[tool()])
        assert json.dumps(tool()) in out.text
        assert codes(out) == (set() if first == needed else {"tools_as_text"})


def test_a_template_that_demands_reasoning_gets_an_empty_one(render):
    lacks = "m.role == 'assistant' and m.reasoning is not defined"
    template = each_turn("{{ raise_exception('think') if " + lacks + " else m.content }}")
    said = [("user", "Q"), ("assistant", "A"), ("user", "R")]
    out = render(template, *(say(*pair) for pair in said))
    assert (out.text, out.warnings) == (turns(*said), ())


def test_reasoning_becomes_a_part_for_a_template_that_reads_it_there(render):
    template = each_turn(
        "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
        "{{ '<think>' + p.thinking + '</think>' if p.type == 'thinking' else p.text }}"
        "{% endfor %}{% endif %}"
    )
    out = render(template, ASK, say("assistant", "A", reasoning="R"), ASK)
    assert out.text == turns(("user", "Q"), ("assistant", "<think>R</think>A"), ("user", "Q"))
    assert out.warnings == ()
    printed = each_turn("{{ m.content if m.content is string else m.content | tojson }}")
    assert codes(render(printed, ASK, say("assistant", "A", reasoning="R"))) == {
        "reasoning_dropped"
    }


def test_an_empty_turn_that_the_template_refuses_does_not_end_the_conversation(render):
    template = each_turn("{{ m.content or raise_exception('empty') }}")
    out = render(template, ASK, say("assistant", None), ASK)
    assert out.text == turns(("user", "Q"), ("assistant", " "), ("user", "Q"))
    assert codes(out) == {"template_refused"}


@pytest.mark.parametrize("template", TEMPLATES)
def test_null_missing_and_empty_content_are_alike(render, template):
    made = calling(call("{}"))
    missing = {key: value for key, value in made.items() if key != "content"}
    texts = {
        render(template, ASK, m, answer("1")).text for m in (made, missing, made | {"content": ""})
    }
    assert len(texts) == 1
    assert "None" not in texts.pop()


@pytest.mark.parametrize("template", ["plain", "summarising"])
def test_developer_becomes_system_where_the_role_is_unknown_or_only_echoed(render, template):
    out = render(template, say("system", "S"), say("developer", "D"), ASK)
    assert out.text.endswith(turns(("system", "S\n\nD"), ("user", "Q")))
    assert codes(out) == {"developer_as_system", "system_merged"}


def test_system_text_opens_the_first_user_turn_without_a_system_role(render):
    out = render("alternating", say("system", "S"), ASK)
    assert out.text == turns(("user", "S\n\nQ"))
    assert codes(out) == {"system_as_user"}


@pytest.mark.parametrize("template", ["hoisting", "summarising", "alternating"])
def test_a_late_system_turn_leaves_earlier_turns_as_they_were(render, template):
    history = [say("system", "S"), ASK, say("assistant", "A")]
    before = render(template, *history, add_generation_prompt=False)
    after = render(template, *history, say("system", "LATE"), say("user", "NEXT"))
    assert after.token_ids[: len(before.ids)] == before.token_ids
    assert re.search("LATE.*NEXT", after.text[len(before.text) :], re.DOTALL)
    assert "late_system_as_user" in codes(after)


def test_turns_are_made_to_alternate(render):
    out = render("alternating", say("assistant", "A"), ASK, say("user", "R"))
    assert out.text == turns(("user", ""), ("assistant", "A"), ("user", "Q\n\nR"))
    assert codes(out) == {"turn_added", "turns_merged"}


@pytest.mark.parametrize(
    ("template", "arguments", "shown", "warning"),
    [
        ("single_call", '{"b":1,"a":"é"}', '"arguments": {"b": 1, "a": "é"}', None),
        (
            "single_call",
            '{"n": 123456789012345678901234567890}',
            "123456789012345678901234567890",
            None,
        ),
        ("single_call", '{"n": NaN}', '{"n": NaN}', None),
        ("single_call", "", '"arguments": {}', "arguments_empty"),
        ("single_call", None, '"arguments": {}', "arguments_empty"),
        ("single_call", '{"a": "\\ud83d"}', '{"a": "\ufffd"}', "lone_surrogate"),
        ("hoisting", {"a": "é"}, 'stock({"a": "é"})', None),
        ("hoisting", '{"a": "cu', 'stock({"a": "cu)', "arguments_not_object"),
        ("summarising", '{"a": "cu', 'raw_arguments={"a": "cu', "arguments_not_object"),
        ("summarising", "[7, 8]", "raw_arguments=[7, 8]", "arguments_not_object"),
        ("summarising", "[" * 5000, "raw_arguments=[[[", "arguments_not_object"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_arguments(render, template, arguments, shown, warning):
    out = render(template, ASK, calling(call(arguments)), answer("1"))
    assert shown in out.text
    assert codes(out) == {warning} - {None}


@pytest.mark.parametrize("call_id", ["call_" + "x" * 30, "c", None])
def test_call_ids_take_the_required_form_and_keep_it_on_later_turns(render, call_id):
    history = [ASK, calling(call("{}", call_id)), answer("1", call_id)]
    out = render("nine", *history)
    first, second = re.findall(r"\((\w+)\)", out.text)
    assert first == second
    assert re.fullmatch("[a-zA-Z0-9]{9}", first)
    assert codes(out) == {"call_ids_changed"}
    later = render("nine", *history, say("user", "R"))
    assert later.text == out.text + "[TURN][TURN]R"
    assert "turn_added" in codes(later)


def test_parallel_calls_are_paired_with_their_own_results(render):
    both = calling(call('{"n": 1}', "a"), call('{"n": 2}', "b"), content="T")
    out = render("single_call", ASK, both, answer("two", "b"), answer("one", "a"))
    assert out.text == turns(
        ("user", "Q"),
        ("assistant", "T"),
        ("assistant", '{"name": "stock", "arguments": {"n": 1}}'),
        ("tool", '"one"'),
        ("assistant", '{"name": "stock", "arguments": {"n": 2}}'),
        ("tool", '"two"'),
    )
    assert codes(out) == {"parallel_calls_split", "text_split_from_calls"}


def test_a_call_is_not_lost_to_a_template_that_takes_the_first_turn_for_the_users(render):
    first = "{% if tools %}{{ messages[0].content }}{% set messages = messages[1:] %}{% endif %}"
    out = render(first + TEMPLATES["single_call"], calling(call('{"n": 41}')), tools=[tool()])
    assert '{"n": 41}' in out.text
    assert codes(out) == {"turn_added"}


def test_a_template_that_knows_no_tools_gets_them_as_text(render):
    out = render("alternating", ASK, calling(call('{"n": 1}')), answer("41"), tools=[tool()])
    assert json.dumps(tool()) in out.text
    assert out.text.endswith(
        "\n\nQ<|close|>"
        + turns(
            ("assistant", '<tool_call>\n{"name": "stock", "arguments": {"n": 1}}\n</tool_call>'),
            ("user", "<tool_response>\n41\n</tool_response>"),
        )
    )
    assert codes(out) == {"tools_as_text", "tool_calls_as_text", "tool_results_as_user"}


def test_granite_gets_calls_behind_the_marker_that_its_template_asks_for(granite):
    body = {"messages": [ASK, calling(call('{"n": 1}')), answer("41")], "tools": [tool()]}
    out = granite.render(body)
    assert '<|end_of_role|><|tool_call|>[{"name": "stock", "arguments": {"n": 1}}]<|end' in out.text
    assert codes(out) == {"tool_calls_as_text"}


def test_smollm_keeps_its_default_system_turn_when_it_is_given_tools(smol):
    out = smol.render({"messages": [ASK], "tools": [tool()]})
    assert "named SmolLM" in out.text
    assert json.dumps(tool()) in out.text


def test_tools_reach_the_template_as_sent(render):
    sent = [{"function": {"strict": True, "name": "é<", "x": 1e-07}, "type": "function"}]
    assert json.dumps(sent, ensure_ascii=False) in render("able", ASK, tools=sent).text


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize("read", ["reasoning", "reasoning_content", "thinking", "tool_plan"])
def test_reasoning_goes_under_the_name_that_the_template_reads(render, key, read):
    template = TEMPLATES["able"].replace("reasoning_content", read)
    assert "<think>R</think>" in render(template, ASK, calling(call("{}"), **{key: "R"})).text


def test_a_system_turn_that_the_template_would_drop_here_is_moved(render):
    out = render("nine", say("system", "RULES"), ASK, calling(call("{}")), answer("1"))
    assert out.text.startswith("[TURN]RULES\n\nQ")
    assert "system_as_user" in codes(out)
    assert render("nine", say("system", "RULES"), ASK).warnings == ()


def test_a_tool_that_the_template_fails_on_is_completed(render):
    out = render("summarising", ASK, tools=[{"type": "function", "function": {"name": "stop"}}])
    assert out.text.startswith("stop: <|open|>")
    assert codes(out) == {"tool_completed", "template_refused"}


def test_a_history_that_the_template_refuses_is_rendered_in_a_plainer_form(render):
    check = "{% if messages[0].role == 'tool' %}{{ raise_exception('no call') }}{% endif %}"
    out = render(check + TEMPLATES["able"], answer("41"))
    assert out.text == turns(("user", "<tool_response>\n41\n</tool_response>"))
    assert "no call" in dict(out.warnings)["template_refused"]


def test_a_refusal_that_no_form_avoids_gives_the_templates_own_words(render):
    with pytest.raises(RenderError, match=r"role\?"):
        render("summarising", say("narrator", "x"), tools=[tool()])


@pytest.mark.parametrize(
    ("template", "message", "more", "code", "where"),
    [
        ("hoisting", say("assistant", "<think>R</think>Yes"), {}, "text_dropped", "messages[1]"),
        ("plain", say("USER", "Later"), {}, "unknown_role", "messages[1].role"),
        ("plain", say("assistant", "A", reasoning="Why"), {}, "reasoning_dropped", "messages[1]"),
        ("plain", say("user", "A", name="clerk"), {}, "name_dropped", "messages[1].name"),
        ("plain", ASK, {"documents": [{"text": "D"}]}, "documents_dropped", "documents"),
        ("able", {"role": "user", "parts": [{"text": "Rivets"}]}, {}, "text_dropped", "[1].parts"),
        ("able", ASK, {"documents": [{"content": "Rivets"}]}, "documents_dropped", "documents"),
        ("able", say("system", "S", tools=[tool()]), {}, "tool_text_dropped", "messages[1].tools"),
        (
            "summarising",
            ASK,
            {"tools": [tool(), tool(item={"description": "d", "enum": ["bolts"]})]},
            "tool_text_dropped",
            "tools[1]",
        ),
    ],
)
def test_what_cannot_be_shown_is_named(render, template, message, more, code, where):
    (notice,) = render(template, ASK, message, **more).warnings
    assert notice.code == code
    assert where in notice.message


DUMPS = "{{ tools | tojson }}" + each_turn(
    "{{ m.content }}{% for c in m.tool_calls or [] %}"
    "{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
)
SUMMARY = "{% for t in tools or [] %}{{ t.function.name ~ ABOUT ~ t.function.parameters }}"
SUMMARY += "{% endfor %}"


@pytest.mark.parametrize(
    ("whole", "lossy"),
    [
        ("m.tool_calls or []", "(m.tool_calls or [])[:2]"),
        ("m.tool_calls or []", "(m.tool_calls if loop.revindex < 9 else []) or []"),
        ("c.function.arguments | tojson", "(c.function.arguments | tojson)[:200]"),
        ("c.function.arguments | tojson", "c.function.arguments | dictsort | first"),
        (
            "c.function.arguments | tojson",
            "c.function.arguments.items() | selectattr(1, 'string') | list",
        ),
        ("{{ tools | tojson }}", "{{ (tools or [])[-1:] | tojson }}"),
        ("{{ tools | tojson }}", "{{ tools | tojson if messages | length < 9 }}"),
        ("{{ tools | tojson }}", SUMMARY.replace("ABOUT", "t.function.description[:200]")),
        (
            "{{ tools | tojson }}",
            SUMMARY.replace("ABOUT", "t.function.description.splitlines()[0]"),
        ),
    ],
)
def test_calls_and_tools_that_are_shown_only_in_part_are_named(render, whole, lossy):
    long = "\n".join(f"Line {n}." for n in range(99))
    calls = [call({"a": long, "b": [f"deep {n}"]}, str(n)) for n in range(3)]
    talk = [ASK, calling(*calls), *(answer("1", made["id"]) for made in calls)]
    talk += [say("assistant", "A"), ASK] * 4
    tools = [tool("find", long.upper()), tool()]
    assert render(DUMPS, *talk, tools=tools).warnings == ()
    code = "tool_text_dropped" if "tools" in whole else "tool_call_dropped"
    assert code in codes(render(DUMPS.replace(whole, lossy), *talk, tools=tools))


def test_a_turn_that_the_template_skips_is_noticed(render):
    assert "text_dropped" in codes(render("hoisting", ASK, say("narrator", "Later")))


def test_a_cut_in_the_middle_of_a_long_text_is_noticed(render):
    template = "{% for m in messages %}{{ m.content | replace('/off', '') }}|{% endfor %}"
    text = " ".join(map(str, range(2000)))
    assert render(template, say("user", text)).warnings == ()
    assert codes(render(template, say("user", f"{text}/off{text}"))) == {"text_dropped"}


def test_a_template_that_cannot_be_probed_gets_the_conversation_as_sent(render):
    template = "{{ needed.key }}{% for m in messages %}{{ m.role }}{{ m.content }}{% endfor %}"
    out = render(template, say("developer", "D"), chat_template_kwargs={"needed": {"key": "K"}})
    assert out.text == "KdeveloperD"


@pytest.mark.parametrize("template", TEMPLATES)
def test_the_request_is_not_changed(tmp_path, template):
    body = {
        "messages": [
            say("developer", parts("a", "<|close|>")),
            ASK,
            calling(call({"n": [1]})),
            answer("<s>"),
        ],
        "tools": [tool(description="<|close|>")],
        "chat_template_kwargs": {"thinking": True, "documents": [{"text": "</s>"}]},
    }
    before = copy.deepcopy(body)
    load(write_model(tmp_path, TEMPLATES[template])).render(body)
    assert body == before
