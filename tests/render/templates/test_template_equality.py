"""`ChatTemplate` writes what Jinja's stock sandbox writes under transformers."""

import copy
import datetime
import json
import random
import time

import jinja2.meta
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jinja2 import nodes

from render_serve.protocol.errors import RenderError
from render_serve.render.templates.template import ChatTemplate
from tests.support.data import GRANITE, SMOL, model_folder, shared
from tests.support.templates import DATE, FAILED, random_chat, render_both, render_stock

DATA = {
    "m": {"role": "user", "content": " a<b ", "items": [1], "n": None, "_x": 1, "a{}": 2},
    "l": [{"role": "a", "k": 1}, {"role": "b"}, {"role": "a", "k": 2.5}],
    "s": " x,y\n",
    "i": 3,
}
ATOMS = [
    *("m", "l", "s", "i", "gone", "ns", "loop", "x", "none", "true", "2", "'a<'", "'role'", "[]"),
    *("m.role", "m.gone", "m['content']", "m['items']", "m.items", "m['keys']", "m._x", "m['a{}']"),
    *("ns.a", "ns.gone", "ns['a']", "x.role", "x.k", "(s|safe)", "l[1]", "l[9]", "range(2)"),
    *(f"loop.{name}" for name in ("index", "index0", "first", "last", "length", "revindex0")),
    *("loop.previtem", "loop.nextitem", "loop.cycle(1, 2)", "loop.changed(x.role)", "loop.depth"),
]
FORMS = [
    *(f"(@ {op} @)" for op in ("+", "+", "~", "*", "%", "-", "==", "!=", "<", "in", "and", "or")),
    *(f"(@ is {test})" for test in ("defined", "undefined", "string", "none", "true", "false")),
    *(f"(@|{name})" for name in ("trim", "string", "length", "tojson", "list", "upper", "first")),
    *("(@|join(@))", "(@|default(@))", "(@|replace(@, @))", "(@|indent(2))", "(@|format(@))"),
    *("(@|map(attribute='role')|list)", "(@|selectattr('k')|list)", "(@|items|list)", "(@|int)"),
    *("(@).strip()", "(@).split(@)", "(@).get(@)", "(@).startswith(@)", "(@).join(@)", "f(@)"),
    *("(@).replace(@, @)", "'{}'.format(@)", "(@).role", "(@)['role']", "(@)[@]", "(@)[1:]"),
    *("(not @)", "(@ if @ else @)", "(@ if @)", "[@, @]", "{'k': @}", "(@, @)", "(@ + @ + @)"),
    *("(@ is mapping)", "(@ is iterable)", "(@ is sequence)", "dict(a=@)", "(@|tojson(indent=2))"),
]
STATEMENTS = [
    "{{ @ }}",
    "{% if @ %}y{% elif @ %}e{% else %}n{% endif %}",
    "{% set ns.a = @ %}{{ ns.a }}",
    "{% set v %} {{ @ }}{% endset %}{{ v }}",
    "{% for y in @ if @ %}{{ y }}{{ loop.last }}{% else %}-{% endfor %}",
    "{% for y in @ %}{{ loop.revindex }}{% if @ %}{% break %}{% endif %}{% endfor %}",
    "{% generation %}{% set s = 1 %}{{ @ }}{% endgeneration %}{{ s }}",
    "{% filter upper %}a{{ @ }}{% endfilter %}",
    "{% autoescape true %}<{{ @ }}{% endautoescape %}",
]


def _fill(pattern, rng, depth):
    first, *rest = pattern.split("@")
    choose = lambda: rng.choice(FORMS if rng.random() < depth else ATOMS)  # noqa: E731
    return first + "".join(_fill(choose(), rng, depth / 2) + part for part in rest)


def _slices_a_constant(source):
    """Jinja fails on `none[1:]` unless it can fold all that surrounds it. We never fail."""
    items = ChatTemplate(source).tree.find_all(nodes.Getitem)
    return any(isinstance(n.arg, nodes.Slice) and n.find(nodes.Name) is None for n in items)


def _varies(source):
    """Whether Jinja itself writes something else for a copy of the data."""
    copies = [copy.deepcopy(DATA) for _ in range(3)]
    return len({render_stock(source, data) for data in copies}) > 1


@pytest.mark.parametrize(
    "expression", ["l|indent", "none[1:]", "'abc'[1:]", "(s|safe).replace('x', false)", "loop|join"]
)
def test_odd_expressions(expression):
    got, expected = render_both(f"{{% for x in l %}}{{{{ {expression} }}}}{{% endfor %}}", DATA)
    assert got == expected


@pytest.mark.parametrize("rounds", [600, pytest.param(15_000, marks=pytest.mark.slow)])
def test_random_templates(rounds):
    rng, rendered = random.Random(0), 0
    for _ in range(rounds):
        source = (
            "{% macro f(a) %}({{ a }}){% endmacro %}{% set ns = namespace(a='z') %}"
            f"{{% for x in l %}}{_fill(rng.choice(STATEMENTS), rng, 0.8)}{{% endfor %}}"
        )
        got, expected = render_both(source, DATA)
        if expected == FAILED != got and _slices_a_constant(source):
            continue
        # A printed object shows its address, which a loop may have cut into characters.
        if got == expected or not _varies(source):
            assert got == expected, source
            rendered += got != FAILED
    assert rendered > rounds / 2


