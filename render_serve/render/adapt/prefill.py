"""Ends a prompt inside the last message, for `continue_final_message`."""

import re
import secrets
from collections.abc import Callable
from dataclasses import replace

from render_serve.protocol.conversation import Conversation, Message, Notices
from render_serve.protocol.errors import RenderError
from render_serve.render.adapt.open_turn import Render
from render_serve.render.adapt.samples import CALL
from render_serve.render.adapt.traits import texts_of
from render_serve.render.templates.template import attempt

_END = f"0{secrets.randbelow(10**30):030}"  # Random, so that no text holds it.
_OPEN_REASONING = re.compile(r"[<\[](?![^<>\[\]]*(/|end))[^<>\[\]]*think[^<>\[\]]*[>\]]\s*$", re.I)
END_THINK = "</think>"


def continues_reasoning(conversation: Conversation) -> bool:
    last = conversation.messages[-1]
    return (
        conversation.continue_final_message
        and last.role == "assistant"
        and bool(last.reasoning)
        and not (last.tool_calls or any(map(str.strip, texts_of(last))))
    )


def continue_reasoning(
    conversation: Conversation, render: Render, has_tags: bool, notes: Notices
) -> str:
    """Ends the prompt inside the last message's reasoning.

    `has_tags` says that the model knows `</think>`. If it has no place for reasoning at all, the
    prompt opens a reply without it.
    """
    last = conversation.messages[-1]
    thought = last.reasoning or ""
    tagged = last._replace(content="", reasoning=thought + _END)
    # Some templates show reasoning only where it led to a call, whose warnings are nobody's.
    for ending, own in ((tagged, notes), (tagged._replace(tool_calls=CALL.tool_calls), Notices())):
        text, found, _ = (attempt(render, _ending(conversation, ending), own) or "").partition(_END)
        if found and text.endswith(thought.lstrip()):
            return text

    def write(chat: Conversation) -> str:
        return render(chat, notes)

    if len(conversation.messages) < 2:
        raise _refusal("the template drops the reasoning of the last message")
    fresh = _fresh(conversation, write)
    if conversation.thinking is None and not _OPEN_REASONING.search(fresh[-64:]):
        thinking = _fresh(replace(conversation, thinking=True), write)
        fresh = thinking if _OPEN_REASONING.search(thinking[-64:]) else fresh
    if _OPEN_REASONING.search(fresh[-64:]):
        return fresh + thought
    if has_tags and not fresh.rstrip().endswith(END_THINK):  # The model would open it by itself.
        return f"{fresh}<think>\n{thought}"
    return fresh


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
    shorter, longer = sorted((finished, _fresh(conversation, write)), key=len)
    if not found or not longer.startswith(shorter):
        raise _refusal("the template changes or drops the text of the last message")
    return shorter


def _fresh(conversation: Conversation, write: Callable[[Conversation], str]) -> str:
    """The prompt that the last message answers."""
    earlier = conversation.messages[:-1]
    return write(
        replace(
            conversation, messages=earlier, continue_final_message=False, add_generation_prompt=True
        )
    )


def _ending(conversation: Conversation, last: Message) -> Conversation:
    return replace(conversation, messages=[*conversation.messages[:-1], last])


def _refusal(why: str) -> RenderError:
    return RenderError(f"cannot continue the final message: {why}", param="continue_final_message")
