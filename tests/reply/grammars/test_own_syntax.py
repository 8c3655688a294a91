"""Which grammar a request gets, and what it leaves free."""

import json

import pytest

from render_serve.protocol.conversation import ToolChoice
from render_serve.protocol.errors import RenderError
from render_serve.render import deadline
from render_serve.reply import own_syntax
from render_serve.reply.bounds.fields import check_constraint
from tests.support.call_samples import template_for
from tests.support.data import shared
from tests.support.grammars import FORMAT, REQUESTS, TOOLS, Bound, closed, model_of, tools_of
from tests.support.replies import PLAIN_TEMPLATE

THINK = ("<think>", "</think>")
REQUIRED = REQUESTS["required"]


def hermes(name="wait", arguments=None):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments or {}})}\n</tool_call>"


def tagged(value):
    parameter = f"<parameter=x>\n{value}\n</parameter>\n"
    return f"<tool_call>\n<function=f>\n{parameter}</function>\n</tool_call>"


def family(name, added=(), **options):
    return model_of(template_for(name), added, **options)


def one_argument(schema, strict=True):
    return tools_of({"f": closed("x", x=schema)}, strict)


def messages(bound):
    return [(notice.code, notice.message.split(": ")[-1]) for notice in bound.notices]


def test_a_format_allows_the_answer_or_calls():
    bound = Bound(family("hermes"), response_format=FORMAT)
    assert bound.allows('{"name": "Oslo"}')
    assert bound.allows(hermes())
    assert not bound.allows('{"name": "Paris"}')
    assert not bound.allows("Oslo")


def test_an_answer_may_begin_as_a_call_does():
    model = model_of(PLAIN_TEMPLATE, tool_call_parser="llama3_json")
    bound = Bound(model, response_format=FORMAT)
    for text in ('{"name": "Oslo"}', '{"name": "find"}', '{"name": "wait", "parameters": {}}'):
        assert bound.allows(text), text
    assert not bound.allows('{"name": "wait"}')


@pytest.mark.parametrize("fields", REQUESTS.values())
def test_parallel_calls_can_be_ruled_out(fields):
    two = f"{hermes()}\n{hermes()}"
    assert Bound(family("hermes"), **fields).allows(two)
    assert Bound(family("hermes"), parallel=False, **fields).allows(hermes())
    assert not Bound(family("hermes"), parallel=False, **fields).allows(two)


def test_a_named_call_is_one_call_of_that_tool():
    bound = Bound(family("hermes"), tool_choice=ToolChoice("named", "wait"))
    assert bound.allows(hermes())
    assert not bound.allows(hermes("find_all"))
    assert not bound.allows(hermes() * 2)
    assert not bound.allows("")


@pytest.mark.parametrize("added", [(), THINK])
@pytest.mark.parametrize("fields", REQUESTS.values())
def test_reasoning_is_free(added, fields):
    model, thought = family("hermes", added), f"A < b. {hermes('nothing')}\n</think>\n\n"
    assert Bound(model, **fields).allows(f"<think>\n{thought}{hermes()}")
    assert not Bound(model, **fields).allows(f"<think>\n{thought}{hermes('nothing')}")
    opened = Bound(model, turn="<|turn|>assistant\n<think>\n", **fields)
    assert opened.own.after_token_ids == (tuple(model.encode("</think>")) if added else ())
    assert opened.allows(("\n\n" if added else thought) + hermes())


@pytest.mark.parametrize("added", [(), ("<tool_call>", "</tool_call>", "<b>")])
def test_strict_tools_leave_text_and_other_tools_free(added):
    tools = [*tools_of({"loose": closed()}, strict=False), *TOOLS]
    bound = Bound(family("hermes", added), tools)
    assert bound.portable is None
    for text in ("", "Any <b> {text}\n倉", "Write `<tool_call>` first.", f"I will.\n{hermes()}"):
        assert bound.allows(text), text
    assert bound.allows(hermes("loose", {"any": [1]}))
    assert not bound.allows("I will." + hermes("wait", {"any": [1]}))
    assert not bound.allows(hermes("unknown"))


