"""What one template can show, and so what a conversation must be changed to."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, cast

from render_serve.protocol.conversation import Message, Notices

# Part of the fingerprint. Raise it with any change that can alter a prompt's IDs.
RULES_VERSION = 2
INSTRUCTION_ROLES = ("system", "developer")


STANDARD_ROLES = frozenset({"system", "developer", "user", "assistant", "tool"})
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # transformers' aliases.


class IdForm(NamedTuple):
    """Call IDs that hold a tool's name and a number. The default is Kimi's, `functions.NAME:0`."""

    # Where the template prints the IDs that it is given. "never": it only pairs results by them.
    shown: Literal["as sent", "in results", "never"]
    prefix: str = "functions."
    separator: str = ":"
    per_turn: bool = False  # The numbers start again in each turn.
    by_order: bool = False  # It labels each result with the ID of the call in the same place.


@dataclass(frozen=True, slots=True, kw_only=True)
class TemplateTraits:
    """The defaults describe a template that takes all text as it was sent."""

    wrapped_roles: frozenset[str] = frozenset()  # Their content must be a list of parts.
    part_roles: frozenset[str] = frozenset()  # Roles for which it shows several parts.
    image_roles: frozenset[str] = frozenset()  # Roles whose images it shows, in their order.
    reasoning_keys: tuple[str, ...] = REASONING_KEYS
    reasoning_part: bool = False  # It reads reasoning as a part of the content.
    needs_reasoning: bool = False  # It refuses an assistant turn that has none, not even "".
    empty_turns: bool = True

    system: bool = True
    system_run: bool = True  # Several system turns at the start.
    late_system: bool = True
    developer: bool = True
    developer_run: bool = True
    late_developer: bool = True
    repeats: bool = True  # Two user turns or two assistant turns in a row.
    assistant_first: bool = True

    tools: bool = True
    system_for_tools: bool | None = None  # It shows them only with, or without, a system turn.
    tool_list: bool = False  # It fails unless `tools` is a list, even an empty one.
    complete_tools: bool = False  # It fails on a tool with no description or no parameters.
    documents: bool = True

    calls: bool = True
    call_marker: str | None = None  # What it tells the model to put before a list of calls.
    arguments: Literal["either", "object", "text"] = "either"
    verbatim_arguments: bool = True  # It copies argument text, so broken JSON does no harm.
    call_ids: Literal["any", "present", "nine"] = "any"
    id_form: IdForm | None = None
    call_first: bool = True  # A call with no user turn before it.
    parallel_calls: bool = True
    text_with_calls: bool = True
    text_with_reasoned_calls: bool = True
    results: bool = True  # The tool role.
    named_results: bool = False
    bridge: str | None = None  # An assistant turn that must stand between a result and a user.

    # Until probes show that it leaves nothing out, each prompt is searched for all of these.
    whole_schemas: bool = False
    whole_calls: bool = False


def texts_of(message: Message) -> tuple[str, ...]:
    """Call it only once media is gone."""
    content = message.content
    return (content,) if isinstance(content, str) else cast("tuple[str, ...]", content or ())


def text_of(message: Message, notes: Notices) -> str:
    if isinstance(message.content, str):
        return message.content
    parts = [part for part in texts_of(message) if part]
    if len(parts) > 1:
        notes.add("parts_joined", "Text parts of one message were joined with a newline.")
    return "\n".join(parts)


def paragraphs(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))
