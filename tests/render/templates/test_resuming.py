"""A loop that goes on from the previous turn writes what a whole run in transformers does."""

import gc
import itertools
import random

import pytest
from jinja2 import nodes
from transformers.utils.chat_template_utils import _compile_jinja_template

from render_serve.protocol.errors import LimitError, RenderError
from render_serve.render import turns
from render_serve.render.templates.early_exits import add_early_exits
from render_serve.render.templates.resuming import KeptRun
from render_serve.render.templates.template import ChatTemplate
from tests.support.templates import DATE, FAILED, render_both

HEAD = """
{%- macro show(x) %}[{{ x }}{{ mode }}]{% endmacro %}
{%- macro count() %}{% set ns.n = ns.n + 1 %}{% endmacro %}
{%- macro apart(x) %}{% set ns = namespace(n=x) %}{% set ns.n = ns.n * 2 %}{{ ns.n }}{% endmacro %}
{%- macro newest() %}{{ messages[-1].content }}{% endmacro %}
{%- set ns = namespace(n=0, last=-1, seen=false, texts=[], inner=namespace(n=0)) %}
{%- set other = ns if mode == 'b' else namespace(n=0, last=-1) %}
{%- set total, rest, shown = messages | length, messages[1:], newest %}
{%- set users = messages | selectattr('role', 'eq', 'user') %}
{%- set comma = joiner(',') %}
{%- for m in messages %}{% if m.role == 'user' %}{% set ns.last = loop.index0 %}{% endif %}
{%- endfor %}"""
# A step that holds only these reads nothing far from its own message.
NEARBY = (
    "{{ m.content }}",
    "{{ m.n }}{{ m | tojson }}",
    "{{ show(m.role) }}",
    "{{ count() }}{{ ns.n }}",
    "{% set ns.seen = m.role == 'tool' %}",
    "{{ ns.seen }}",
    "{{ loop.index }}{{ loop.first }}{{ loop.last }}",
    "{{ loop.nextitem is defined and loop.nextitem.role }}{{ loop.previtem is defined }}",
    "{{ loop.index0 > ns.last }}",
    "{{ ns.last <= loop.index0 + 1 }}",
    "{{ loop.index0 == messages | length - 1 }}",
    "{{ loop.index0 < total - 3 }}",
    "{% set at = loop.index0 + 2 %}{{ messages[at] is defined and messages[at].role }}",
    "{{ loop.first or messages[loop.index0 - 1].content }}",
    "{{ messages[0].content }}{{ rest[loop.index0] is defined }}",
    "{% for part in m.content.split() %}{{ loop.index }}{{ part }}{% endfor %}",
    "{% if m.role == 'tool' %}{% continue %}{% endif %}",
    """{% set scan = namespace(done=false) %}{% for k in range(loop.index, messages | length) %}
    {%- if not scan.done %}{{ k }}{% set scan.done = messages[k].role == 'user' %}{% endif %}
    {%- endfor %}""",
    "{{ apart(m.role) }}",
    "{% set kept %}{{ m.role }}{% endset %}{{ kept }}",
)
FAR = (
    "{{ total }}",
    "{{ ns.last }}",
    "{{ newest() }}",
    "{{ shown() }}",
    "{{ messages[-1].role }}",
    "{{ messages[loop.index0 - 1].content }}",
    "{{ messages[total - 1].role }}",
    "{{ messages[loop.index:] | length }}",
    "{{ loop.revindex }}",
    "{{ loop.length > 12 }}",
    "{{ loop.changed(m.role) }}",
    "{{ 12 < total }}{{ 11.5 > ns.last }}",
    "{{ loop.index0 + 9 >= messages | length + 2 }}",
    "{{ comma() }}",
    "{% for i in [1] %}{% set total = 0 %}{% endfor %}{{ total }}",
    "{% if m.n == 2 %}{% set total = 0 %}{% else %}{{ total }}{% endif %}",
    "{% for total in [total] %}{{ total }}{% endfor %}",
    "{% set total = total %}{{ total }}",
    "{% for k in range(loop.index, ns.last - 1) %}{{ loop.last }}{% break %}{% endfor %}",
    "{% for k in range(9, total) %}{{ k }}{% else %}-{% endfor %}",
    "{{ (users | first or {}).n }}",
    "{% set other.last = loop.index0 %}",
    "{% set other.n = other.n + 2 %}{{ ns.n }}",
    "{% set inner = ns.inner %}{% set inner.n = inner.n + 1 %}{{ inner.n }}",
    "{% set ns.texts = ns.texts + [m.role] %}{{ ns.texts | length }}",
    "{% set ns.fresh = m.content %}",
    "{% if m.role == 'user' %}{% set total = 0 %}{% endif %}{{ loop.index0 < total }}",
    "{% if m.content == 'w7' %}{% break %}{% endif %}",
    "{% if m.content == 'w8' and loop.index0 > ns.last %}{{ raise_exception('no') }}{% endif %}",
    "{% for i in range(loop.index, total) if messages[i].role == 'user' %}u{% endfor %}",
    "{% macro own() %}{{ loop.index0 > ns.last }}{% endmacro %}{{ own() }}",
)
LOOPS = (
    *["{% for m in messages %}BODY{% endfor %}"] * 4,
    "{% if rest %}{% for m in rest %}BODY{% endfor %}{% endif %}",
    "{% for m in messages[::-1] %}BODY{% endfor %}",
    "{% for m in messages if m.n %}BODY{% else %}none{% endfor %}",
    "{% filter upper %}{% for m in messages %}BODY{% endfor %}{% endfilter %}",
    "{{ total }}{% for m in messages %}BODY{% endfor %}",
)
TAIL = (
    "{{ ns.n }}{{ ns.seen }}{{ ns.fresh }}{{ other.n }}{{ ns.inner.n }}{{ messages[:3] | tojson }}"
)


