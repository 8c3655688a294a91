"""Errors and warnings name fields of the internal form. This gives them the caller's own paths."""

import re
from collections.abc import Sequence

from render_serve.protocol.call import Call, Sources
from render_serve.protocol.conversation import Conversation, Notice
from render_serve.protocol.errors import RenderError

# A path on into the content is that of a `Media`, which is the caller's already.
_ITEM = re.compile(
    r"\bmessages\[(?P<message>\d+)\](?!\.content\[)(?:\.(?!role)\w+)?"
    r"|\btools\[(?P<tool>\d+)\](?P<schema>\.function\.parameters)?"
)
_PROMPT_PARAMS = ("token_ids", "input_tokens")
# A worker's context may be shorter than the model's. Agents shorten their history on these words.
_TOO_LONG = "This model's maximum context length is exceeded. The prompt is too long"


class LocatedNotice(Notice):
    """One that has the caller's paths already, such as a render service's."""

    __slots__ = ()


def locate_notices(notices: Sequence[Notice], sources: Sources) -> tuple[Notice, ...]:
    return tuple(
        notice
        if isinstance(notice, LocatedNotice)
        else LocatedNotice(notice.code, _ITEM.sub(lambda m: _item(m, sources), notice.message))
        for notice in notices
    )


def locate_error(error: RenderError, sources: Sources) -> RenderError:
    """For an error of the renderer, or about a schema."""
    if error.param is None:
        return error
    param = error.param
    if found := _ITEM.match(param):
        param = _item(found, sources) + param[found.end() :]
    else:
        for internal, own in sources.fields:
            if f"{param}.".startswith(f"{internal}."):
                param = own + param[len(internal) :]
                break
    message = error.message
    if message.startswith(error.param):
        message = param + message[len(error.param) :]
    return type(error)(message, param=param)


def locate_refusal(error: RenderError, call: Call) -> RenderError:
    """For an engine's error, which names a field of a token request that the caller never saw."""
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


def _item(found: re.Match[str], sources: Sources) -> str:
    paths = sources.tools if found["tool"] else sources.messages
    index = int(found["tool"] or found["message"])
    if index >= len(paths):
        return found[0]
    return f"{paths[index]}.{sources.tool_schema}" if found["schema"] else paths[index]
