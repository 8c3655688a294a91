"""Asks whether a stock engine renders a caller's request from the same files as we do."""

import asyncio
import datetime
import json

from render_serve.backends.backend import Refused
from render_serve.backends.comparing import LocalSource, Outcome, Remembered, Source, compare
from render_serve.backends.grading import explained
from render_serve.dialects.registry import CHAT, COMPLETIONS
from render_serve.pipeline.body import body_of
from render_serve.pipeline.model import ServedModel
from render_serve.pipeline.prepare import PrepareOptions, read_request
from render_serve.pipeline.probes import Probe
from render_serve.protocol.conversation import Conversation, Json, Message, Notices
from render_serve.protocol.errors import RenderError
from render_serve.protocol.rendered import Feature
from render_serve.render.adapt.media import text_only
from render_serve.render.adapt.traits import INSTRUCTION_ROLES, paragraphs, text_of

ONLY_AS_PLAIN_CHAT = "agreed_as_plain_chat"  # The probe of an outcome that needed a second try.


async def check_live(
    model: ServedModel, engine: Source, predicted: Source | None, probe: Probe, date: datetime.date
) -> Outcome:
    """Without `predicted`, only our very IDs agree. Raises `ProbeError`."""
    ours, theirs = LocalSource(model), Remembered(engine)
    if probe.feature is Feature.IMAGES:
        # The engine would decode each picture again, and its reply has shown what it made of them.
        try:
            probe = await asyncio.to_thread(_as_plain_chat, model, probe)
        except RenderError as error:
            return Outcome(probe, refusals=(Refused(error.message), None))
    outcome = await compare(ours, theirs, probe, date)
    if predicted is None:
        return outcome
    outcome = await explained(outcome, predicted, theirs, date)
    if outcome.agrees or probe.path == COMPLETIONS.path:
        return outcome
    # No prediction knows every habit of every release, and one miss would demote the worker.
    # A plain chat gives habits no hold. Nor does it reach a template's branches for what it lacks.
    try:
        plain = await asyncio.to_thread(_as_plain_chat, model, probe)
    except RenderError:
        return outcome
    second = await explained(await compare(ours, theirs, plain, date), predicted, theirs, date)
    if second.agrees and outcome.difference:
        return Outcome(plain._replace(name=ONLY_AS_PLAIN_CHAT))
    return second if second.agrees or second.difference else outcome


def _as_plain_chat(model: ServedModel, probe: Probe) -> Probe:
    """The same conversation, of any API: one system turn at the top, no parts, images or names."""
    (chat,) = read_request(model, probe.path, body_of(probe.body), PrepareOptions("count")).prompts
    assert isinstance(chat, Conversation)
    rules = [_text(m) for m in chat.messages if m.role in INSTRUCTION_ROLES]
    turns = [_turn(m) for m in chat.messages if m.role not in INSTRUCTION_ROLES]
    system = [{"role": "system", "content": paragraphs(*rules)}] if any(rules) else []
    thinking = {} if chat.thinking is None else {"enable_thinking": chat.thinking}
    body = {
        "messages": system + turns,
        "tools": list(chat.tools),
        "documents": list(chat.documents or ()),
        "reasoning_effort": chat.reasoning_effort,
        "chat_template": chat.chat_template,
        "chat_template_kwargs": {**thinking, **chat.chat_template_kwargs},
        "continue_final_message": chat.continue_final_message,
    }
    fields = {name: value for name, value in body.items() if value}
    return Probe("plain", None, CHAT.path, {**fields, "add_generation_prompt": chat.opens_reply})


def _text(message: Message) -> str:
    return text_of(text_only(message), Notices())


def _turn(message: Message) -> Json:
    turn: Json = {"role": message.role, "content": _text(message)}
    if message.reasoning:
        turn["reasoning"] = turn["reasoning_content"] = message.reasoning
    if message.tool_call_id is not None:
        turn["tool_call_id"] = message.tool_call_id
    for call_id, name, sent in message.tool_calls:
        function = {"name": name, "arguments": sent if isinstance(sent, str) else json.dumps(sent)}
        call = {"id": call_id or "", "type": "function", "function": function}
        turn.setdefault("tool_calls", []).append(call)
    return turn
