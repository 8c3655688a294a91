"""Chooses the grammar in the model's own syntax that a request gets, if there is one."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from render_serve.protocol.conversation import Conversation, Json
from render_serve.protocol.engine import StructuredOutputs
from render_serve.protocol.errors import LimitError, RenderError
from render_serve.render import deadline
from render_serve.reply import constraints
from render_serve.reply.bounds.fields import check_constraint, check_length
from render_serve.reply.grammars import lark, structural_tag
from render_serve.reply.grammars.nodes import Inexpressible, Node
from render_serve.reply.grammars.shapes import LOCATION, Shapes
from render_serve.reply.grammars.turn import Turn, TurnWriter
from render_serve.reply.parsing.reply_table import Opening

_MAX_TOOLS = 600  # llguidance gives up in mid-reply where too many things may come next.
_ANY_ARGUMENTS = {"type": "object"}


class OwnSyntax(NamedTuple):
    constraint: StructuredOutputs
    loosened: set[str]  # Keywords of the tools' schemas that it does not enforce.
    skipped: list[str]  # Strict tools whose arguments it leaves free.


def own_syntax(
    writer: TurnWriter, conversation: Conversation, parallel_calls: bool, opening: Opening
) -> OwnSyntax | None:
    """For a request that `constraints.answer_schema` has accepted. It refuses none."""
    mode, functions = conversation.tool_choice.mode, constraints.callable_functions(conversation)
    answer = constraints.format_schema(conversation) if mode == "auto" else None
    if not 0 < len(functions) <= _MAX_TOOLS:
        return None
    several = parallel_calls and mode != "named"
    tools, is_free = _Tools(writer), mode == "auto" and answer is None
    try:
        if is_free:
            check_length([f.get("parameters") for f in functions.values() if f.get("strict")], "")
            for function in functions.values():
                tools.add_if_strict(function)
            turn = writer.free(tools.arguments, several, opening)
        else:
            for function in functions.values():
                tools.add(function, forced=mode != "auto")
            turn = writer.bound(tools.arguments, several, answer, opening)
        return OwnSyntax(_written(turn, is_free), tools.loosened, tools.skipped)
    except (Inexpressible, LimitError, RecursionError):
        return None


class _Tools:
    def __init__(self, writer: TurnWriter) -> None:
        self.arguments: dict[str, Sequence[Node]] = {}
        self.loosened: set[str] = set()
        self.skipped: list[str] = []
        self._writer, self._shapes = writer, Shapes()
        self._free = writer.arguments(_ANY_ARGUMENTS, self._shapes)

    def add(self, function: Json, forced: bool) -> None:
        """The portable form enforces this tool too, so little may be lost by leaving that."""
        strict = function.get("strict")
        lost = self._enforce(function, None if strict else set())
        if lost and (forced or strict):
            raise Inexpressible(f"the syntax cannot enforce {lost}")
        self.loosened |= lost

    def add_if_strict(self, function: Json) -> None:
        """Its schema need not be valid, since an engine that cannot enforce it serves it too."""
        if function.get("strict"):
            loosened: set[str] = set()
            try:
                self.loosened |= self._enforce(function, loosened) | loosened
                return
            except (Inexpressible, RenderError):
                self.skipped.append(function["name"])
        self.arguments[function["name"]] = self._free

    def _enforce(self, function: Json, loosened: set[str] | None) -> set[str]:
        """Returns the keywords that the syntax cannot enforce."""
        deadline.expect(0)
        schema = constraints.parameters_of(function, "tools", LOCATION, loosened, bare=True)
        self._shapes.lost = set()
        self.arguments[function["name"]] = self._writer.arguments(schema, self._shapes)
        return self._shapes.lost


def _written(turn: Turn, is_free: bool) -> StructuredOutputs:
    grammar, tag = lark.write(turn.start), None
    check_constraint("grammar", grammar, "tools")
    with contextlib.suppress(Inexpressible, LimitError):
        text = structural_tag.write(turn.start, is_free)
        check_constraint("structural_tag", text, "tools")
        tag = text
    return StructuredOutputs(
        grammar=grammar, structural_tag=tag, after_token_ids=turn.after_token_ids
    )
