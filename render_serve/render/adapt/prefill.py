"""Ends a prompt inside the last message, for `continue_final_message`."""

import secrets
from collections.abc import Callable
from dataclasses import replace

from render_serve.protocol.conversation import Conversation, Message, Notices
from render_serve.protocol.errors import RenderError
from render_serve.render.adapt.traits import texts_of

_END = f"0{secrets.randbelow(10**30):030}"  # Random, so that no text holds it.


def continue_prompt(
    conversation: Conversation, write: Callable[[Conversation], str], notes: Notices
) -> str:
    last = conversation.messages[-1]
    if last.content is None or last.content == () or last.tool_calls:
        raise _refusal("the last message must have text and no tool calls")
    *parts, prefill = texts_of(last)
    # The space shows whether the template trims, in which case transformers trims too.
    tagged = f"{prefill}{_END} "
    content = (*parts, tagged) if isinstance(last.content, tuple) else tagged
    text, found, rest = write(_ending(conversation, last._replace(content=content))).rpartition(
        _END
    )
    if found and text.rstrip().endswith(prefill.strip()):
        text = text.replace(_END, "")  # A template may show a message twice.
        if not rest.startswith(" ") and text != text.rstrip():
            text = text.rstrip()
            if prefill != prefill.rstrip():
                notes.add("prefill_trimmed", "The template trims the space that ends the prefill.")
        return text
    if last.role != "assistant" or last.reasoning or len(conversation.messages) < 2:
        raise _refusal("the template changes or drops the text of the last message")
    return _open_turn(conversation, write) + "\n".join([*parts, prefill])


def _open_turn(conversation: Conversation, write: Callable[[Conversation], str]) -> str:
    """The prompt up to the assistant's first word, for a prefill that the template would edit.

    A finished turn and the generation prompt may each add reasoning tags, which such a prefill
    brings itself. Where one is a prefix of the other, the shorter has none.
    """
    finished, found, _ = write(_ending(conversation, Message("assistant", _END))).partition(_END)
    earlier = conversation.messages[:-1]
    fresh = write(
        replace(
            conversation, messages=earlier, continue_final_message=False, add_generation_prompt=True
        )
    )
    shorter, longer = sorted((finished, fresh), key=len)
    if not found or not longer.startswith(shorter):
        raise _refusal("the template changes or drops the text of the last message")
    return shorter


def _ending(conversation: Conversation, last: Message) -> Conversation:
    return replace(conversation, messages=[*conversation.messages[:-1], last])


def _refusal(why: str) -> RenderError:
    return RenderError(f"cannot continue the final message: {why}", param="continue_final_message")
