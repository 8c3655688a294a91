"""Writes Anthropic messages."""

from render_serve.dialects.streams import ItemWriter
from render_serve.dialects.writing import (
    ERROR_TYPES,
    Reply,
    as_utf8,
    named_event,
    new_id,
    parse_arguments,
    write_warnings,
)
from render_serve.protocol.conversation import Json
from render_serve.protocol.errors import ServeError
from render_serve.protocol.reply import CallStart, Step

_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesWriter(ItemWriter):
    shows_cut_calls = False  # `input` must be an object.

    def __init__(self, reply: Reply) -> None:
        super().__init__(reply)
        self._started = False
        self._called = self._broke_call = False

    def open(self) -> bytes:
        return b""  # `message_start` holds the cached tokens, which come with the first step.

    def step(self, step: Step) -> bytes:
        if not self._started:
            self._started = True
            self.events.append({"type": "message_start", "message": self._message([])})
        return super().step(step)

    def close(self) -> bytes:
        end: Json = {"type": "message_delta", "delta": self._stop(), **self._totals()}
        if noted := self.reply.noted():
            end["warnings"] = write_warnings(noted)
        self.events += [end, {"type": "message_stop"}]
        return self.flush()

    def fail(self, error: Json) -> bytes:
        return named_event(error)

    def body(self) -> Json:
        return self._message(self.items) | self._stop() | self._totals()

    def open_item(self, call: CallStart | None) -> None:
        block: Json = {"type": "text", "text": ""}
        if call is not None:
            call_id = call.id or new_id("toolu_")
            block = {"type": "tool_use", "id": call_id, "name": call.name, "input": {}}
        elif self.kind == "reasoning":
            block = {"type": "thinking", "thinking": "", "signature": ""}
        self.items.append(block)
        self._emit("content_block_start", content_block=dict(block))

    def extend_item(self, text: str) -> None:
        kind, key = _DELTAS[self.kind or "text"]
        self._emit("content_block_delta", delta={"type": kind, key: text})

    def close_item(self, text: str, *, cut: bool) -> None:
        block = self.items[-1]
        if self.kind == "text":
            block["text"] = text
        elif self.kind == "reasoning":
            # Nothing checks it, but clients drop unsigned thinking from the history.
            block |= {"thinking": text, "signature": new_id("")}
            delta = {"type": "signature_delta", "signature": block["signature"]}
            self._emit("content_block_delta", delta=delta)
        elif (arguments := parse_arguments(text)) is not None:
            block["input"] = arguments
            self._called = True
        else:
            self._broke_call = True
        self._emit("content_block_stop")

    def _emit(self, kind: str, **fields: Json) -> None:
        self.events.append({"type": kind, "index": len(self.items) - 1, **fields})

    def _message(self, content: list[Json]) -> Json:
        message = {
            "id": self.reply.id,
            "type": "message",
            "role": "assistant",
            "model": self.reply.model,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
            **self.reply.prompt_fields(),
        }
        return self.reply.with_warnings(message)

    def _stop(self) -> Json:
        if isinstance(self.last.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": self.last.stop_reason}
        # The SDK completes half an object by itself, and runs every call on `tool_use`.
        reason = "tool_use" if self._called and not self._broke_call else "end_turn"
        if self.last.finish_reason == "length":
            limit = self.reply.max_tokens  # A worker's context may be shorter than ours.
            at_limit = limit is not None and self.reply.usage.completion_tokens >= limit
            reason = "max_tokens" if at_limit else "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": None}

    def _totals(self) -> Json:
        usage = self._usage()
        # The SDK's stream helper drops a last event's unknown fields, but copies this object whole.
        usage["output_tokens_details"] |= self.sampled
        return {"usage": usage, **self.sampled}

    def _usage(self) -> Json:
        usage = self.reply.usage
        cached = usage.cached_tokens or 0
        return {
            "input_tokens": usage.prompt_tokens - cached,  # Anthropic counts the two apart.
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }


def write_anthropic_error(error: ServeError) -> Json:
    other = "invalid_request_error" if error.status < 500 else "api_error"
    cause: Json = {"type": ERROR_TYPES.get(error.status, other), "message": as_utf8(error.message)}
    if error.param == "thread":
        # The SDK's tool runner sends only each new turn, unless it is refused with this code.
        cause["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": cause}