def test_without_a_marker_it_is_a_tools_name_that_opens_a_call():
    bound = Bound(model_of(PLAIN_TEMPLATE, tool_call_parser="pythonic"))
    for text in ("[1, 2]", "[find it]", "[finder(1)]", "[find_all(text='a'), wait()]"):
        assert bound.allows(text), text
    assert not bound.allows("[wait(), find_all(text=1)]")
    bound = Bound(model_of(PLAIN_TEMPLATE, tool_call_parser="llama3_json"))
    assert bound.allows('{"name": "waiter", "parameters": {"a": 1}}')
    assert not bound.allows('{"name": "wait", "parameters": {"a": 1}}')


@pytest.mark.parametrize("fields", REQUESTS.values())
def test_a_model_may_open_its_calls_with_another_wrapper(fields):
    bound, calls = Bound(family("granite"), **fields), '[{"name": "wait", "arguments": {}}]'
    for text in (f"<tool_call>{calls}", f"<function_call> {calls}</function_call>"):
        assert bound.allows(text), text
        assert bound.read(bound.taken(text)).calls == (("wait", {}),)
        assert not bound.allows(text.replace("{}", '{"a": 1}'))


@pytest.mark.slow
def test_harmony_has_several_headers_and_a_preamble():
    model = model_of(shared("templates/openai-gpt-oss-120b.jinja").read_text())
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    preamble = "<|channel|>commentary<|message|>I will.<|end|><|start|>assistant"
    call = "<|channel|>commentary to=functions.wait <|constrain|>json<|message|>{}<|call|>"
    assert Bound(model, **REQUIRED).allows(thought + call)
    assert Bound(model).allows(thought + preamble + call)
    assert Bound(model).allows(thought + "<|channel|>final<|message|>Hi.<|return|>")
    assert not Bound(model).allows(thought + preamble + call.replace("wait", "find"))


def test_a_bare_string_may_hold_its_closing_tag():
    bound, value = Bound(family("qwen3_coder"), one_argument({"type": "string"})), "a</parameter> b"
    assert bound.read(bound.taken(tagged(value))).calls == (("f", {"x": value}),)


def test_a_recursive_schema_is_enforced_in_literals():
    tree = closed(kids={"type": "array", "items": {"$ref": "#"}})
    bound = Bound(family("gemma4"), tools_of({"f": tree}), **REQUIRED)
    assert bound.allows("<|tool_call>call:f{kids:[{kids:[{}]},{}]}<tool_call|>")
    assert not bound.allows("<|tool_call>call:f{kids:[{kids:[1]}]}<tool_call|>")


def test_what_a_syntax_cannot_enforce_is_named_or_left_to_the_portable_form():
    model, schema = family("qwen3_coder"), {"type": "string", "pattern": "^a+$"}
    assert Bound(model, one_argument(schema, strict=False), **REQUIRED).own is None
    assert Bound(model, one_argument(schema), response_format=FORMAT).own is None
    for bound in (
        Bound(model, one_argument(schema)),
        Bound(model, one_argument(schema, strict=False), response_format=FORMAT),
    ):
        assert bound.allows(tagged("b"))
        assert messages(bound) == [("tool_schema_loosened", "pattern.")]


def test_no_strict_schema_is_refused_on_auto():
    schemas = {"bad": {"type": "objekt"}, "f": closed(x={"type": "array", "uniqueItems": True})}
    bound = Bound(family("hermes"), tools_of(schemas))
    assert messages(bound) == [
        ("tool_schema_loosened", "uniqueItems."),
        ("strict_not_enforced", "bad."),
    ]
    assert bound.allows(hermes("bad", {"any": 1}))
    assert not bound.allows(hermes("f", {"x": 1}))


TEXT = {"enum": ["a"]}


@pytest.mark.parametrize("name", ["hermes", "glm45", "gemma4"])
@pytest.mark.parametrize(
    "beside",
    [
        # Zod refers to a schema where it first stood, even in a keyword that is then left out.
        {"properties": {"y": {"oneOf": [TEXT]}, "x": {"$ref": "#/properties/y/oneOf/0"}}},
        {"propertyNames": TEXT, "properties": {"x": {"$ref": "#/propertyNames"}}},
        {
            "properties": {"x": {"$ref": "#/components/A"}},
            "components": {"A": {"$ref": "#/components/B"}, "B": {"$ref": "#/$defs/d1"}},
            "$defs": {"d1": TEXT},
        },
    ],
)
def test_a_reference_holds_wherever_it_leads(name, beside):
    tools = tools_of({"f": closed() | beside})
    before = json.dumps(tools)
    bound = Bound(family(name), tools)
    assert bound.allows(bound.turn_with([("f", {"x": "a"})]))
    assert not bound.allows(bound.turn_with([("f", {"x": "b"})]))
    assert json.dumps(tools) == before


