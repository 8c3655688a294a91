"""The three ways in which models write arguments, as parts from which tables are made."""

from collections.abc import Mapping, Sequence

from render_serve.reply.parsing.arguments import ArgumentWriter as W
from render_serve.reply.parsing.parser import Edge, State, Table, go

_PYTHON_ESCAPES = {"\\": "\\", "'": "'", '"': '"', "/": "/", "n": "\n", "t": "\t", "r": "\r"}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
# Escapes that must not end a string, and what models write unescaped although JSON forbids it.
_IN_JSON = {
    **{pair: pair for pair in ('\\"', "\\\\")},
    '"': '\\"',
    "\n": r"\n",
    "\r": r"\r",
    "\t": r"\t",
    "\\'": "'",
    "\\\n": r"\\\n",
    "\\\r": r"\\\r",
    "\\\t": r"\\\t",
}


def gap(edges: Mapping[str, Edge]) -> State:
    """A place where only whitespace may stand between markers."""
    return State(W.space, edges)


def json_arguments(name: str, then: Edge, breaks: Mapping[str, Edge]) -> Table:
    """A JSON object, passed on as written but for Python's spelling. State `name` awaits it.

    `breaks` are markers that end it even though a bracket is missing.
    """
    body, string, single = f"{name}.body", f"{name}.string", f"{name}.single"

    def within(state: str, quote: str) -> State:
        edges = {raw: go(state, text=to) for raw, to in _IN_JSON.items()}
        return State(W.json, {**edges, quote: go(body, text='"')})

    return {
        name: gap({"{": go(body, W.open_arguments)}),
        body: State(
            W.json,
            {
                **{bracket: go(body, W.push, text=bracket) for bracket in "{["},
                **{bracket: go(body, W.pop, text=bracket, closed=then) for bracket in "}]"},
                '"': go(string, text='"'),
                "'": go(single, text='"'),
                **{word: go(body, text=to) for word, to in _PYTHON_WORDS.items()},
                **breaks,
            },
        ),
        string: within(string, '"'),
        single: within(single, "'"),
    }


def json_calls(openers: Sequence[str] = (), closers: Sequence[str] = ()) -> Table:
    """Objects with a name and arguments, alone, in a row or in a list. Starts at state `calls`."""
    ends = dict.fromkeys(closers, go("content", W.end_call))
    table = json_arguments("call.arguments", go("call"), ends)
    unescape = {
        f"\\{code}": go("call.encoded", text=char) for code, char in _PYTHON_ESCAPES.items()
    }
    return table | {
        "calls": gap(
            {
                **dict.fromkeys(("[", *openers), go("calls")),
                **dict.fromkeys((",", ";", "]"), go("calls", W.after_call)),
                **dict.fromkeys(closers, go("content", W.after_call)),
                "{": go("call"),
            }
        ),
        "call": gap(
            {
                **dict.fromkeys((",", '"type": "function"', '"type":"function"'), go("call")),
                **dict.fromkeys(('"arguments"', '"parameters"'), go("call.arguments")),
                '"name"': go("call.before_name"),
                '"id"': go("call.before_id"),
                "}": go("calls", W.end_call),
                **ends,
            }
        ),
        "call.before_name": gap({":": go("call.before_name"), '"': go("call.name")}),
        "call.name": State(W.name, {'"': go("call", W.end_name)}),
        "call.before_id": gap({":": go("call.before_id"), '"': go("call.id")}),
        "call.id": State(W.id, {'"': go("call", W.skip_id)}),
        "call.arguments": gap(
            {
                **table["call.arguments"].edges,
                ":": go("call.arguments"),
                '"{': go("call.encoded", W.open_arguments),
            }
        ),
        # The arguments as a string that holds JSON, which is how the OpenAI API shows them.
        "call.encoded": State(W.json, {**unescape, '"': go("call")}),
    }


def tagged_arguments(
    key: str, values: Mapping[str, Edge], value_ends: Sequence[str], ends: Mapping[str, str]
) -> Table:
    """Keys and bare values between tags. Starts at state `arguments`, with the call open.

    `values` are the markers that end a key. `ends` end the call, each naming the next state.
    """
    finish = {end: go(to, W.close_arguments, W.end_call) for end, to in ends.items()}
    return {
        "arguments": gap({key: go("key"), **finish}),
        "key": State(W.key, values),
        "value": State(W.value, dict.fromkeys(value_ends, go("arguments", W.close_value))),
    }


def literal_arguments(quotes: Sequence[str], escapes: bool, then: str) -> Table:
    """Literals like Python's, whose keys may lack quotes. Starts at `literal`, the call open."""
    done = go(then, W.end_call)
    table: Table = {}
    edges = {
        ",": go("literal", W.end_scalar),
        "=": go("literal", W.has_word, W.end_key),
        ":": go("literal", W.end_any_key),
        "{": go("literal", W.open_nested, json="{"),
        "}": go("literal", W.close_nested, json="}", closed=done),
        **dict.fromkeys("[(", go("literal", W.open_nested, json="[")),
        "]": go("literal", W.close_nested, json="]", closed=done),
        ")": go("literal", W.close_parenthesis, closed=done),
    }
    for quote in quotes:
        name = f"literal.{quote}"
        edges[quote] = go(name, W.open_quoted)
        inside = {quote: go("literal", W.close_value)}
        if escapes:
            inside |= {f"\\{code}": go(name, text=char) for code, char in _PYTHON_ESCAPES.items()}
            inside |= {f"\\{code}": go(name, json=f"\\{code}") for code in "ubf"}
            inside["\\x"] = go(name, json="\\u00")
        table[name] = State(W.value, inside)
    return table | {"literal": State(W.word, edges)}
