"""One compiled chat template."""

import calendar
import datetime
import functools
import io
import re
from collections.abc import Callable, Mapping
from typing import Any, cast

import jinja2
from jinja2 import nodes
from jinja2.utils import missing

from render_serve.protocol.errors import LimitError, RenderError
from render_serve.render import turns
from render_serve.render.templates.compiler import RUN_KEY, Compiler
from render_serve.render.templates.environment import copy_data, mutates
from render_serve.render.templates.limits import Budget, current
from render_serve.render.templates.resuming import Run
from render_serve.render.templates.sandbox import Sandbox

_sandbox = functools.cache(Sandbox)
_DATE_CODE = re.compile(r"%[-_0^#]*\d*[EO]?(.)")


def _strftime(date: datetime.date, format: str) -> str:
    if "s" in format:  # C's %s would follow the host's time zone.
        seconds = str(calendar.timegm(date.timetuple()))
        format = _DATE_CODE.sub(lambda code: seconds if code[1] == "s" else code[0], format)
    return date.strftime(format)


class ChatTemplate:
    """Raises `RenderError` for a template that does not compile, fails or passes a limit."""

    def __init__(self, source: str, *, timeout_s: float = 10.0, max_chars: int = 64 << 20) -> None:
        self.source = source
        self._timeout_s, self._max_chars = timeout_s, max_chars
        sandbox = _sandbox()
        try:
            self.tree = sandbox.parse(source)
            scratch = sandbox.parse(source)
            compiler = Compiler(sandbox, scratch)
            compiler.visit(scratch)
            code = compile(cast(io.StringIO, compiler.stream).getvalue(), "<template>", "exec")
        except jinja2.TemplateSyntaxError as error:
            raise RenderError(f"the chat template, line {error.lineno}: {error}") from error
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise RenderError(f"the chat template does not compile: {error}") from error
        self.variables = frozenset(compiler.variables)
        self._defaults = {**dict.fromkeys(self.variables, missing), **sandbox.globals}
        self._plans = compiler.plans
        self.has_generation_tags = self.tree.find(nodes.ExtensionAttribute) is not None
        self._mutates = mutates(self.tree)
        self._template = jinja2.Template.from_code(sandbox, code, sandbox.globals)

    def render(self, variables: Mapping[str, Any], date: datetime.date) -> str:
        """Never changes `variables` or anything in them. `strftime_now` sees midnight of `date`."""
        budget = Budget(self._timeout_s, self._max_chars)
        token = current.set(budget)
        try:
            names = {**self._defaults, "strftime_now": lambda format: _strftime(date, format)}
            names.update(copy_data(dict(variables)) if self._mutates else variables)
            chunks, room = list[str](), budget.max_chars
            turn, run = turns.current.get(), None
            if turn is not None and (slot := turn.claim("template")):
                run = Run(self._plans, turn.earlier.get(slot), chunks, budget)
            names[RUN_KEY] = run
            context = self._template.new_context(names, shared=True)
            try:
                for chunk in self._template.root_render_func(context):
                    if chunk:
                        chunks.append(chunk)
                        if (room := room - len(chunk)) < 0:
                            budget.refuse()
            finally:  # With what loops skipped, the limit may have come before another error.
                if run and run.chars() > budget.max_chars:
                    budget.refuse()
            if turn and slot and run:
                turn.kept[slot] = kept = run.finish(turn)
                return kept.text
            return "".join(chunks)
        except LimitError:
            raise
        except RecursionError as error:
            raise LimitError("the chat template passed the limit on recursion depth") from error
        except Exception as error:  # A template is foreign code, and can raise anything.
            raise RenderError(f"the chat template failed: {error}", param="messages") from error
        finally:
            current.reset(token)


def attempt(write: Callable[..., str], *arguments: Any) -> str | None:
    """The prompt, or None if the template refuses. A limit is no refusal, and is raised."""
    try:
        return write(*arguments)
    except LimitError:
        raise
    except RenderError:
        return None
