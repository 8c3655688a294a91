"""A template that runs away is stopped, before it has taken the memory."""

import random
import tracemalloc

import pytest

from render_serve.protocol.errors import LimitError, RenderError
from render_serve.render import deadline
from render_serve.render.templates.template import ChatTemplate
from tests.support.data import shared
from tests.support.templates import DATE, random_chat

MAX_CHARS = 100_000
FOR_EVER = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


def _repeat(start, step, end="", times=24):
    return (
        f"{{% set ns = namespace(v={start}) %}}{{% for _ in range({times}) %}}"
        f"{{% set ns.v = {step} %}}{{% endfor %}}{end}"
    )


def _nested(depth, width):
    value = [0] * width
    for _ in range(depth):
        value = [value]
    return value


# Unchecked, each would take tens of megabytes: enough to notice, too little to hurt.
EXPRESSIONS = [
    *("'a' * N", "N * 'a'", "[s] * 5000", "'a' * 30000000", "'a'|center(30000000)"),
    *("s.center(N)", "s.ljust(N)", "s.rjust(N)", "s.zfill(N)", "(s|safe).center(N)"),
    *("s.encode().center(N)", "'\t'.expandtabs(N)", "s.replace('a', s)", "s|replace('a', s)"),
    *("s.join(s)", "s|join(s)", "s|map('upper')|join(s)", "s.translate({97: s})"),
    *("'%30000000s' % 'a'", "'%*s' % (N, 'a')", "'%(a)30000000s' % {'a': 1}", "'%.30000000f' % 1"),
    *("'%30000000s'|format(1)", "'{:30000000}'.format(1)", "'{:{}}'.format(1, N)"),
    *("('{0}' * 5000).format(s)", "'a\nb'|indent(N)", "s|wordwrap(1, wrapstring=s)"),
    *("[1]|batch(N, 0)|list", "[1]|slice(N // 50)|list", "N.to_bytes(N, 'big')", "lipsum(50000)"),
    *("[1]|tojson(indent=N)", "s|list|tojson(separators=(s, s))", "deep|tojson(indent=32)"),
    *(
        "range(999)|map('center', 50000)|list",
        "dict.fromkeys(range(5000), s)",
        "s|attr('center')(N)",
    ),
]
SOURCES = [
    *(f"{{{{ {expression} }}}}" for expression in EXPRESSIONS),
    "{% for _ in range(5000) %}{{ s }}{% endfor %}",
    "{% set t %}{% for _ in range(5000) %}{{ s.upper() }}{% endfor %}{% endset %}",
    "{% macro f() %}{% for _ in s %}{% for _ in s %}a{% endfor %}{% endfor %}{% endmacro %}"
    "{{ f() }}",
    _repeat("'ab'", "ns.v + ns.v"),
    _repeat("'ab'", "ns.v ~ ns.v"),
    _repeat("'ab'", "'%s%s' % (ns.v, ns.v)"),
    _repeat("'\"'", "ns.v|tojson"),
    _repeat("[1]", "ns.v + ns.v", times=22),
    _repeat("[1]", "[ns.v, ns.v]", "{{ ns.v }}", times=22),
    _repeat("[1]", "dict(a=ns.v, b=ns.v)", "{{ ns.v }}", times=21),
    _repeat("1", "namespace(a=ns.v, b=ns.v)", "{{ ns.v }}", times=20),
    _repeat("[s]", "ns.v + ns.v", "{{ ns.v }}", times=12),
    _repeat("[s]", "ns.v + ns.v", "{{ ns.v|tojson }}", times=12),
    _repeat("[s]", "ns.v + ns.v", "{{ ns.v|join }}", times=12),
    _repeat("[s]", "ns.v + ns.v", "{{ ns.v|upper }}", times=12),
    _repeat("[s]", "ns.v + ns.v", "{{ raise_exception(ns.v) }}", times=12),
    _repeat("[]", "ns.v + [s.upper()]", times=5000),
    "{% set l = [1] %}{% for _ in range(22) %}{{ l.extend(l) or '' }}{% endfor %}",
    "{% set l = [] %}{% for _ in s %}{{ l.append(s.upper()) or '' }}{% endfor %}",
    "{% autoescape true %}" + _repeat("'ab'", "ns.v ~ ns.v") + "{% endautoescape %}",
]


@pytest.mark.parametrize("source", SOURCES)
def test_huge_values_are_refused_before_they_are_built(source):
    variables = {"s": "a" * 6000, "N": 30_000_000, "deep": _nested(120, 8000)}
    tracemalloc.start()
    try:
        with pytest.raises(LimitError, match="--max-prompt-size"):
            ChatTemplate(source, max_chars=MAX_CHARS, timeout_s=200).render(variables, DATE)
        assert tracemalloc.get_traced_memory()[1] < 40 * MAX_CHARS
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "source", ["{{ 9 ** 999999 }}", _repeat(3, "ns.v * ns.v", times=20), "{{ 1|round(-999999) }}"]
)
def test_huge_numbers(source):
    with pytest.raises(LimitError, match="bits"):
        ChatTemplate(source).render({}, DATE)


@pytest.mark.parametrize(
    "source",
    [
        FOR_EVER,
        "{% macro f(n) %}{% if n and not f(n - 1) %}{{ f(n - 1) }}{% endif %}{% endmacro %}"
        "{% set _ = f(60) %}",
        "{% set s = 'a' * 9000000 %}{% for _ in range(99999) if 'ab' in s %}{% endfor %}",
    ],
)
def test_time(source):
    with pytest.raises(LimitError, match=r"0\.05 s \(--template-timeout\)"):
        ChatTemplate(source, timeout_s=0.05).render({}, DATE)


def test_recursion():
    with pytest.raises(LimitError, match="recursion"):
        ChatTemplate("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}").render({}, DATE)


def test_a_caller_in_a_hurry_gets_control_back():
    template = ChatTemplate(FOR_EVER, timeout_s=200)
    with pytest.raises(deadline.DeadlineExceeded):
        deadline.within(0.01, lambda: template.render({}, DATE))


def test_a_prompt_may_reach_the_limit_by_any_ordinary_route():
    template = ChatTemplate(
        "{% macro f(t) %}{{ t }}{% endmacro %}{% set ns = namespace(out='') %}"
        "{% for t in texts %}{% set ns.out = ns.out + f(t) %}{% endfor %}{{ ns.out }}",
        max_chars=MAX_CHARS,
    )
    texts = ["a" * 100] * 1000
    assert len(template.render({"texts": texts}, DATE)) == MAX_CHARS
    with pytest.raises(LimitError):
        template.render({"texts": [*texts, "a"]}, DATE)


def test_real_templates_need_little_more_room_than_their_prompt():
    chat = random_chat(random.Random(3))
    call = {"id": "abcde1234", "type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
    turn = [
        {"role": "user", "content": "u" * 500},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "t" * 500, "tool_call_id": "abcde1234"},
        {"role": "assistant", "content": "a" * 500},
    ]
    chat["messages"], checked = turn * 25, 0
    for path in sorted(shared("templates").glob("*.jinja")):
        try:
            text = ChatTemplate(path.read_text()).render(chat, DATE)
        except RenderError:
            continue
        limit = max(2 * len(text), 40_000)
        assert ChatTemplate(path.read_text(), max_chars=limit).render(chat, DATE) == text, path.name
        checked += 1
    assert checked > 30
