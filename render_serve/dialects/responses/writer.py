"""Writes OpenAI responses."""

import itertools
from collections.abc import Iterator
from typing import Any

import msgspec

from render_serve.dialects.fields import Fields
from render_serve.dialects.responses.tools import (
    CUSTOM_ARGUMENT,
    SEARCH_CALL,
    SEARCH_TOOL,
    ToolOrigin,
    flatten_tools,
)
from render_serve.dialects.streams import SLOT, ItemWriter, Mould
from render_serve.dialects.writing import Reply, new_id, parse_arguments
from render_serve.protocol.conversation import Json
from render_serve.protocol.engine import PositionLogprobs
from render_serve.protocol.reply import CallStart, ContentDelta, Step
from render_serve.render import budget

# The request's fields that a response repeats, and their defaults.
_ECHOED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "reasoning": None,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
    "truncation": "disabled",
}
_ECHO_COPIES = 8  # A stream opens with two, which are copied on their way to the socket.


class ResponsesWriter(ItemWriter):
    needs_item = True

    def __init__(self, reply: Reply) -> None:
        super().__init__(reply)
        self._origins = flatten_tools(Fields(reply.request)).origins
        echoed = msgspec.json.encode([reply.request.get(key) for key in _ECHOED])
        budget.spend(len(echoed) * _ECHO_COPIES, "the fields that a response repeats")
        self._numbers: Iterator[int | str] = itertools.count()
        self._unshown: list[PositionLogprobs] = []  # Of tokens whose text is still held back.
        self._logprobs: list[Json] = []

    def open(self) -> bytes:
        response = self._response("in_progress")
        self._emit("response.created", response=response | self.reply.prompt_fields())
        self._emit("response.in_progress", response=response)
        return self.flush()

    def close(self) -> bytes:
        response = self.body()
        self._emit(f"response.{response['status']}", response=response)
        return self.flush()

    def fail(self, error: Json) -> bytes:
        cause = error["error"]
        if not isinstance(code := cause["code"], str):
            code = "rate_limit_exceeded" if code == 429 else "server_error"
        # The SDK raises on `error`; Codex waits for `response.failed`.
        self._emit("error", code=code, message=cause["message"], param=cause["param"], error=cause)
        failure = {"code": code, "message": cause["message"]}
        self._emit("response.failed", response=self._response("failed") | {"error": failure})
        return self.flush()

    def body(self) -> Json:
        if self.last.finish_reason == "stop":
            return self._response("completed")
        details = {"reason": "max_output_tokens"}
        return self._response("incomplete") | {"incomplete_details": details}

    def read(self, step: Step) -> None:
        self._unshown += step.logprobs or ()
        super().read(step)
        if step.events and not isinstance(step.events[-1], ContentDelta):
            self._unshown = []

    def open_item(self, call: CallStart | None) -> None:
        if call is not None:
            item = self._call_item(call)
        elif self.kind == "text":
            item = {"type": "message", "id": new_id("msg_"), "role": "assistant", "content": []}
        else:
            item = {"type": "reasoning", "id": new_id("rs_"), "summary": [], "content": []}
        item["status"] = "in_progress"
        self.items.append(item)
        self._emit("response.output_item.added", output_index=len(self.items) - 1, item=dict(item))
        if call is None:
            self._logprobs = []
            self._emit_in_item("response.content_part.added", content_index=0, part=self._part(""))

    def extend_item(self, text: str) -> None:
        if self.kind == "text":
            logprobs = self._show_logprobs(text) if self._unshown else []
            self._emit_in_item(
                "response.output_text.delta", content_index=0, delta=text, logprobs=logprobs
            )
        elif self.kind == "reasoning":
            self._emit_in_item("response.reasoning_text.delta", content_index=0, delta=text)
        elif self.items[-1]["type"] == "function_call":
            self._emit_in_item("response.function_call_arguments.delta", delta=text)

    def make_mould(self) -> Mould:
        numbers, self._numbers = self._numbers, itertools.repeat(SLOT)
        mould, self._numbers = super().make_mould(), numbers
        return mould

    def cast(self, mould: Mould, text: bytes) -> bytes:
        if len(mould) == 1:  # A custom tool's input, or a search, is shown only once it is whole.
            return b""
        return b"%b%a%b%b%b" % (mould[0], next(self._numbers), mould[1], text, mould[2])

    def close_item(self, text: str, *, cut: bool) -> None:
        item = self.items[-1]
        cut |= self.kind == "call" and parse_arguments(text) is None
        item["status"] = "incomplete" if cut else "completed"
        if item["type"] == "function_call":
            item["arguments"] = text
            done = "response.function_call_arguments.done"
            self._emit_in_item(done, name=item["name"], arguments=text)
        elif item["type"] == SEARCH_CALL:
            item["arguments"] = text if (arguments := parse_arguments(text)) is None else arguments
        elif item["type"] == "custom_tool_call":
            value = (parse_arguments(text) or {}).get(CUSTOM_ARGUMENT)
            item["input"] = value if isinstance(value, str) else text
            self._emit_in_item("response.custom_tool_call_input.delta", delta=item["input"])
            self._emit_in_item("response.custom_tool_call_input.done", input=item["input"])
        else:
            part = self._part(text)
            item["content"] = [part]
            extra = {"logprobs": self._logprobs} if self.kind == "text" else {}
            self._emit_in_item(f"response.{part['type']}.done", content_index=0, text=text, **extra)
            self._emit_in_item("response.content_part.done", content_index=0, part=part)
        self._emit("response.output_item.done", output_index=len(self.items) - 1, item=item)

    def _show_logprobs(self, text: str) -> list[Json]:
        entries, self._unshown = self.reply.names.chat(self._unshown), []
        if not self._logprobs:  # Markers, such as the one that ended the reasoning, are no text.
            start = b"".join(bytes(entry["bytes"]) for entry in entries).rfind(text.encode())
            ends = itertools.accumulate(len(entry["bytes"]) for entry in entries)
            entries = [entry for entry, end in zip(entries, ends, strict=True) if end > start]
        self._logprobs += entries
        return entries

    def _call_item(self, call: CallStart) -> Json:
        name, namespace, kind = self._origins.get(call.name) or ToolOrigin(call.name)
        call_id = call.id or new_id("call_")
        if kind == SEARCH_TOOL:
            search: Json = {"type": SEARCH_CALL, "id": new_id("tsc_"), "call_id": call_id}
            return search | {"execution": "client", "arguments": {}}
        item: Json = {"type": "function_call", "id": new_id("fc_"), "arguments": ""}
        if kind == "custom":
            item = {"type": "custom_tool_call", "id": new_id("ctc_"), "input": ""}
        item |= {"call_id": call_id, "name": name}
        return item | {"namespace": namespace} if namespace else item

    def _part(self, text: str) -> Json:
        if self.kind == "reasoning":
            return {"type": "reasoning_text", "text": text}
        logprobs = list(self._logprobs)
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}

    def _emit(self, kind: str, **fields: Any) -> None:
        self.events.append({"type": kind, "sequence_number": next(self._numbers), **fields})

    def _emit_in_item(self, kind: str, **fields: Any) -> None:
        self._emit(kind, item_id=self.items[-1]["id"], output_index=len(self.items) - 1, **fields)

    def _response(self, status: str) -> Json:
        reply, usage = self.reply, self.reply.usage
        response = {
            "id": reply.id,
            "object": "response",
            "created_at": reply.created,
            "model": reply.model,
            "status": status,
            "output": list(self.items),
            "error": None,
            "incomplete_details": None,
            "store": False,
            "usage": None,
        }
        for key, default in _ECHOED.items():
            response[key] = default if (sent := reply.request.get(key)) is None else sent
        if status != "in_progress":
            response |= reply.prompt_fields() | self.sampled
            cache = {"cached_tokens": usage.cached_tokens or 0, "cache_write_tokens": 0}
            response["usage"] = {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": cache,
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            }
        return reply.with_warnings(response)