@pytest.mark.parametrize(
    "source",
    [
        "  {% if i %}\n a\n  {% endif %}\n{# c #}\nb\n",
        "{% for x in l %}{% if x.k is not defined %}{% continue %}{% endif %}{{ x.k }}{% endfor %}",
        "{% for x in [[1, [2]], 3] recursive %}{{ loop(x) if x is iterable else x }}{% endfor %}",
        "{% for a, b in m.items() %}{{ a }}={{ b }}{% endfor %}{% set a, b = 1, i %}{{ b }}",
        "{% macro w(t=1) %}<{{ caller(t) }}{{ kwargs }}>{% endmacro %}"
        "{% call(v) w(z=2) %}{{ v }}{% endcall %}",
        "{% set ns = {'a': 1} %}{{ ns.a }}{% set ns = namespace({'a': 2}, self=3) %}{{ ns }}",
        "{% set loop = {'index': 7} %}{{ loop.index }}",
        "{{ strftime_now('%d %b %Y %H:%M') }}",
        "{{ ('{\"a\": [1.0]}'|from_json).a }}",
        "{{ m|tojson(sort_keys=true, separators=(',', ':')) }}{{ 'é'|tojson(true) }}",
        "{% set a = [] %}{% for x in l %}{% set _ = a.append(x.role) %}{% endfor %}{{ a }}",
        "{% set _ = l.pop(0) %}{% set _ = m.update(role='x') %}{{ l|length }}{{ m.role }}",
        "{% for x in l %}{% if loop.first %}{{ l.append(1) }}{% endif %}"
        "{{ loop.last }}{% endfor %}",
        "{{ dict.fromkeys(l|map(attribute='role')) }}{{ 2 ** 10 }}{{ '%05d' % i }}{{ '-' * i }}",
        "{% block b %}{{ s }}{% endblock %}{% with a = i %}{{ a }}{% endwith %}",
        "{{ s" + " + s" * 40 + " }}",
    ],
)
def test_language_features(source):
    got, expected = render_both(source, DATA)
    assert got == expected != FAILED


def _compare_on_chats(source, rounds):
    rng = random.Random(0)
    results = [render_both(source, random_chat(rng)) for _ in range(rounds)]
    assert [got for got, _ in results] == [expected for _, expected in results]
    assert any(got != FAILED for got, _ in results)
    template = ChatTemplate(source)
    assert template.variables == jinja2.meta.find_undeclared_variables(template.tree)


@pytest.mark.parametrize("model", [SMOL, GRANITE])
def test_hub_templates(model):
    config = json.loads((model_folder(model) / "tokenizer_config.json").read_text())
    _compare_on_chats(config["chat_template"], 100)


def test_other_peoples_templates():
    for path in sorted(shared("templates").glob("*.jinja")):
        _compare_on_chats(path.read_text(), 30)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()),
    lambda inner: st.lists(inner) | st.dictionaries(st.text() | st.integers(), inner),
    max_leaves=8,
)


@settings(max_examples=300)
@given(JSON, st.sampled_from([None, None, 0, 2, 4, "\t"]))
def test_tojson_is_json_dumps(value, indent):
    got, _ = render_both("{{ x|tojson(indent=n) }}", {"x": value, "n": indent})
    assert got == json.dumps(value, ensure_ascii=False, indent=indent)


def test_tojson_on_every_kind_of_character_and_number():
    text = "".join(map(chr, range(0x2100))) + "😀"
    numbers = [1e-7, 1e16, 1e-5, 1.0, -0.0, 2**64, -(2**63) - 1, float("nan"), float("inf")]
    nested = [{"a": "x" * 0xCB, "b": [0.5, ({"c": n},)]} for n in numbers]
    for value in (text, [text[:200]], {text: {}}, [[], {}, [[]]], *([n] for n in numbers), *nested):
        got, expected = render_both("{{ x|tojson }}{{ x|tojson(indent=4) }}", {"x": value})
        assert got == expected != FAILED


def test_no_date_code_follows_the_time_zone(monkeypatch):
    template = ChatTemplate("{{ strftime_now('%s %-s %%s %d%b %Hs') }}")
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "XXX-14")
        time.tzset()
        text = template.render({}, datetime.date(1970, 1, 2))
    time.tzset()
    assert text == "86400 86400 %s 02Jan 00s"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ m.gone.deeper }}", "no attribute 'gone'"),
        ("{{ 1 / 0 }}", "division by zero"),
        ("{{ '{'|from_json }}", "Expecting property name"),
        ("\n{% if %}", "line 2"),
        ("{{ s|nonesuch }}", "nonesuch"),
        ("{% break %}", "does not compile"),
        ("{% include 'other' %}", "no loader"),
        ("{{ s.__class__.__mro__ }}", "unsafe"),
        ("{{ m['__class__'].mro() }}", "unsafe"),
        ("{{ '{0.__class__.__mro__}'.format(s) }}", "unsafe"),
        ("{{ raise_exception.__globals__.json }}", "unsafe"),
        ("{% set ns = namespace() %}{{ ns._values.keys() }}", "unsafe"),
        ("{% set ns = namespace() %}{% set ns.__html__ = 1 %}", "underscore"),
        ("{{ namespace(__html__=1) }}", "underscore"),
        ("{{ dict.clear(m) }}", "clear"),
        ("{{ l['append'](1) }}", "unsafe"),
        ("{% set m.role %}x{% endset %}", "failed"),
    ],
)
def test_failures_name_their_cause(source, message):
    with pytest.raises(RenderError, match=message):
        ChatTemplate(source).render(DATA, DATE)
    assert DATA["m"]["role"] == "user"
