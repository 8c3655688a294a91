"""Constraints that grow costly with a number, and a program that compiles them.

Unbounded, each crashes llguidance or xgrammar, or takes one of them hundreds of megabytes.
"""

import json
import resource
import sys
import threading

NULL = {"type": "null"}
DEEP, LARGE = "is too deep: .* 500 levels", r"is too large: .* \d+ parts"


def words(n):
    return [f"{i * 2654435761 % 2**32:08x}" for i in range(n)]


def record(**properties):
    return {"type": "object", "properties": properties, "additionalProperties": False}


def nulls(n):
    return record(**dict.fromkeys(words(n), NULL))


def ref(i):
    return {"$ref": f"#/$defs/d{i}"}


def chain(n, link=lambda onward: record(a=onward), last=NULL):
    return {"$defs": {f"d{i}": link(ref(i + 1)) for i in range(n)} | {f"d{n}": last}, **ref(0)}


def named_chain(n, keyword, name, reference):
    def definition(i):
        return {keyword: name.format(i), **record(a={"$ref": reference.format(min(i + 1, n))})}

    return {"$defs": {f"d{i}": definition(i) for i in range(n + 1)}, "$ref": reference.format(0)}


def nested(n, wrap, value=NULL):
    for _ in range(n):
        value = wrap(value)
    return value


def rules(n, line='r{}: "a" r{}', first="start: r0", last='r{}: "a"'):
    return "\n".join([first, *(line.format(i, i + 1) for i in range(n)), last.format(n)]) + "\n"


def gbnf(n, line='r{} ::= ["#] r{}'):
    return rules(n, line, "root ::= r0", 'r{} ::= "a"')


def _copied_twice(onward):
    return record(a=onward | {"type": "object"}, b=onward | {"type": "object"})


def _in_examples(n):
    links = [record(a={"$ref": f"#/examples/{i + 1}"}) for i in range(n)]
    return {"examples": [*links, NULL], "$ref": "#/examples/0"}


def _spellings(n):
    properties = {f"p{i}": {"$ref": "#/x/0" + "0" * i} for i in range(n)}
    return {"x": [record(**properties)], "$ref": "#/x/0"}


def _either(name):
    return {"anyOf": [{"required": [name]}, {"required": [f"{name}x"]}]}


