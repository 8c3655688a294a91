"""Errors and warnings name fields of the internal form. This gives them the caller's own paths."""

import re

from render_serve.protocol.call import Call, Sources
from render_serve.protocol.conversation import Conversation, Notice
from render_serve.protocol.errors import RenderError

# A path on into the content is that of a `Media`, which is the caller's already.
_ITEM = re.compile(
    r"messages\[(?P<message>\d+)\](?!\.content\[)(?:\.(?!role)\w+)?"
    r"|tools\[(?P<tool>\d+)\](?P<schema>\.function\.parameters)?"
)
_PROMPT_PARAMS = ("token_ids", "input_tokens")
# A worker's context may be shorter than the model's. Agents shorten their history on these words.
_TOO_LONG = "This model's maximum context length is exceeded. The prompt is too long"


def locate_notice(notice: Notice, sources: Sources) -> Notice:
    message, param = _located(notice.message, notice.param, sources)
    return Notice(notice.code, message, param)


def locate_error(error: RenderError, sources: Sources) -> RenderError:
    """For an error of the renderer, or about a schema."""
    message, param = _located(error.message, error.param, sources)
    return type(error)(message, param=param)


def locate_refusal(error: RenderError, call: Call) -> RenderError:
    """For an engine's error, which names a field of a token request that the caller never saw."""
    if not call.prompts:  # The caller sent token IDs.
        return error
    prompt, param = call.prompts[0], error.param
    if param in _PROMPT_PARAMS:
        param = "messages" if isinstance(prompt, Conversation) else "prompt"
    elif param == "structured_outputs" and isinstance(prompt, Conversation):
        if prompt.tool_choice.mode in ("required", "named"):
            param = "tools"
        elif prompt.response_format is not None:
            param = "response_format"
    if param is None or param == error.param:
        return error
    too_long = error.param in _PROMPT_PARAMS and "context" in error.message
    message = f"{_TOO_LONG if too_long else param}: {error.message}"
    return locate_error(type(error)(message, param=param), call.sources)


def _located(message: str, param: str | None, sources: Sources) -> tuple[str, str | None]:
    if param is None:
        return message, None
    path = _path(param, sources)
    # A bare name such as "messages" may also be a word of the sentence, or start a longer path.
    names_it = "[" in param or (message.startswith(param) and not message.startswith(f"{param}["))
    return message.replace(param, path, 1) if names_it else message, path


def _path(param: str, sources: Sources) -> str:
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
