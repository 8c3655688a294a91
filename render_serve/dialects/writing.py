"""What every dialect's writer is given, and what it must do."""

import dataclasses
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple, Protocol

import msgspec
import orjson

from render_serve.dialects.logprobs import TokenNames
from render_serve.dialects.training import write_mask
from render_serve.protocol.call import Call
from render_serve.protocol.conversation import Json, Notice
from render_serve.protocol.errors import ServeError
from render_serve.protocol.rendered import Rendered, TokenIds
from render_serve.protocol.reply import (
    ArgumentsDelta,
    CallStart,
    ContentDelta,
    ReasoningDelta,
    ReplyEvent,
    Step,
    Usage,
    add_events,
)

DONE = b"data: [DONE]\n\n"
_encode = msgspec.json.Encoder(enc_hook=lambda array: array.tolist()).encode
ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_MERGED_TOKENS = 64  # Each merge copies what the step has so far.
_MALFORMED = Notice(
    "malformed_tool_call", "a call whose arguments are not a whole JSON object came back as text"
)


@dataclass(slots=True, kw_only=True)
class Reply:
    """What is known of a reply before its first token."""

    id: str
    model: str
    call: Call
    names: TokenNames
    created: int = field(default_factory=lambda: int(time.time()))
    usage: Usage = field(default_factory=Usage)  # Kept up to date while the reply is written.
    request: Json = field(default_factory=dict)  # The caller's body, which Responses echoes.
    prompt_ids: Sequence[TokenIds] = ()
    prompt_texts: Sequence[str] = ()  # Only for `echo` and `return_prompt_text`.
    rendered: Sequence[Rendered] = ()  # Only for their masks.
    max_tokens: int | None = None  # The output limit, before it was lowered to fit the context.
    warnings: Sequence[Notice] = ()
    # About what the model wrote, by choice. They are known only once that choice has ended.
    output_warnings: dict[int, Sequence[Notice]] = field(default_factory=dict)

    def with_warnings(self, body: Json) -> Json:
        if self.warnings or self.output_warnings:
            body["warnings"] = write_warnings([*self.warnings, *self.noted()])
        return body

    def prompt_fields(self) -> Json:
        """What the caller asked to see of a conversation's prompt. A mask brings its IDs."""
        fields = write_mask(self.rendered[0]) if self.rendered else {}
        if self.prompt_ids and (fields or self.call.reply.return_token_ids):
            fields["prompt_token_ids"] = self.prompt_ids[0]
        if self.prompt_texts and self.call.reply.return_prompt_text:
            fields["prompt_text"] = self.prompt_texts[0]
        return fields

    def noted(self) -> list[Notice]:
        return list(chain.from_iterable(self.output_warnings.values()))

    def note(self, step: Step) -> list[Notice]:
        """Keeps the warnings of a last step, and returns those that no other choice had."""
        known = self.noted()
        self.output_warnings[step.index] = step.warnings
        return [notice for notice in step.warnings if notice not in known]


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
    add_events(last.events, step.events)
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
        steps[-1].warnings,
    )


def for_whole_reply(steps: Sequence[Step], reply: Reply) -> Sequence[Step]:
    """Notes a sequence's warnings, and leaves out reasoning that turned out to be the answer."""
    last = steps[-1]
    if not last.warnings:
        return steps
    reply.note(last)
    never_closed = any(notice.code == "reasoning_not_closed" for notice in last.warnings)
    if not (never_closed and any(type(e) is ContentDelta and e.text for e in last.events)):
        return steps
    return [
        dataclasses.replace(step, events=[e for e in step.events if type(e) is not ReasoningDelta])
        for step in steps
    ]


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
    return prefix + os.urandom(12).hex()


def json_bytes(value: Any) -> bytes:
    """`value` may hold NumPy arrays, `msgspec.Raw`, and integers that are too wide for orjson."""
    try:
        return orjson.dumps(value, _fragment, orjson.OPT_SERIALIZE_NUMPY)
    except orjson.JSONEncodeError:
        return _encode(value)


def _fragment(raw: msgspec.Raw) -> orjson.Fragment:
    if type(raw) is not msgspec.Raw:
        raise TypeError(type(raw))
    return orjson.Fragment(bytes(raw))


def data_event(value: Json) -> bytes:
    return b"data: %b\n\n" % json_bytes(value)


def named_event(value: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (value["type"].encode(), json_bytes(value))


def write_error(error: ServeError) -> Json:
    """OpenAI's shape, which every route but Anthropic's has."""
    status, param = error.status, error.param and as_utf8(error.param)
    other = "invalid_request_error" if status < 500 else "server_error"
    kind = "fingerprint_mismatch" if status == 409 else ERROR_TYPES.get(status, other)
    message, code = as_utf8(error.message), error.code or status
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def as_utf8(text: str) -> str:
    """An error may quote the caller's text, which may hold half a surrogate pair."""
    return text.encode("utf-8", "backslashreplace").decode()


def write_warnings(warnings: Sequence[Notice]) -> list[Json]:
    return [notice.to_json() for notice in dict.fromkeys(warnings)]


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
    # Ours says what became of the call here, so it takes the place of the parser's.
    others = [notice for notice in steps[-1].warnings if notice.code != _MALFORMED.code]
    reply.output_warnings[steps[-1].index] = [*others, _MALFORMED]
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