# Each has a size that is refused, the refusal's words, and a function from sizes to constraints.
_SCHEMAS = {
    "properties": (250, DEEP, chain),
    "bare references": (800, DEEP, lambda n: chain(n, lambda r: r)),
    "items": (300, DEEP, lambda n: chain(n, lambda r: {"items": r})),
    "prefixItems": (300, DEEP, lambda n: chain(n, lambda r: {"prefixItems": [r]})),
    "additional": (300, DEEP, lambda n: chain(n, lambda r: {"additionalProperties": r})),
    "patterned": (300, DEEP, lambda n: chain(n, lambda r: {"patternProperties": {"^a$": r}})),
    "anyOf": (300, DEEP, lambda n: chain(n, lambda r: {"anyOf": [r, NULL]})),
    "allOf": (800, DEEP, lambda n: chain(n, lambda r: {"allOf": [r, NULL]})),
    "ring": (250, DEEP, lambda n: chain(n, last=record(a=ref(0)))),
    "long links": (30, DEEP, lambda n: chain(n, lambda r: nested(20, lambda s: record(a=s), r))),
    "$id": (250, DEEP, lambda n: named_chain(n, "$id", "urn:d{}", "urn:d{}")),
    "relative $id": (250, DEEP, lambda n: named_chain(n, "$id", "x/d{}", "../x/d{}")),
    "$anchor": (250, DEEP, lambda n: named_chain(n, "$anchor", "d{}", "#d{}")),
    "escapes": (250, DEEP, lambda n: named_chain(n, "title", "", "#/%24defs/d{}")),
    "examples": (250, DEEP, _in_examples),
    "spellings": (300, f"{DEEP}|{LARGE}", _spellings),
    "many properties": (7000, DEEP, nulls),
    "many required": (7000, DEEP, lambda n: {"required": words(n)}),
    "wide const": (7000, DEEP, lambda n: {"const": dict.fromkeys(words(n), 0)}),
    "merged": (
        8,
        DEEP,
        lambda n: {"allOf": [{"required": [f"{i}{w}" for w in words(999)]} for i in range(n)]},
    ),
    "doubling": (16, LARGE, lambda n: chain(n, _copied_twice, record())),
    "product": (16, LARGE, lambda n: {"allOf": [_either(word) for word in words(n)]}),
    "copies": (300, LARGE, lambda n: {"required": words(n), "additionalProperties": nulls(n)}),
    "types": (9, LARGE, lambda n: nested(n, lambda s: {"type": ["array"] * 4, "items": s})),
    "union": (10_000, LARGE, lambda n: {"anyOf": [record(k={"const": w}) for w in words(n)]}),
    "enum": (30_000, LARGE, lambda n: {"enum": words(n)}),
    "long const": (10**6, LARGE, lambda n: {"const": "a" * n}),
    "minItems": (10**7, LARGE, lambda n: {"type": "array", "minItems": n}),
    "multipleOf": (10**6, LARGE, lambda n: {"type": "integer", "multipleOf": 10 * n + 7}),
    "pattern": (10_000, DEEP, lambda n: {"type": "string", "pattern": "a?" * n}),
    "patterns": (300, LARGE, lambda n: {"allOf": [{"pattern": word} for word in words(n)]}),
    "whitespace": (10_000, DEEP, lambda n: {"x-guidance": {"whitespace_pattern": " ?" * n}}),
}
_GRAMMARS = {
    "rules": (800, DEEP, rules),
    "terminals": (1000, DEEP, lambda n: rules(n, 'T{}: "a" T{}', "start: T0", 'T{}: "a"')),
    "groups": (100, DEEP, lambda n: rules(n, "r{}: " + '("a" ' * 20 + "r{}" + ")?" * 20)),
    "no spaces": (800, DEEP, lambda n: rules(n, '?r{}[capture]:"#"ir{}')),
    "after %lark": (800, DEEP, lambda n: rules(n, 'r{}: %lark {{ start: "a" }} r{}')),
    "nested %lark": (3000, DEEP, lambda n: "start: %lark {\n" * n + 'start: "a"' + "\n}" * n),
    "%json": (250, DEEP, lambda n: f"start: %json {json.dumps(chain(n))}"),
    "many %json": (10_000, LARGE, lambda n: "start: " + '%json {"type": "object"} ' * n),
    "as JSON": (250, DEEP, lambda n: json.dumps({"grammars": [{"json_schema": chain(n)}]})),
    "options in a row": (10_000, DEEP, lambda n: "start: T\nT: " + '"a"? ' * n),
    "regex in a rule": (10_000, DEEP, lambda n: f"start: /{'a?' * n}/"),
    "GBNF": (1000, DEEP, gbnf),
}
CASES = {
    **{name: ("json", *case) for name, case in _SCHEMAS.items()},
    **{name: ("grammar", *case) for name, case in _GRAMMARS.items()},
    "regex options": ("regex", 10_000, DEEP, lambda n: "a?" * n),
    "regex classes": ("regex", 30_000, LARGE, lambda n: r"\w" * n),
    "choice": ("choice", 30_000, LARGE, words),
}


def _compile(kind, value):
    from llguidance import LLMatcher, LLTokenizer, grammar_from

    text = value if isinstance(value, str) else json.dumps(value)
    if kind == "grammar" and "::=" not in text:
        grammar = LLMatcher.grammar_from_lark(text)
    else:
        grammar = grammar_from("json_schema" if kind == "json" else kind, text)
    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0)
    matcher.compute_bitmask()
    print("refused" if matcher.is_error() else "compiled", flush=True)


if __name__ == "__main__":  # Takes a case and a size. Has a small stack, and 1.5 GiB.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (3 << 29, 3 << 29))
    threading.stack_size(2 << 20)
    kind, _, _, make = CASES[sys.argv[1]]
    threading.Thread(target=_compile, args=(kind, make(int(sys.argv[2])))).start()
