"""Makes sure that a prompt ends where the model speaks.

Some templates add their generation prompt only after a user's turn. A model that is left after a
closed turn writes a user's words, or nothing.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeAlias

from render_serve.protocol.conversation import Conversation, Message, Notices
from render_serve.render import turns
from render_serve.render.adapt.samples import ANSWER, ASK
from render_serve.render.templates.template import attempt

Render: TypeAlias = Callable[[Conversation, Notices], str]

_LAST_MARKER = re.compile(r"[<\[]?[^<\[\s]*\w[^<\[\s]*\s*$")
_MARKER_CHARS = 64


class TurnEnds(NamedTuple):
    closer: str = ""  # What follows an answer.
    opener: str = ""  # What `add_generation_prompt` adds.
    cue: str = ""  # The marker that ends a question's prompt, such as `[/INST]`.


def learn_ends(render: Render, like: Conversation) -> TurnEnds:
    """For a conversation with the settings of `like`."""

    def after(*messages: Message, opens: bool) -> str:
        chat = replace(like, messages=messages, tools=(), add_generation_prompt=opens)
        text = attempt(render, chat, Notices()) or ""
        _, found, rest = text.rpartition(str(messages[-1].content))
        return rest if found else ""

    opened, closer = after(ASK, opens=True), after(ASK, ANSWER, opens=False)
    unopened = after(ASK, opens=False)
    opener = opened[len(unopened) :] if opened.startswith(unopened) else ""
    cue = _LAST_MARKER.search(opened[-_MARKER_CHARS:])
    return TurnEnds("" if opened.endswith(closer) else closer, opener, cue[0] if cue else "")


def open_prompt(conversation: Conversation, render: Render, usual: TurnEnds, notes: Notices) -> str:
    """`usual` holds for the server's own settings, and spares most requests any further work."""
    text, role = render(conversation, notes), conversation.messages[-1].role
    if role == "user" or text.endswith(usual.opener or usual.cue):
        return text
    # Many models go on from a result with no header.
    if role == "tool" and not (usual.closer and text.endswith(usual.closer)):
        return text
    ends = turns.apart(partial(learn_ends, render, conversation))
    if text.endswith(ends.opener or ends.cue):
        return text
    # A turn that is still open after its calls waits for their results.
    if not ends.opener or (conversation.messages[-1].tool_calls and not text.endswith(ends.closer)):
        return _with_empty_turn(conversation, render, notes) or text
    unopened = replace(conversation, add_generation_prompt=False)
    if role != "tool" and text != attempt(render, unopened, Notices()):
        return text  # It opened one, in a way that depends on the messages.
    notes.add("turn_opened", "The template left the prompt in a closed turn, so one was opened.")
    return text + ends.opener


def _with_empty_turn(conversation: Conversation, render: Render, notes: Notices) -> str | None:
    """Adds results for any calls in the last turn, or else a user's turn."""
    messages = conversation.messages
    results = [Message("tool", "", tool_call_id=call.id) for call in messages[-1].tool_calls]
    for added in filter(None, (results, [Message("user", "")])):
        if text := attempt(render, replace(conversation, messages=[*messages, *added]), notes):
            notes.add("turn_added", "The template opens a reply only after a turn: it is empty.")
            return text
    return None
