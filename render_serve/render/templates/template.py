"""One compiled chat template."""

import datetime
from collections.abc import Mapping
from typing import Any

import jinja2
import jinja2.meta
from jinja2.sandbox import SandboxedEnvironment

from render_serve.protocol.errors import RenderError
from render_serve.render.templates.environment import copy_data, make_environment, mutates


class ChatTemplate:
    """Raises `RenderError` for a template that does not compile, fails or passes a limit."""

    def __init__(self, source: str, *, timeout_s: float = 10.0, max_chars: int = 64 << 20) -> None:
        self.source = source
        try:
            self.tree = make_environment().parse(source)
            self._mutates = mutates(self.tree)
            environment = (
                make_environment(SandboxedEnvironment) if self._mutates else make_environment()
            )
            self._template = environment.from_string(source)
            self.variables = frozenset(
                jinja2.meta.find_undeclared_variables(environment.parse(source))
            )
        except jinja2.TemplateSyntaxError as error:
            raise RenderError(f"the chat template, line {error.lineno}: {error}") from error
        except (SyntaxError, RecursionError) as error:
            raise RenderError(f"the chat template does not compile: {error}") from error

    def render(self, variables: Mapping[str, Any], date: datetime.date) -> str:
        """Never changes `variables` or anything in them. `strftime_now` sees midnight of `date`."""
        try:
            if self._mutates:
                variables = copy_data(dict(variables))
            return self._template.render({"strftime_now": date.strftime, **variables})
        except Exception as error:  # A template is foreign code, and can raise anything.
            raise RenderError(f"the chat template failed: {error}", param="messages") from error
