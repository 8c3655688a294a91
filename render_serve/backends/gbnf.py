"""Constraints in forms that llama.cpp can parse. Given one that it cannot, it generates freely."""

import functools
import re
import sys
import warnings
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from render_serve.protocol.errors import RenderError

_MAX_COUNT = 1999  # Of one repetition.
_MAX_ITEMS = 500  # Each item of an array counts several times.
_MAX_LENGTH = 1 << 20  # Of a grammar. `\w` alone takes 16 kB.
_COUNTS = {"Length": _MAX_COUNT, "Items": _MAX_ITEMS}
_ASCII_CLASSES = {"d": "0-9", "w": "0-9A-Z_a-z", "s": " "}  # JSON escapes other white space.
_ENDS = ("AT_BEGINNING", "AT_BEGINNING_STRING", "AT_END", "AT_END_STRING")


def of_regex(pattern: str) -> str:
    """A GBNF grammar for the texts that match as a whole. Raises `RenderError`."""
    if re.search(r"\[:\^?[a-z]+:\]", pattern):
        raise _refusal("a POSIX class")
    try:
        with warnings.catch_warnings(action="error"):  # Of set operations, which it misreads.
            tree = _parser.parse(pattern)
        grammar = _Grammar()
        root = grammar.sequence(tree, tree.state.flags)
    except (re.error, FutureWarning, OverflowError, RecursionError) as error:
        raise _refusal(f"this regular expression ({error})") from error
    return "".join(
        f"{name} ::= {body}\n" for body, name in [(root, "root"), *grammar.rules.items()]
    )


class _Grammar:
    def __init__(self) -> None:
        self.rules: dict[str, str] = {}  # Names, by body.
        self._length = 0

    def sequence(self, tree: Any, flags: int) -> str:
        if flags & (re.IGNORECASE | re.MULTILINE | re.ASCII):
            raise _refusal("the flags a, i and m")
        return " ".join(self._item(kind.name, value, flags) for kind, value in tree) or '""'

    def _item(self, kind: str, value: Any, flags: int) -> str:
        match kind:
            case "LITERAL":
                return f'"{_escape(value)}"'
            case "NOT_LITERAL":
                return f"[^{_escape(value)}]"
            case "ANY":
                return "." if flags & re.DOTALL else r"[^\n]"
            case "IN":
                return self._rule(f"[{''.join(_member(k.name, v) for k, v in value)}]")
            case "BRANCH":
                return self._rule(" | ".join(self.sequence(one, flags) for one in value[1]))
            case "SUBPATTERN":
                _, added, removed, inner = value
                return self.sequence(inner, (flags | added) & ~removed)
            case "MAX_REPEAT" | "MIN_REPEAT":
                least, most, inner = value
                endless = most == _parser.MAXREPEAT
                if (least if endless else most) > _MAX_COUNT:
                    raise _refusal(f"a count above {_MAX_COUNT}")
                if most > 1 and not inner.getwidth()[0]:
                    raise _refusal("a repetition of what may be empty")
                body = self._rule(self.sequence(inner, flags))
                return f"{body}{{{least},{'' if endless else most}}}"
            case "AT" if value.name in _ENDS:
                return '""'
        raise _refusal("look-around, word edges, back-references or atomic groups")

    def _rule(self, body: str) -> str:
        self._length += 0 if body in self.rules else len(body)
        if self._length > _MAX_LENGTH:
            raise _refusal("so large a regular expression")
        return self.rules.setdefault(body, f"r{len(self.rules)}")


def _member(kind: str, value: Any) -> str:
    if kind == "CATEGORY":
        letter = value.name.rpartition("_")[2][0]  # As in CATEGORY_NOT_DIGIT.
        return _category(letter if "NOT" in value.name else letter.lower())
    if kind == "RANGE":
        return "-".join(map(_escape, value))
    return "^" if kind == "NEGATE" else _escape(value)


@functools.cache
def _category(letter: str) -> str:
    everything = "".join(map(chr, range(sys.maxunicode + 1)))
    runs = re.finditer(rf"\{letter}+", everything)
    return "".join(f"{_escape(run.start())}-{_escape(run.end() - 1)}" for run in runs)


def _escape(code: int) -> str:
    return chr(code) if code < 128 and chr(code).isalnum() else f"\\U{code:08x}"


def readable_schema(value: Any) -> Any:
    """Its converter copies counts and the escapes in patterns into a grammar, valid there or not.

    An upper limit that is too large is left out. Raises `RenderError`.
    """
    if isinstance(value, list):
        return [readable_schema(item) for item in value]
    if not isinstance(value, dict):
        return value
    schema = {}
    for key, item in value.items():
        if key == "pattern" and isinstance(item, str):
            schema[key] = re.sub(r"(?s)\\.|\[(?:\\.|[^]\\])*\]", _plain, item)
        elif type(item) is int and item > _COUNTS.get(key[3:], item):
            if key.startswith("min"):
                raise _refusal(f"a {key} above {_COUNTS[key[3:]]}")
        else:
            schema[key] = item if key in ("const", "enum") else readable_schema(item)
    return schema


def _plain(match: re.Match[str]) -> str:
    """An escape or a class, with only the escapes that GBNF knows."""
    text = match[0]
    if text[0] == "[":
        return re.sub(r"(?s)\\(.)", lambda escape: _in_class(escape[1]), text)
    if text[1] in "nrtux\\":
        return text
    if text[1] in "DWS":  # Less what a JSON string cannot hold as it is.
        return rf"[^{_in_class(text[1].lower())}\x00-\x1f\x22\x5c]"
    return f"[{_in_class(text[1])}]"


def _in_class(escaped: str) -> str:
    if escaped in "nrtux":
        return f"\\{escaped}"
    if escaped.isalnum() and escaped not in _ASCII_CLASSES:
        raise _refusal(f"\\{escaped} in a schema's pattern")
    return _ASCII_CLASSES.get(escaped) or _escape(ord(escaped))


def _refusal(what: str) -> RenderError:
    return RenderError(f"llama.cpp cannot enforce {what}", param="structured_outputs")
