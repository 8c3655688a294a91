"""What the limits refuse, what they must let through, and that llguidance survives the rest."""

import json
import random
import signal
import subprocess
import sys

import pytest
from jsonschema_specifications import REGISTRY

from render_serve.protocol.errors import LimitError, RenderError
from render_serve.reply.bounds.fields import check_constraint, check_relayed, parse_schema
from tests.support import costly_constraints
from tests.support.costly_constraints import (
    CASES,
    DEEP,
    LARGE,
    NULL,
    chain,
    gbnf,
    nested,
    record,
    ref,
    rules,
    words,
)

SQL = r"""
start: query ";"?
query: ("WITH"i NAME "AS"i "(" query ")")? select (("UNION"i | "EXCEPT"i) "ALL"i? select)*
select: "SELECT"i expr ("," expr)* ["FROM"i source] ["WHERE"i expr] // It's "optional (
source: (NAME | "(" query ")") ("AS"i? NAME)? ("JOIN"i source "ON"i expr)*
?expr: term (("AND"i | "OR"i | "::=" | "/" | "<>") term)* -> binary
term: NAME ["(" [expr ("," expr)*] ")"] | /'([^'\/]|'')*'/ | "(" (expr | query) ")"
    | "CASE"i ("WHEN"i expr "THEN"i expr)+ "END"i
NAME.2: /[a-z_]\w{0,62}/i
%import common.WS
%ignore WS
"""


def accepts(kind, value):
    try:
        check_constraint(kind, value, "field")
    except LimitError:
        return False
    return True


def syntax_tree(kinds, **beside):
    """As Pydantic writes it, with the whole union in each field."""
    node = {"anyOf": [ref(i) for i in range(kinds)], **beside}
    return {"$defs": {f"d{i}": record(left=node, right=node) for i in range(kinds)}, **ref(0)}


def syntax_tree_with_a_hub(kinds):
    nodes = {f"d{i}": record(children={"items": {"$ref": "#"}}) for i in range(kinds)}
    return {"$defs": nodes, "anyOf": [ref(i) for i in range(kinds)]}


def meta_schema():
    parts = {uri: REGISTRY.contents(uri) for uri in REGISTRY if "2020-12/meta" in uri}
    return REGISTRY.contents("https://json-schema.org/draft/2020-12/schema") | {"$defs": parts}


@pytest.mark.parametrize("name", CASES)
def test_a_costly_constraint_is_refused_and_a_small_one_of_its_shape_is_not(name):
    kind, size, refusal, make = CASES[name]
    with pytest.raises(LimitError, match=f"^field ({refusal})") as error:
        check_constraint(kind, make(size), "field")
    assert error.value.param == "field"
    assert accepts(kind, make(3))


REAL = {
    "syntax tree": lambda: ("json", syntax_tree(90)),
    "typed unions": lambda: ("json", syntax_tree(25, type="object")),
    "syntax tree with a hub": lambda: ("json", syntax_tree_with_a_hub(1000)),
    "meta-schema": lambda: ("json", meta_schema()),
    "older meta-schema": lambda: (
        "json",
        REGISTRY.contents("http://json-schema.org/draft-07/schema"),
    ),
    "shared definitions": lambda: ("json", chain(60, lambda r: record(a=r, b=r | {"title": "B"}))),
    "inheritance": lambda: ("json", chain(20, lambda r: {"allOf": [r, record(a=NULL)]})),
    "large enum": lambda: ("json", {"type": "string", "enum": words(10_000)}),
    "long strings": lambda: ("json", {"type": "string", "maxLength": 2**53}),
    "one pattern often": lambda: ("json", {"prefixItems": [{"pattern": r"\w+\." * 40}] * 1000}),
    "aligned sizes": lambda: ("json", {"prefixItems": [{"multipleOf": 2**16}] * 9}),
    "self-reference": lambda: ("json", {"$ref": "#", "type": "object"}),
    "odd style": lambda: ("json", {"type": "str", "required": True, "$ref": "other.json"}),
    "unused definitions": lambda: ("json", {"$defs": chain(1000)["$defs"]}),
    "SQL": lambda: ("grammar", SQL),
    "many rules": lambda: ("grammar", rules(3000, "r{}: start // r{}")),
    "names in strings": lambda: ("grammar", rules(3000, 'r{0}: "r{1}" /r{1}/')),
    "GBNF": lambda: ("grammar", gbnf(3000, 'r{0} ::= "(r{1}" [(:] # r{1}')),
}


@pytest.mark.parametrize("name", REAL)
def test_what_real_clients_send_passes(name):
    assert accepts(*REAL[name]())


@pytest.mark.parametrize(
    ("text", "error", "words"),
    [
        (" " * 4_000_001, LimitError, "4000000 characters"),
        ("[" + "[]," * 200_000, LimitError, "300000 JSON values"),  # Never parsed: it is no JSON.
        ("[" * 100_000, RenderError, "not valid JSON"),
        ('{"minimum": ' + "1" * 5000 + "}", RenderError, "not valid JSON"),
    ],
    ids=["characters", "values", "nesting", "digits"],
)
def test_json_in_a_string_is_bounded_before_it_is_parsed(text, error, words):
    with pytest.raises(error, match=words):
        parse_schema(text, "field")
    with pytest.raises(error, match=words):
        check_constraint("grammar", f"start: %json {text}", "field")