def message(rng):
    role = rng.choice(["user", "assistant", "tool"])
    return {"role": role, "content": f"w{rng.randrange(40)}", "n": 1}


def changed(variables, rng):
    messages, at = list(variables["messages"]), rng.randrange(len(variables["messages"]))
    match rng.choice(["grow"] * 6 + ["edit", "equal", "cut", "mode", "again"]):
        case "grow":
            messages += [message(rng) for _ in range(rng.randint(1, 3))]
        case "edit":
            messages[at] = message(rng)
        case "equal":  # Python takes each for the one that it replaces.
            turned = dict(reversed(messages[at].items()))
            messages[at] = rng.choice([turned, messages[at] | {"n": rng.choice([True, 1.0])}])
        case "cut":
            messages = messages[: max(5, len(messages) - rng.randint(1, 6))]
        case "mode":
            return variables | {"mode": rng.choice("ab")}
    return variables | {"messages": messages}


def in_turn(template, variables, earlier):
    """The text, and what the next turn gets."""
    turn = turns.Turn(earlier)
    try:
        return turns.within(turn, lambda: template.render(variables, DATE)), turn.kept
    except RenderError as error:
        return error, earlier


MORE_SEEDS = [pytest.param(range(i, 5000, 5), marks=pytest.mark.slow) for i in range(5)]


@pytest.mark.parametrize("seeds", [range(60), *MORE_SEEDS])
def test_random_loops(seeds):
    for seed in seeds:
        rng = random.Random(seed)
        pieces = rng.sample(NEARBY, 4) + rng.sample(FAR, rng.choice([0, 1, 1, 2]))
        bodies = ("".join(rng.sample(pieces, len(pieces) - 1)) for _ in range(rng.randint(1, 2)))
        source = HEAD + "".join(rng.choice(LOOPS).replace("BODY", body) for body in bodies) + TAIL
        ours, theirs, earlier = ChatTemplate(source), _compile_jinja_template(source), {}
        variables = {"messages": [message(rng) for _ in range(8)], "mode": "a"}
        for _ in range(14):
            text, earlier = in_turn(ours, variables, earlier)
            try:
                expected = theirs.render(variables)
            except Exception:  # noqa: BLE001
                expected = FAILED
            assert (text if type(text) is str else FAILED) == expected, seed
            variables = changed(variables, rng)


@pytest.mark.parametrize(
    "body",
    [
        "{{ m is sameas newest }}",
        "{{ [m] | select('sameas', newest) | list }}",
        "{{ messages[method](m) }}",
        "".join(f"{{% set ns.{name} = 1 %}}" for name in "abcdefgh"),
    ],
)
def test_equal_messages_and_the_order_of_a_namespace(body):
    source = "{% set newest, method, ns = messages[-3], 'count', namespace() %}"
    source += LOOPS[0].replace("BODY", body) + "{{ ns }}"
    ours, theirs, earlier = ChatTemplate(source), _compile_jinja_template(source), {}
    messages = [{"content": "Go on."} for _ in range(18)]
    for count in (6, 12, 18):
        variables = {"messages": messages[:count]}
        text, earlier = in_turn(ours, variables, earlier)
        assert text == theirs.render(variables)


