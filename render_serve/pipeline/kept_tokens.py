"""The seam to a router's memory of what was sampled: how a prompt uses it, and a reply fills it."""

import contextvars
import dataclasses
import datetime
from collections.abc import Callable, Sequence
from typing import Protocol

from render_serve.dialects.chat.writer import write_message
from render_serve.dialects.fields import Rules
from render_serve.dialects.registry import Dialect
from render_serve.dialects.streams import ItemWriter
from render_serve.dialects.writing import Reply
from render_serve.pipeline.model import ServedModel
from render_serve.protocol.call import Call, ReplyOptions
from render_serve.protocol.conversation import Conversation, Message
from render_serve.protocol.errors import ContextOverflow, RenderError
from render_serve.protocol.rendered import KeptPrefix, Rendered
from render_serve.protocol.reply import CallStart, Step
from render_serve.protocol.rollout import Rollout
from render_serve.render import budget

_ASK = {"role": "user", "content": "?"}


class Lookup(Protocol):
    """What the memory has for one conversation. Only `give_up` may be called off the loop."""

    prefix: KeptPrefix | None
    outcome: str  # What became of the latest assistant message.
    is_trimmed: bool  # The prompt leaves out messages, so its tokens cannot stand for them.

    def give_up(self, reason: str) -> None:
        """The prompt does without the prefix."""

    def claim(self) -> bool:
        """Comes before generating. False asks for a new look-up: another request was quicker."""

    def release(self) -> None:
        """The request is over. If it got no reply, its retry may have the same tokens."""

    def count(self) -> None:
        """A worker has taken the request."""

    def keep(self, rollout: Rollout, shown: Sequence[Message]) -> None:
        """`shown` is the reply as the conversation's next request will hold it."""


class TokenMemory(Protocol):
    def look_up(self, model: ServedModel, chat: Conversation, date: datetime.date | None) -> Lookup:
        """Changes nothing, and may run on any thread."""


def render_kept(
    lookup: Lookup, call: Call, render: Callable[[Call], Rendered], context: int | None
) -> Rendered:
    """Kept tokens never fail a request that would have worked without them."""
    if lookup.prefix is None:
        return render(call)
    before = budget.spent()
    try:
        rendered = render(dataclasses.replace(call, prefix=lookup.prefix))
    except RenderError as error:
        lookup.give_up("too_long" if isinstance(error, ContextOverflow) else "refused")
    else:
        if not rendered.kept_tokens:
            lookup.give_up("too_long" if call.trims_history else "refused")
            return rendered
        least = call.sampling.get("min_tokens") or 1
        if context is None or len(rendered.ids) + least <= context:  # A count checks no length.
            return rendered
        lookup.give_up("too_long")
    budget.refund_to(before)
    return render(call)


def keep_reply(
    lookup: Lookup, dialect: Dialect, reply: Reply, rules: Rules, rollout: Rollout
) -> None:
    try:  # Outside the request's budget: the reply has been paid for.
        shown = contextvars.Context().run(_read_back, dialect, reply, rules, rollout.output)
    except RenderError:  # No request could hold it either.
        shown = ()
    lookup.keep(rollout, shown)


def _read_back(dialect: Dialect, reply: Reply, rules: Rules, output: Step) -> Sequence[Message]:
    """Through the API's own writer and reader, since each API reshapes a reply in its own way."""
    step = dataclasses.replace(output, logprobs=None, prompt_logprobs=None)
    has_calls = any(isinstance(event, CallStart) for event in step.events)
    plain = Reply(
        id=reply.id,
        model=reply.model,
        call=dataclasses.replace(reply.call, reply=ReplyOptions()),
        names=reply.names,
        request=reply.request if has_calls else {},  # Its tools say what form a call takes.
    )
    writer, streams = dialect.writer(plain), reply.call.stream
    if not isinstance(writer, ItemWriter):
        whole = None if streams else writer.whole([[step]])
        items = [whole["choices"][0]["message"] if whole else write_message(step.events)]
    else:
        if streams:
            writer.read(step)
        else:
            writer.whole([[step]])
        is_blocks = dialect.history_key == "messages"
        items = [{"role": "assistant", "content": writer.items}] if is_blocks else writer.items
    (chat,) = dialect.read({str(dialect.history_key): [_ASK, *items]}, rules).prompts
    assert isinstance(chat, Conversation)
    return chat.messages[1:]
