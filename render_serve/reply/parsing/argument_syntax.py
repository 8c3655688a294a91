"""The three ways in which models write arguments, as parts from which tables are made."""

from collections.abc import Mapping, Sequence
from functools import partial

from render_serve.reply.parsing.arguments import ArgumentWriter as W
from render_serve.reply.parsing.lookahead import END, ENDINGS, Ahead, any_of
from render_serve.reply.parsing.parser import Edge, State, Table, go
from render_serve.reply.parsing.syntax import Literals, Tags, markers_of
from render_serve.reply.parsing.value_ends import (
    Surroundings,
    TagEnds,
    followed_by,
    json_string_ends,
    lacks_comma,
    literal_string_ends,
)

PYTHON_ESCAPES = {"\\": "\\", "'": "'", '"': '"', "/": "/", "n": "\n", "t": "\t", "r": "\r"}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
# What models write in a string although JSON forbids it.
_NOT_JSON = {
    **{chr(code): f"\\u{code:04x}" for code in range(1, 32)},
    "\n": r"\n",
    "\r": r"\r",
    "\t": r"\t",
    "\\": r"\\",
}
_HEX = "[0-9a-fA-F]"


def gap(edges: Mapping[str, Edge]) -> State:
    """A place where only whitespace may stand between markers."""
    return State(W.space, edges)


def _lacks_last_brace(writer: W, _: Ahead) -> bool:
    memory = writer.memory
    return len(memory.brackets) == 1 and memory.keyed and (memory.comma or writer.has_word())


def json_arguments(
    name: str, then: Edge, breaks: Mapping[str, Edge], around: Surroundings
) -> Table:
    """A JSON object, passed on as written but for its slips. State `name` is within it.

    `breaks` are markers that end it even though a bracket is missing.
    """

    def within(state: str, quote: str) -> State:
        edges = {raw: go(state, W.mend, text=to) for raw, to in _NOT_JSON.items()}
        edges |= {f"\\{code}": go(state, text=f"\\{code}") for code in '"\\/bfnrt'}
        edges["\\'"] = go(state, W.mend, text="'")
        edges["\\u"] = go(state, text="\\u").when(
            followed_by(_HEX * 4), go(state, W.mend, text=r"\\u")
        )
        edges['"'] = go(state, text='\\"')
        kept = go(state, W.keep_quote, text='\\"' if quote == '"' else quote)
        next_key = go(name, W.mend, W.start_item, text='",')
        edges[quote] = go(name, W.end_item, text='"').when(
            json_string_ends(around), next_key.when(lacks_comma, kept)
        )
        return State(W.json, edges)

    edges = {
        **{b: go(name, partial(W.push, bracket=b), json=b) for b in "{["},
        **{b: go(name, partial(W.close_bracket, bracket=b), json=b, closed=then) for b in "}]"},
        '"': go(f"{name}.string", json='"'),
        "'": go(f"{name}.single", W.mend, json='"'),
        ",": go(name, W.mend).when(followed_by(r"\s*[\]}]"), go(name, W.start_item, json=",")),
        # The usual ways to go on, which need no look ahead.
        **{m: go(f"{name}.string", W.start_item, json=m) for m in (',"', ', "')},
        **{word: go(name, W.end_item, json=word) for word in _PYTHON_WORDS.values()},
        **{word: go(name, W.mend, W.end_item, json=to) for word, to in _PYTHON_WORDS.items()},
        **{
            marker: edge.after(W.mend, W.close_arguments).when(_lacks_last_brace, edge)
            for marker, edge in breaks.items()
        },
    }
    return {
        name: State(W.between_values, edges),
        f"{name}.string": within(f"{name}.string", '"'),
        f"{name}.single": within(f"{name}.single", "'"),
    }


