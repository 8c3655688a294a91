"""Finds the named family, if any, that a learned format belongs to."""

from render_serve.reply.learning.markup import squeezed
from render_serve.reply.parsing.families import CALL_FORMATS, REASONING_FORMATS
from render_serve.reply.parsing.syntax import CallSyntax, Literals, ReasoningFormat, Tags


def call_family(learned: CallSyntax) -> str | None:
    """The family with the same syntax, or else one whose own token the syntax holds."""
    outline = _outline(learned)
    for name, family in CALL_FORMATS.items():
        if _outline(family.syntax) == outline:
            return name
    for name, family in CALL_FORMATS.items():
        token = family.token or ""
        # A token that several families write, such as <tool_call>, says nothing of what follows.
        others = (f.syntax for f in CALL_FORMATS.values() if f.token != token)
        if (
            token
            and token in outline[0]
            and type(learned.arguments) is type(family.syntax.arguments)
            and not any(token in syntax.begin + syntax.form for syntax in others)
        ):
            return name
    return None


def reasoning_family(learned: ReasoningFormat, source: str) -> str | None:
    """A template may ask for answer markers, in `source`, that it does not write itself."""
    for name, form in REASONING_FORMATS.items():
        if (form.open, form.close) == (learned.open.lstrip(), learned.close):
            asked = not learned.answer and form.answer + form.answer_end in source
            if asked or form.answer == learned.answer.lstrip():
                return name
    return None


def _outline(syntax: CallSyntax) -> tuple[str, ...]:
    """What does not vary among the templates of one family."""
    call, arguments = squeezed(syntax.begin + syntax.form + syntax.end), syntax.arguments
    if isinstance(arguments, Tags):
        return call, *map(squeezed, (arguments.key, arguments.values["string"], arguments.end))
    if isinstance(arguments, Literals):
        return call, arguments.brackets, squeezed(arguments.assign)
    return (call,)
