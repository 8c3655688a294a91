"""Measures a Lark or GBNF grammar from its tokens. Its syntax is for the compiler to check."""

import json
import re
from collections import Counter, defaultdict

from render_serve.reply.bounds.meter import ROW_PER_LEVEL, Meter, deepest
from render_serve.reply.bounds.schema import measure_schema

_PARTS_PER_GRAMMAR = 20  # Each `%json` gets its own rules for strings, numbers and the rest.
# Tokens end where the compilers end them, or a reference could hide in a string or a name.
# No closing quote is required, so that nothing is scanned twice.
_LARK = re.compile(
    r"""(?sx) \s*+ (?: (?P<comment> (?:\#|//) [^\n]*+ )
    | (?P<literal> " (?:[^"\\\n]++|\\.)*+ (?:"i?)? | <[^<>\s]++> )
    | / (?P<regex> (?:[^/\\]++|\\.)*+ ) (?:/[imslux]*+)?
    | (?P<json> %(?:json|regex|llguidance|grammar_options|structural_tag) \s*+ )
    | (?P<foreign> ::= ) | ::(?:0x[0-9a-fA-F]++|_)? | %(?:lark|ignore|import|if)
    | [0-9]++ (?:\.[0-9]*+)? (?:[eE][+-]?[0-9]++)?
    | (?P<name> _?[a-z][_a-z0-9-]*+ | _?[A-Z][_A-Z0-9-]*+ )
    | (?P<define> : ) | (?P<open> [(\[{] ) | (?P<close> [)\]}] ) | (?P<sign> . ) )"""
)
_GBNF = re.compile(
    r"""(?sx) \s*+ (?: (?P<comment> \# [^\r\n]*+ )
    | (?P<literal> " (?:[^"\\]++|\\.)*+ "? | \[ (?:[^\]\\]++|\\.)*+ \]? )
    | (?P<name> [\w-]++ ) | (?P<define> ::= ) | (?P<foreign> : )
    | (?P<open> [({] ) | (?P<close> [)}] ) | (?P<sign> . ) )"""
)


def measure_grammar(text: str, meter: Meter) -> None:
    """Engines guess the syntax in different ways, so text that may be either is read as both."""
    _measure(text, _LARK, meter)
    if "::=" in text:
        _measure(text, _GBNF, meter)


class _Rule:
    def __init__(self, name: str) -> None:
        self.name = name
        self.uses: list[str] = []
        self.nesting = 0
        self.repetitions = 0
        self.alternatives = 0


def _measure(text: str, syntax: re.Pattern[str], meter: Meter) -> None:
    rule = _Rule("")
    rules, position, has_json = [rule], 0, False
    head = 0  # Where in `rule.uses` the name stands that a colon would define.
    outer: list[tuple[_Rule, int]] = []  # For each open bracket. `%lark {` holds whole rules.
    while token := syntax.match(text, position):
        kind, position = token.lastgroup, token.end()
        meter.spend(1)
        if kind == "name":
            head = len(rule.uses)
            rule.uses.append(token[kind])
        elif kind == "define" and (moved := rule.uses[head:]):
            del rule.uses[head:]
            rules.append(rule := _Rule(moved[0]))
            rule.uses = moved[1:]  # From its options, as in `name[stop=END]:`.
            head = len(rule.uses)
        elif kind == "open":
            outer.append((rule, head))
            rule.nesting = max(rule.nesting, len(outer))
            rule.repetitions += token[kind] != "("
        elif kind == "close" and outer:
            rule, head = outer.pop()
        elif kind == "sign":
            rule.repetitions += token[kind] in "?*+~"
            rule.alternatives += token[kind] == "|"
        elif kind == "literal":
            meter.literal(len(token[kind]))
        elif kind == "regex":
            rule.repetitions += meter.regex(token[kind])
        elif kind == "json":
            if not has_json:
                meter.admit_json(text)
            has_json, position = True, _embedded(text, token, meter)
        elif kind == "foreign":
            return  # It is in the other syntax, and compiles to nothing in this one.
    meter.reach(_depth(rules, meter))


def _embedded(text: str, keyword: re.Match[str], meter: Meter) -> int:
    """Measures the JSON after `keyword`, and returns where it ends."""
    try:
        value, end = json.JSONDecoder().raw_decode(text, keyword.end())
    except (ValueError, RecursionError) as error:
        meter.refuse_json(error)
    if keyword["json"].startswith("%json"):
        meter.spend(_PARTS_PER_GRAMMAR)
        measure_schema(value, meter)
    else:
        meter.spend(end - keyword.end())
    return end


def _depth(rules: list[_Rule], meter: Meter) -> int:
    """Rules of one name, as in nested grammars, count as one that is as deep as all together."""
    weights: Counter[str] = Counter()
    uses: dict[str, list[str]] = defaultdict(list)
    for rule in rules:
        meter.alternatives(rule.alternatives)
        weights[rule.name] += 1 + rule.nesting + rule.repetitions // ROW_PER_LEVEL
        uses[rule.name] += rule.uses
    edges = {name: [other for other in used if other in uses] for name, used in uses.items()}
    return deepest(weights, edges)