def tagged_arguments(
    tags: Tags, lead: str, tail: Sequence[str], ends: Mapping[str, Edge], around: Surroundings
) -> Table:
    """Keys and bare values between tags. Starts at state `key`, with the call open.

    `lead` comes before the call's name. `tail` should follow them, and any of `ends` may.
    """
    key, end = tags.key.strip(), tags.end.strip() or tags.end
    space = tags.end[: tags.end.index(end)]  # Before the closer. It is no part of the value.
    says_type = list(tags.values.values()).count(tags.values["string"]) == 1
    before_value: dict[str, Edge] = {}
    key_ends: dict[str, Edge] = {}
    for kind, text in tags.values.items():
        opens = (W.open_quoted if kind == "string" else W.open_json) if says_type else W.open_value
        *first, last = markers_of(text) or [text]
        spellings = (last, text[text.rindex(last) :])
        key_ends |= dict.fromkeys(first, go("before_value", W.end_key))
        key_ends |= dict.fromkeys(spellings, go("value", W.end_key, opens))
        before_value |= dict.fromkeys(first, go("before_value"))
        before_value |= dict.fromkeys(spellings, go("value", opens))
        if says_type and last[0] == '"' and last[-1] == ">":
            key_ends['">'] = go("value", W.mend, W.end_key, W.open_value)

    rules = TagEnds(
        any_of([key]), any_of(key_ends), any_of([end]), any_of([lead]), any_of(tail[:1]), around
    )
    finish = {marker: edge.after(W.close_arguments) for marker, edge in ends.items()}

    def kept(marker: str, step: int) -> Edge:
        return go("value", partial(W.keep_tag, step=step), text=marker)

    in_value = {lead: kept(lead, 1).when(followed_by(rules.rest_of_call))}
    for marker in {end, space + end}:
        in_value[marker] = go("arguments", W.close_value).when(rules.at_closer, kept(marker, -1))
    for marker in (key, f"\n{key}"):
        quoted = kept(marker, 1).when(followed_by(rules.rest_of_key))
        in_value[marker] = go("key", W.mend, W.close_value).when(rules.at_key, quoted)
    at_call_end = rules.at_call_end("".join(rf"\s*{any_of([marker])}" for marker in tail[1:]))
    for marker in (tail[0], f"\n{tail[0]}") if tail else ():
        unclosed = finish[tail[0]].after(W.mend, W.close_value)
        in_value[marker] = unclosed.when(at_call_end, kept(marker, -1))
    between = dict.fromkeys(markers_of(tags.between), go("arguments"))
    raw_open, raw_close = tags.raw
    if raw_open:
        key_ends = key_ends | {
            tags.values["string"] + raw_open: go("raw", W.end_key, W.open_string)
        }
    return {
        "raw": State(W.value, {raw_close + end: in_value[end]._replace(otherwise=None)}),
        "arguments": State(W.space, {**finish, **between, key: go("key")}, None, go("key", W.mend)),
        "key": State(W.key, key_ends),
        "before_value": State(W.space, before_value, None, go("value", W.mend, W.open_value)),
        "value": State(W.value, in_value),
    }


def literal_arguments(
    literals: Literals, then: Edge, breaks: Mapping[str, Edge], around: Surroundings
) -> Table:
    """Literals like Python's, whose keys may lack quotes. Starts at `literal`, the call open."""
    python = ['"', "'", '"""', "'''"]
    escapes = len(literals.quote) == 1
    quotes = python if escapes else [literals.quote, '"']
    table: Table = {}
    raw_openers: dict[str, Edge] = {}
    edges = {
        ",": go("literal", W.end_scalar).when(_separates),
        "=": go("literal", W.end_key).when(_is_key),
        ":": go("literal", W.end_any_key).when(_is_key),
        **{
            bracket: go("literal", partial(W.open_nested, bracket=bracket), json=to).when(_is_bare)
            for bracket, to in {"{": "{", "[": "[", "(": "["}.items()
        },
        **dict.fromkeys("}])", go("literal", W.close_nested, closed=then).when(_closes)),
        **{
            marker: edge.after(W.mend, W.close_nested).when(
                _lacks_last_brace, edge.after(W.end_scalar)
            )
            for marker, edge in breaks.items()
        },
    }
    for quote in quotes:
        name, ends = f"literal.{quote}", literal_string_ends(quote, quotes, around)
        unopened = go("literal", W.mend, W.close_unopened).when(ends)
        edges[quote] = go(name, W.open_quoted).when(_is_bare, unopened)
        kept = go(name, W.keep_quote, text=quote if quote in python else '"')
        close = go("literal", W.close_value)
        inside = {quote: close.when(ends, kept)}
        if escapes:
            raw = f"{name}.raw"
            raw_openers[quote] = go(raw, W.open_quoted)
            pairs = {f"\\{char}": go(raw, text=f"\\{char}") for char in ("\\", quote[0])}
            table[raw] = State(W.value, {**pairs, quote: close.when(ends, kept._replace(to=raw))})
        if quote in python:
            inside |= {f"\\{code}": go(name, text=char) for code, char in PYTHON_ESCAPES.items()}
            inside |= {f"\\{code}": go(name, json=f"\\{code}") for code in "bf"}
            inside["\\u"] = go(name, json="\\u").when(followed_by(_HEX * 4))
            inside["\\x"] = go(name, json="\\u00").when(followed_by(_HEX * 2))
        table[name] = State(W.value, inside)
    if raw_openers:
        table["literal.raw"], edges["r"] = gap(raw_openers), go("literal.raw").when(_is_raw)
    return table | {"literal": State(W.word, edges)}


def _is_bare(writer: W, _: Ahead) -> bool:
    return not writer.has_word()


def _is_raw(writer: W, ahead: Ahead) -> bool:
    return not writer.has_word() and ahead.has("['\"]")


def _separates(writer: W, ahead: Ahead) -> bool:
    """A comma may be part of a value whose first quote is missing."""
    memory = writer.memory
    if not (memory.keyed and writer.has_word()):
        return True
    return ahead.has(rf"\s*(?:[\w.$@/ -]++[=:]|[^\w\s])|[^{ENDINGS}]{{0,64}}[{ENDINGS}](?<!{END})")


def _closes(writer: W, ahead: Ahead) -> bool:
    """So may a bracket."""
    return not writer.has_word() or "{[(".find(writer.memory.brackets[-1:]) == "}])".find(
        ahead.marker
    )


def _is_key(writer: W, _: Ahead) -> bool:
    """Else the sign is part of a value without quotes, such as a URL."""
    memory = writer.memory
    return not memory.keyed and (len(memory.brackets) == 1 or memory.brackets.endswith("{"))
