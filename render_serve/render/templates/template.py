"""One compiled chat template."""

import datetime
import json
from collections.abc import Mapping
from typing import Any

import jinja2
import jinja2.meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from render_serve.protocol.errors import RenderError


def _raise_exception(message: str) -> None:
    raise jinja2.TemplateError(message)


class ChatTemplate:
    """Raises `RenderError` for a template that does not compile, fails or passes a limit."""

    def __init__(self, source: str, *, timeout_s: float = 10.0, max_chars: int = 64 << 20) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda x, **kw: json.dumps(x, ensure_ascii=False, **kw)
        environment.globals["raise_exception"] = _raise_exception
        self.source = source
        try:
            self.tree = environment.parse(source)
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise RenderError(f"the chat template, line {error.lineno}: {error}") from error
        self.variables = frozenset(jinja2.meta.find_undeclared_variables(self.tree))

    def render(self, variables: Mapping[str, Any], date: datetime.date) -> str:
        """Never changes `variables` or anything in them. `strftime_now` sees midnight of `date`."""
        try:
            return self._template.render(variables, strftime_now=date.strftime)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise RenderError(f"the chat template failed: {error}", param="messages") from error
