"""What every dialect's writer is given, and what it must do."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple, Protocol

import msgspec
import orjson

from render_serve.protocol.call import Call
from render_serve.protocol.conversation import Json, Notice
from render_serve.protocol.rendered import TokenIds
from render_serve.protocol.reply import (
    CallStart,
    ContentDelta,
    ReasoningDelta,
    ReplyEvent,
    Step,
    Usage,
)
from render_serve.render.dialects.logprobs import TokenNames

DONE = b"data: [DONE]\n\n"
_MERGED_TOKENS = 64  # Each merge copies what the step has so far.


@dataclass(slots=True, kw_only=True)
class Reply:
    """What is known of a reply before its first token."""

    id: str
    model: str
    created: int
    call: Call
    names: TokenNames
    usage: Usage = field(default_factory=Usage)  # Kept up to date while the reply is written.
    request: Json = field(default_factory=dict)  # The caller's body, which Responses echoes.
    prompt_ids: Sequence[TokenIds] = ()
    prompt_texts: Sequence[str] = ()  # Only for `echo` and `return_prompt_text`.
    warnings: Sequence[Notice] = ()

    def with_warnings(self, body: Json) -> Json:
        if self.warnings:
            body["warnings"] = write_warnings(self.warnings)
        return body


class Writer(Protocol):
    """Call `whole` once; or `open`, then `step` for each step, then `close` or `fail`."""

    reply: Reply

    def whole(self, choices: Sequence[Sequence[Step]]) -> Json:
        """`choices` holds the steps of each choice, in order."""

    def open(self) -> bytes: ...

    def step(self, step: Step) -> bytes: ...

    def close(self) -> bytes: ...

    def fail(self, error: Json) -> bytes:
        """`error` is the body that the dialect would have answered with."""


class WholeCall(NamedTuple):
    id: str | None
    name: str
    arguments: str


class WholeMessage(NamedTuple):
    content: str
    reasoning: str
    calls: list[WholeCall]


def add_step(steps: list[Step], step: Step) -> None:
    """Adds to a sequence's steps, merging where it can: a step weighs many times its token."""
    last = steps[-1] if steps else None
    if (
        last is None
        or step.logprobs
        or last.logprobs
        or step.finish_reason
        or len(last.token_ids) >= _MERGED_TOKENS
    ):
        steps.append(step)
        return
    events = last.events
    for event in step.events:
        if events and not isinstance(event, CallStart) and type(events[-1]) is type(event):
            events[-1].text += event.text
        else:
            events.append(event)
    last.token_ids = [*last.token_ids, *step.token_ids]


def join_steps(steps: Sequence[Step]) -> Step:
    """All the steps of one sequence as one."""
    logprobs = [step.logprobs for step in steps if step.logprobs is not None]
    return Step(
        steps[0].index,
        list(chain.from_iterable(step.events for step in steps)),
        list(chain.from_iterable(step.token_ids for step in steps)),
        list(chain.from_iterable(logprobs)) if logprobs else None,
        steps[-1].finish_reason,
        steps[-1].stop_reason,
        steps[0].prompt_logprobs,
    )


def gather_message(events: Sequence[ReplyEvent]) -> WholeMessage:
    content, reasoning = [], []
    calls: dict[int, tuple[CallStart, list[str]]] = {}
    for event in events:
        if isinstance(event, ContentDelta):
            content.append(event.text)
        elif isinstance(event, ReasoningDelta):
            reasoning.append(event.text)
        elif isinstance(event, CallStart):
            calls[event.index] = (event, [])
        else:
            calls[event.index][1].append(event.text)
    whole = [WholeCall(start.id, start.name, "".join(texts)) for start, texts in calls.values()]
    return WholeMessage("".join(content), "".join(reasoning), whole)


def parse_arguments(text: str) -> Json | None:
    """None unless the model wrote a whole JSON object."""
    try:
        value = msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def data_event(value: Json) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)


def named_event(value: Json) -> bytes:
    # Responses echoes the caller's tools, which may hold integers too wide for orjson.
    return b"event: %b\ndata: %b\n\n" % (value["type"].encode(), msgspec.json.encode(value))


def write_warnings(warnings: Sequence[Notice]) -> list[Json]:
    return [{"code": code, "message": message} for code, message in dict.fromkeys(warnings)]


def write_usage(usage: Usage) -> Json:
    """Usage as chat, completions and vLLM's token route write it."""
    body: Json = {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
    if usage.cached_tokens is not None:
        body["prompt_tokens_details"] = {"cached_tokens": usage.cached_tokens}
    if usage.reasoning_tokens:
        body["completion_tokens_details"] = {"reasoning_tokens": usage.reasoning_tokens}
    return body