def test_a_turn_does_not_keep_the_prompts_before_it_alive():
    """The filter's generator is an input of the loop, and holds the whole run."""
    source = "{% set users = messages | select %}" + LOOPS[0].replace("BODY", "{{ users is none }}")
    template, earlier = ChatTemplate(source), {}
    for count in range(5, 10):
        _, earlier = in_turn(template, {"messages": ["x"] * count}, earlier)
    gc.collect()
    plans = earlier["template", 0].plans
    assert sum(type(held) is KeptRun and held.plans is plans for held in gc.get_objects()) == 1


FLAGS = ("ns.on", "not ns.off", "m.n", "ns.on and m.n", "m.n and ns.on", "ns.on or m.n", "ns.off")
SUMS = ("", "{% set i = (messages | length - 1) - loop.index0 %}", "{% set i = 1 / (m.n - 2) %}")
STEPS = ("", "{{ m.n }}{% if m.role == 'user' %}{% set ns.on, ns.off = false, true %}{% endif %}")
OTHERWISE = ("", "{% else %}-", "{% elif m.n %}" + STEPS[1])


@pytest.mark.parametrize("items", ["messages[::-1]", "messages | select"])
def test_a_loop_that_ends_early_writes_the_same(items):
    rng, shortened = random.Random(0), 0
    for sums, flag, step, otherwise in itertools.product(SUMS, FLAGS, STEPS, OTHERWISE):
        source = "{% set ns = namespace(on=true, off=false) %}{% for m in " + items + " %}"
        source += f"{sums}{{% if {flag} %}}{step}{otherwise}{{% endif %}}{{% endfor %}}{{{{ ns }}}}"
        messages = [message(rng) | {"n": rng.choice([0, 1, 1, 1, 2])} for _ in range(6)]
        ours, theirs = render_both(source, {"messages": messages})
        assert ours == theirs, source
        add_early_exits(tree := ChatTemplate(source).tree)
        shortened += tree.find(nodes.Break) is not None
    assert (shortened > 10) == (items == "messages[::-1]")


class Counted(str):
    reads = 0

    def __str__(self):
        Counted.reads += 1
        return "x"


@pytest.mark.parametrize("piece", NEARBY)
def test_only_the_last_steps_run_again(piece):
    body = "{{ m.mark }}" + piece
    template, rng = ChatTemplate(HEAD + LOOPS[0].replace("BODY", body)), random.Random(0)
    messages, earlier, reads = [], {}, []
    for count in (100, 2, 2):
        messages = messages + [message(rng) | {"mark": Counted()} for _ in range(count)]
        messages[-1]["role"], Counted.reads = "user", 0
        _, earlier = in_turn(template, {"messages": messages, "mode": "a"}, earlier)
        reads.append(Counted.reads)
    assert reads[0] == 100
    assert 2 <= max(reads[1:]) <= 8


@pytest.mark.parametrize("body", ["{{ m }}", "{% set held = [m, m, m, m, m] %}"])
def test_skipped_steps_count_towards_the_limits(body):
    source = LOOPS[0].replace("BODY", body)
    template, earlier, outcomes = ChatTemplate(source, max_chars=2000), {}, []
    for count in range(10, 40):
        variables = {"messages": ["x" * 70] * count}
        text, earlier = in_turn(template, variables, earlier)
        assert str(text) == str(in_turn(template, variables, {})[0])
        outcomes.append(type(text))
    assert (outcomes[0], outcomes[-1]) == (str, LimitError)


def test_a_prompt_that_grew_too_long_is_refused_before_a_later_error():
    source = LOOPS[0].replace("BODY", "{{ m or raise_exception('empty') }}")
    template, messages = ChatTemplate(source, max_chars=2000), ["x" * 70] * 28
    _, earlier = in_turn(template, {"messages": messages}, {})
    for known in ({}, earlier):
        error, _ = in_turn(template, {"messages": [*messages, "x" * 70, ""]}, known)
        assert type(error) is LimitError