def test_what_a_reference_leads_to_is_checked():
    schema = closed(x={"$ref": "#/components/A"}) | {"components": {"A": {"anyOf": 1}}}
    assert messages(Bound(family("glm45"), tools_of({"f": schema}))) == [
        ("strict_not_enforced", "f.")
    ]
    with pytest.raises(RenderError, match=r"parameters\.components\.A\.anyOf must be"):
        Bound(family("glm45"), tools_of({"f": schema}), **REQUIRED)


def test_references_cannot_multiply_a_schema():
    part = {"enum": ["a" * 9000]}
    for _ in range(9):
        part = {"items": part}
    references = [{"$ref": "#/components" + "/items" * n} for n in range(9)]
    schema = closed(x={"anyOf": references}) | {"components": part}
    with pytest.raises(RenderError, match="too many references"):
        Bound(family("hermes"), tools_of({"f": schema}), turn="", **REQUIRED)


LONG = {"$ref": "#/$defs/B"}


@pytest.mark.parametrize(
    ("name", "part"), [("glm45", LONG), ("gemma4", LONG), ("glm45", closed(y=LONG))]
)
def test_a_long_schema_is_paid_for_each_time_that_it_is_reached(name, part):
    schema = closed(x={"anyOf": [part] * 300}) | {"$defs": {"B": {"enum": ["a" * 90_000]}}}
    bound = Bound(family(name), tools_of({"f": schema}), turn="")
    assert messages(bound) == [("strict_not_enforced", "f.")]


def chain(length, link):
    links = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(length)}
    return closed(x={"$ref": "#/$defs/d0"}) | {"$defs": links | {f"d{length}": {"type": "null"}}}


@pytest.mark.parametrize("name", ["hermes", "glm45", "gemma4"])
@pytest.mark.parametrize(
    "schema",
    [
        chain(2000, lambda link: link),
        chain(300, lambda link: closed(x=link)),
        chain(40, lambda link: {"anyOf": [link, link], "minLength": 1}),
        closed(x={"type": "array", "minItems": 10**7}),
    ],
)
def test_a_costly_strict_schema_gives_no_grammar_past_the_limits(name, schema):
    model = family(name)
    bound = Bound(model, tools_of({"f": schema}), turn="")
    if bound.own is not None:
        check_constraint("grammar", bound.own.grammar, "tools")
        assert [code for code, _ in messages(bound)] == ["strict_not_enforced"]
    else:
        assert [notice.code for notice in model.format.warnings(bound.chat)] == [
            "strict_not_enforced"
        ]


def test_the_event_loop_can_give_up_before_a_grammar_is_made(monkeypatch):
    bound = Bound(family("hermes"))
    monkeypatch.setattr(own_syntax, "check_length", lambda *_: None)
    monkeypatch.setattr(own_syntax, "_written", None)
    with pytest.raises(deadline.DeadlineExceeded):
        deadline.within(-1, lambda: bound.model.format.own_syntax(bound.chat, bound.prompt))


def test_a_grammar_never_looks_like_gbnf():
    bound = Bound(family("glm45"), tools_of({"a::=": closed(x={"enum": ["::=", ["::="]]})}))
    assert "::=" not in bound.own.grammar
    assert bound.allows(bound.turn_with([("a::=", {"x": "::="})]))


def test_these_requests_get_no_grammar_in_own_syntax():
    assert Bound(model_of(PLAIN_TEMPLATE), **REQUIRED).own is None
    assert Bound(family("hermes", tool_call_parser="pythonic"), **REQUIRED).own is None  # Faults.
    assert Bound(family("hermes"), tool_choice=ToolChoice("none")).own is None
    assert Bound(family("hermes"), one_argument({}, strict=False)).own is None
    assert Bound(family("hermes"), (), response_format=FORMAT).own is None
    assert Bound(family("hermes"), add_generation_prompt=False).own is None