def test_a_deep_value_is_refused_before_python_recurses_into_it():
    with pytest.raises(LimitError, match=DEEP):
        check_constraint("json", {"default": nested(5000, lambda value: [value])}, "field")


def test_no_json_value_or_text_breaks_the_check():
    rng = random.Random(1)
    keys = ["$ref", "$id", "$anchor", "type", "allOf", "anyOf", "properties", "required", "items"]
    keys += ["prefixItems", "patternProperties", "additionalProperties", "enum", "const", "not"]
    keys += ["pattern", "minItems", "multipleOf", "dependencies", "x-guidance", "schema", "tools"]
    leaves = [None, True, -1, 0.5, 10**400, float("inf"), float("nan"), "", "#", "#/not", "a", "%"]
    pieces = [*'ab:\n(){}[]"/\\|?#< ', "::=", "%json", "%lark", "%regex", "{}"]

    def value(depth):
        roll = rng.random()
        if depth == 0 or roll < 0.3:
            return rng.choice(leaves)
        if roll < 0.5:
            return [value(depth - 1) for _ in range(rng.randint(0, 3))]
        return {key: value(depth - 1) for key in rng.sample(keys, 4)}

    outcomes = set()
    for _ in range(1000):
        text = "".join(rng.choices(pieces, k=12))
        for kind, sample in (("json", value(4)), ("structural_tag", value(3)), ("grammar", text)):
            try:
                outcomes.add(check_constraint(kind, sample, "field"))
            except RenderError as error:
                outcomes.add(error.status)
    assert outcomes == {None, 400, 413}


CHAIN = chain(250)
TAG = {"structures": [{"begin": "<f>", "schema": CHAIN, "end": "</f>"}], "triggers": ["<f"]}
FUNCTION = {"name": "f", "parameters": CHAIN}


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"regex": "a?" * 5000}, "regex"),
        ({"ebnf": gbnf(600)}, "ebnf"),
        ({"grammar": gbnf(600)}, "grammar"),
        ({"grammar": "%llguidance {}\n" + rules(600)}, "grammar"),
        ({"json_schema": CHAIN}, "json_schema"),
        ({"json_schema": json.dumps(CHAIN)}, "json_schema"),
        ({"structural_tag": json.dumps(TAG)}, "structural_tag"),
        ({"response_format": {"type": "json_object", "schema": CHAIN}}, "response_format"),
        ({"response_format": {"json_schema": {"schema": CHAIN}}}, "response_format"),
        ({"text": {"format": {"schema": CHAIN}}}, "text"),
        ({"tools": [{"function": FUNCTION}]}, "tools"),
        ({"tools": [{"type": "namespace", "tools": [FUNCTION]}]}, "tools"),
        ({"tools": [{"input_schema": CHAIN}], "tool_choice": {"type": "auto"}}, "tools"),
        ({"tools": [{"type": "custom", "format": {"definition": rules(600)}}]}, "tools"),
        ({"messages": [{"role": "system", "tools": [{"function": FUNCTION}]}]}, "tools"),
    ],
)
def test_a_relayed_body_is_bounded_in_every_field_that_an_engine_compiles(body, param):
    with pytest.raises(LimitError, match=f"^{param} {DEEP}"):
        check_relayed(body)


def test_relayed_tools_pay_only_for_what_is_compiled():
    check_relayed({"tools": [{"function": FUNCTION}], "tool_choice": "none"})
    tool = {"input_schema": record(a={"maxItems": 2**31}), "input_examples": [{"schema": "public"}]}
    check_relayed({"tools": [tool]})
    with pytest.raises(LimitError, match=LARGE):
        check_relayed({"tools": [tool], "tool_choice": {"type": "any"}})


def test_relayed_tools_that_the_engine_only_shows_are_not_measured():
    def check(*tools, **choice):
        check_relayed(
            {"tools": [{"function": f} for f in tools], **choice}, compiles_all_tools=False
        )

    def named(name):
        return {"type": "function", "function": {"name": name}}

    check(FUNCTION)
    check(FUNCTION, {"name": "other"}, tool_choice=named("other"))
    for choice in ("required", named(FUNCTION["name"])):
        with pytest.raises(LimitError, match=DEEP):
            check(FUNCTION, tool_choice=choice)
    with pytest.raises(LimitError, match=DEEP):
        check(FUNCTION | {"strict": True})


def compile_apart(name, size):
    command = [sys.executable, costly_constraints.__file__, name, str(size)]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, check=False)


def largest_accepted(name):
    kind, refused, _, make = CASES[name]
    accepted = 3
    while refused - accepted > max(1, accepted // 100):
        middle = (accepted + refused) // 2
        accepted, refused = (middle, refused) if accepts(kind, make(middle)) else (accepted, middle)
    return accepted


@pytest.mark.parametrize(
    "name",
    [
        name if name in ("properties", "rules") else pytest.param(name, marks=pytest.mark.slow)
        for name in CASES
    ],
)
def test_llguidance_survives_the_largest_that_is_accepted(name):
    result = compile_apart(name, largest_accepted(name))
    assert result.returncode == 0, result.stderr
    assert result.stdout in ("compiled\n", "refused\n"), result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("name", ["properties", "bare references", "many required", "rules"])
def test_llguidance_still_needs_the_limit(name):
    assert compile_apart(name, 2 * CASES[name][1]).returncode == -signal.SIGSEGV
