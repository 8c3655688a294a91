"""A chat template's identity: its tokens, after comments and whitespace control are applied."""

import re
from typing import NamedTuple

import jinja2

from render_serve.fingerprint.canonical import hash_value

_LEXER = jinja2.Environment(trim_blocks=True, lstrip_blocks=True).lexer
_DELIMITERS = {"block_begin": "{%", "block_end": "%}", "variable_begin": "{{", "variable_end": "}}"}
_DRAWS = re.compile(r"(\||\bfilter) random\b|\bmap \( 'random'|\blipsum \(")


class TemplateIdentity(NamedTuple):
    hash: str
    repeatable: bool  # False if it draws random numbers.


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


def identify_template(source: str) -> TemplateIdentity:
    tokens = template_tokens(source)
    code = (
        text if kind not in ("text", "string") else "'random'" if text == "random" else "''"
        for kind, text in tokens
    )
    return TemplateIdentity(hash_value(tokens), _DRAWS.search(" ".join(code)) is None)
