"""What vLLM learns of its model at start-up, and then applies in reading Messages and Responses."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jinja2

from render_serve.protocol.conversation import Conversation, Message
from render_serve.protocol.errors import LimitError
from render_serve.render.adapt import samples
from render_serve.render.adapt.vllm_profile import loops_over_content
from render_serve.render.templates.template import ChatTemplate, attempt

_EFFORTS = ("low", "medium", "high", "xhigh", "max")
_GENERATION_TAG = re.compile(r"{%[-+]?\s*generation\b")


class VllmHabits(NamedTuple):
    hoists_system: bool = False  # Later system messages join the first.
    least_effort: str = "none"  # What disabled thinking becomes.
    shows_references: bool = False  # The template writes out the tools that a search found.
    sees_images: bool = False  # For any other model, vLLM refuses them.


def learn_habits(
    templates: Mapping[str, ChatTemplate], write: Callable[[Conversation], str]
) -> VllmHabits:
    """`write` gives a conversation's prompt, with the server's settings."""
    plain = templates.get("default")
    with_tools = templates.get("tool_use", plain)
    try:
        return VllmHabits(
            not (_takes_late_system(plain) and _takes_late_system(with_tools)),
            _least_effort(write),
            with_tools is not None
            and "tool_reference" in with_tools.source
            and loops_over_content(with_tools.tree),
        )
    except LimitError:  # Such a template fails the fingerprint's probes too.
        return VllmHabits()


def _takes_late_system(template: ChatTemplate | None) -> bool:
    """vLLM tries this in bare Jinja, so it also fails for a template that needs BOS or the date."""
    if template is None or _GENERATION_TAG.search(template.source):
        return False
    messages = [{"role": role, "content": "t"} for role in ("system", "user") * 2]
    bare = {"add_generation_prompt": False, "strftime_now": jinja2.Undefined()}
    return attempt(template.render, {"messages": messages, **bare}, samples.DATE) is not None


def _least_effort(write: Callable[[Conversation], str]) -> str:
    def prompt(effort: str) -> str | None:
        chat = Conversation(messages=[Message("user", "Hi")], reasoning_effort=effort)
        return attempt(write, chat)

    without = prompt("none")
    return "low" if without is None or without in map(prompt, _EFFORTS) else "none"
