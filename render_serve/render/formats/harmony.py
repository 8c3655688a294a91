"""gpt-oss, in the Harmony format.

The library writes the system message and the tools. The turns are written here as text, so that
they go through the same cache and the same escaping as every other prompt.
"""

import datetime
from collections.abc import Iterator, Sequence

from tokenizers import Tokenizer

from render_serve.protocol.conversation import Conversation, Message, Notice
from render_serve.protocol.errors import RenderError
from render_serve.render import budget
from render_serve.render.adapt.arguments import to_json
from render_serve.render.formats import harmony_library as library
from render_serve.render.formats.building import REASONING_DROPPED, check, opens_reply, text_parts
from render_serve.render.formats.extension import SEAM, Draft, Extension

_ROLES = ("system", "developer", "user", "assistant", "tool")
_EFFORTS = ("low", "medium", "high")
_NEAREST_EFFORT = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
_START_ID = 200006


class Harmony(Extension):
    name = "harmony"
    model_types = ("gpt_oss",)
    builds_prompt = True
    escapes_all_roles = True  # As the library does.

    def make_tokenizer(self, own: Tokenizer | None) -> Tokenizer | None:
        library.encoding()  # So that a missing vocabulary stops start-up, not the first request.
        if own is not None and own.token_to_id("<|start|>") == _START_ID:
            return None
        return library.build_tokenizer()

    def build(self, conversation: Conversation, date: datetime.date) -> Draft:
        notices = check(conversation, "Harmony", _ROLES)
        effort = _effort(conversation, notices)
        out = [library.system_message(effort, date, bool(conversation.tools))]
        messages = conversation.messages
        sections = []
        if messages and messages[0].role in ("system", "developer"):
            if messages[0].content is not None and (conversation.tools or _text(messages[0])):
                sections.append(_instructions(messages[0]))
            messages = messages[1:]
        if conversation.tools:
            functions = [tool.get("function", tool) for tool in conversation.tools]
            section, lossy = library.tools_section(functions, conversation.cache_salt)
            sections.append(section)
            if lossy is not None:
                message = f"Harmony does not show all of tools[{lossy}]."
                notices.append(Notice("tool_text_dropped", message))
        if sections:
            out.append(_frame("developer", "\n\n".join(sections)))
        if conversation.continue_final_message:
            out += [*_turns(messages[:-1], notices), _unfinished(messages[-1])]
        else:
            out += _turns(messages, notices)
        if opens_reply(conversation):
            out.append("<|start|>assistant")
        return Draft("".join(out), warnings=tuple(dict.fromkeys(notices)))


def _effort(conversation: Conversation, notices: list[Notice]) -> str:
    effort = conversation.reasoning_effort or "medium"
    if conversation.thinking is False:
        effort = "none"
    if effort in _EFFORTS:
        return effort
    if effort not in _NEAREST_EFFORT:
        message = f"reasoning_effort must be low, medium or high for Harmony, not {effort!r}"
        raise RenderError(message, param="reasoning_effort")
    nearest = _NEAREST_EFFORT[effort]
    message = f"Harmony has no reasoning effort {effort!r}, so {nearest!r} is used."
    notices.append(Notice("reasoning_effort_changed", message))
    return nearest


def _frame(header: str, body: str, end: str = "<|end|>") -> str:
    return f"<|start|>{header}<|message|>{body}{end}"


def _text(message: Message) -> str:
    return "".join(text_parts(message))


def _parts(message: Message) -> str:
    """Harmony encodes each part of a question or an answer by itself."""
    return SEAM.join(text_parts(message))


def _instructions(message: Message) -> str:
    return f"# Instructions\n\n{_text(message)}"


def _turns(messages: Sequence[Message], notices: list[Notice]) -> Iterator[str]:
    answers = (
        index
        for index, message in enumerate(messages)
        if message.role == "assistant" and not message.tool_calls and _text(message)
    )
    last_answer = max(answers, default=-1)
    names: dict[str | None, str] = {}
    for index, message in enumerate(messages):
        if message.role == "user":
            yield _frame("user", _parts(message))
        elif message.role == "assistant":
            names.update((call.id, call.name) for call in message.tool_calls)
            # The model is trained to see no analysis that has already led to an answer.
            if message.reasoning and index <= last_answer:
                notices.append(REASONING_DROPPED)
            yield from _assistant(message, with_analysis=index > last_answer)
        elif message.role == "tool":
            name = names.get(message.tool_call_id, message.name or "")
            budget.spend(len(name) * budget.CHAR_BYTES, "a tool's name, repeated for each result")
            if not name:
                notices.append(Notice("tool_result_unmatched", "A tool result answers no call."))
            yield _frame(f"functions.{name}<|channel|>commentary to=assistant", _text(message))
        elif message.content is not None:
            yield _frame("developer", _instructions(message))


def _assistant(message: Message, with_analysis: bool) -> Iterator[str]:
    text = _text(message)
    if text and message.tool_calls:
        yield _frame("assistant<|channel|>commentary", text)
    if message.reasoning and with_analysis:
        yield _frame("assistant<|channel|>analysis", message.reasoning)
    if text and not message.tool_calls:
        yield _frame("assistant<|channel|>final", _parts(message))
    for call in message.tool_calls:
        arguments = call.arguments
        if not isinstance(arguments, str):
            arguments = "" if arguments is None else to_json(arguments)
        # Library versions differ on this header. This is the form in the model's own template.
        header = f"assistant to=functions.{call.name}<|channel|>commentary json"
        yield _frame(header, arguments, "<|call|>")


def _unfinished(message: Message) -> str:
    written = "".join(_assistant(message, with_analysis=True))
    return written.removesuffix("<|end|>") or _frame("assistant<|channel|>final", "", "")
