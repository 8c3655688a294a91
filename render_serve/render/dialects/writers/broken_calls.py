"""A reply that is not streamed can take back a call whose arguments turned out not to be JSON."""

import dataclasses
from collections.abc import Sequence

from render_serve.protocol.conversation import Notice
from render_serve.protocol.reply import ArgumentsDelta, CallStart, ContentDelta, ReplyEvent, Step
from render_serve.render.dialects.writers.base import Reply, gather_message, parse_arguments

_MALFORMED = Notice(
    "malformed_tool_call", "a call whose arguments are not a whole JSON object came back as text"
)


def broken_calls_as_text(steps: Sequence[Step], reply: Reply, *, keep_cut: bool) -> Sequence[Step]:
    """With `keep_cut`, a last call that the token limit cut short stays a call."""
    calls = gather_message([event for step in steps for event in step.events]).calls
    cut = len(calls) - 1 if steps[-1].finish_reason == "length" else None
    texts = {
        index: f"{call.name}({call.arguments}{'' if index == cut else ')'}"
        for index, call in enumerate(calls)
        if parse_arguments(call.arguments) is None and not (keep_cut and index == cut)
    }
    if not texts:
        return steps
    reply.warnings = [*reply.warnings, _MALFORMED]
    settled, after_text = [], False
    for step in steps:
        events: list[ReplyEvent] = []
        for event in step.events:
            if isinstance(event, CallStart) and event.index in texts:
                event = ContentDelta("\n" * after_text + texts[event.index])
            elif isinstance(event, ArgumentsDelta) and event.index in texts:
                continue
            after_text |= isinstance(event, ContentDelta)
            events.append(event)
        settled.append(dataclasses.replace(step, events=events))
    return settled
