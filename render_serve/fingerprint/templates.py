"""A chat template's identity: its tokens, after comments and whitespace control are applied."""

import re
from typing import NamedTuple

import jinja2

from render_serve.fingerprint.canonical import hash_value

_LEXER = jinja2.Environment(trim_blocks=True, lstrip_blocks=True).lexer
_DELIMITERS = {"block_begin": "{%", "block_end": "%}", "variable_begin": "{{", "variable_end": "}}"}
_DRAWS = re.compile(
    r"""
    (\||\bfilter)\ random\b
    | (\||\bfilter)\ map\ \(\ (?!''\ [,)]|\w+\ =\ )  # Its filter is, or may be, `random`.
    | (?<!\.\ )\blipsum\b
    | \.\ (keys|items)\ \(\ \)\ -  # This makes a set, which each process orders anew.
    """,
    re.VERBOSE,
)


class TemplateIdentity(NamedTuple):
    hash: str
    repeatable: bool  # False if its output may be random.


def template_tokens(source: str) -> list[tuple[str, str]]:
    """Raises `jinja2.TemplateSyntaxError`."""
    tokens: list[tuple[str, str]] = []
    for _, kind, value in _LEXER.tokenize(source):
        if kind == "data":
            # A comment splits the text around it in two.
            earlier = tokens.pop()[1] if tokens and tokens[-1][0] == "text" else ""
            if earlier or value:
                tokens.append(("text", earlier + value))
        elif kind in ("name", "string", "integer", "float"):
            tokens.append((kind, str(value)))
        else:
            tokens.append(("symbol", _DELIMITERS.get(kind, value)))
    return tokens


def identify_template(source: str, *, like_vllm: bool = False) -> TemplateIdentity:
    tokens = template_tokens(source)
    code = (
        text if kind not in ("text", "string") else "'random'" if text == "random" else "''"
        for kind, text in tokens
    )
    repeatable = _DRAWS.search(" ".join(code)) is None
    # vLLM keeps developer turns if it finds this in the source, even in a comment.
    if like_vllm and ("'developer'" in source or '"developer"' in source):
        tokens.append(("mention", "developer"))
    return TemplateIdentity(hash_value(tokens), repeatable)
