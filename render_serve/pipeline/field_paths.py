"""Errors and warnings name fields of the internal form. This gives them the caller's own paths."""

import re

from render_serve.dialects.training import MASK, PREFIX
from render_serve.pipeline.overflow import PROMPT_PARAMS, as_overflow
from render_serve.protocol.call import Call, Sources
from render_serve.protocol.conversation import Conversation, Notice
from render_serve.protocol.errors import RenderError
from render_serve.protocol.rendered import MessageSpan

# A path on into the content is that of a `Media`, which is the caller's already.
_ITEM = re.compile(
    r"messages\[(?P<message>\d+)\](?!\.content\[)(?:\.(?!role)\w+)?"
    r"|tools\[(?P<tool>\d+)\](?P<schema>\.function\.parameters)?"
)


def locate_notice(notice: Notice, sources: Sources) -> Notice:
    message, param = _located(notice.message, notice.param, sources)
    return Notice(notice.code, message, param)


def locate_span(span: MessageSpan, sources: Sources) -> MessageSpan:
    return MessageSpan(locate_path(span.path, sources), *span[1:])


def locate_error(error: RenderError, sources: Sources) -> RenderError:
    """For an error of the renderer, or about a schema."""
    message, param = _located(error.message, error.param, sources)
    return type(error)(message, param=param)


def locate_refusal(error: RenderError, call: Call) -> RenderError:
    """For an engine's error, which names a field of a token request that the caller never saw."""
    if not call.prompts:  # The caller sent token IDs.
        return as_overflow(error, error.param) or error
    prompt, param = call.prompts[0], error.param
    prompt_param = "messages" if isinstance(prompt, Conversation) else "prompt"
    if overflow := as_overflow(error, prompt_param):
        return locate_error(overflow, call.sources)
    if param in PROMPT_PARAMS:
        param = prompt_param
    elif param == "structured_outputs" and isinstance(prompt, Conversation):
        if prompt.tool_choice.mode in ("required", "named"):
            param = "tools"
        elif prompt.response_format is not None:
            param = "response_format"
    if param is None or param == error.param:
        return error
    return locate_error(type(error)(f"{param}: {error.message}", param=param), call.sources)


def _located(message: str, param: str | None, sources: Sources) -> tuple[str, str | None]:
    if param is None:
        return message, None
    if param.startswith((PREFIX, MASK)):  # The sentence may name the message that it is about.
        return _ITEM.sub(lambda found: locate_path(found[0], sources), message), param
    path = locate_path(param, sources)
    # A bare name such as "messages" may also be a word of the sentence, or start a longer path.
    names_it = "[" in param or (message.startswith(param) and not message.startswith(f"{param}["))
    return message.replace(param, path, 1) if names_it else message, path


def locate_path(param: str, sources: Sources) -> str:
    if found := _ITEM.match(param):
        paths = sources.tools if found["tool"] else sources.messages
        if (index := int(found["tool"] or found["message"])) >= len(paths):
            return param
        schema = f".{sources.tool_schema}" if found["schema"] else ""
        return paths[index] + schema + param[found.end() :]
    for internal, own in sources.fields:
        if f"{param}.".startswith(f"{internal}."):
            return own + param[len(internal) :]
    return param
