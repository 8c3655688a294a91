import jinja2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from render_serve.fingerprint.facts import identify_template
from tests.support.data import shared

BITS = ("a", " ", "\n", "{# c #}", "{#- c #}", "{# c -#}", "{{ x }}", "{{- x -}}", "{{ ' ' }}")
STATEMENTS = ("{% set x = 1 %}", "{%- set x = 2 %}", "{%+ set x = 1 +%}", "{% raw %}a{% endraw %}")
SOURCES = st.lists(st.sampled_from(BITS + STATEMENTS), max_size=4).map("".join)
ENVIRONMENT = jinja2.Environment(trim_blocks=True, lstrip_blocks=True)
OUTPUTS = {}


@given(SOURCES)
@settings(max_examples=400)
def test_one_hash_never_stands_for_two_outputs(source):
    output = ENVIRONMENT.from_string(source).render(x="X")
    assert OUTPUTS.setdefault(identify_template(source).hash, output) == output


@pytest.mark.parametrize(
    ("a", "b", "same"),
    [
        ("ab", "a{# note #}b", True),
        ("a\nb", "a\r\n  {# note #}\r\nb\n", True),
        ("{{x|trim}}", "{{- x | trim -}}", True),
        ("{{ '\\n' }}", '{{ "\n" }}', True),
        ("a b", "a {#- note #}b", False),
        ("{{ '{# a #}' }}", "{{ '{# b #}' }}", False),
        ("{{ 1 }}", "{{ 1.0 }}", False),
        ("{{ x }}", "{{ 'x' }}", False),
        ("{{ '\\ud800' }}", "{{ '\\\\ud800' }}", False),
    ],
)
def test_what_counts_as_the_same_template(a, b, same):
    assert (identify_template(a).hash == identify_template(b).hash) == same


@pytest.mark.parametrize(
    ("source", "repeatable"),
    [
        ("{{ [1, 2] | random }}", False),
        ("{{ lipsum(1) }}", False),
        ("{{ [[1, 2]] | map('random') | list }}", False),
        ("{% filter random %}ab{% endfilter %}", False),
        ("{% set f = lipsum %}{{ f(1) }}", False),
        ("{{ [[1, 2]] | map(name) | list }}", False),
        ("{{ [[1, 2]] | map('ran' ~ 'dom') | list }}", False),
        ("{{ (message.keys() - ['role']) | join }}", False),
        ("{{ a | map('trim') | map(attribute='b') | map('d', 1) }}{{ a.lipsum }}", True),
        ("{{ a.keys() | length - 1 }}{{ a.items() -}}", True),
        ("| random {{ random }} {{ 'random' }}", True),
    ],
)
def test_random_templates_are_found(source, repeatable):
    assert identify_template(source).repeatable == repeatable


def test_real_templates_are_repeatable_and_keep_their_hash_under_a_comment():
    for path in shared("templates").glob("*.jinja"):
        source = path.read_text()
        assert identify_template(source) == (identify_template("{# x +#}" + source).hash, True)
