"""Writes OpenAI chat completions."""

from collections.abc import Sequence

from render_serve.dialects.logprobs import write_prompt_logprobs
from render_serve.dialects.streams import ChunkWriter, Progress
from render_serve.dialects.writing import (
    Reply,
    broken_calls_as_text,
    gather_message,
    new_id,
    write_usage,
)
from render_serve.protocol.conversation import Conversation, Json
from render_serve.protocol.engine import PositionLogprobs
from render_serve.protocol.reply import CallStart, ContentDelta, ReasoningDelta, ReplyEvent, Step


def write_message(events: Sequence[ReplyEvent]) -> Json:
    content, reasoning, calls = gather_message(events)
    message: Json = {"role": "assistant", "content": (content or None) if calls else content}
    if reasoning:  # Clients are split between the two names.
        message["reasoning"] = message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = [_call(*call) for call in calls]
    return message


def finish_reason(step: Step, called: bool) -> str | None:
    """A call that a limit or a stop string cut short is not reported as one to run."""
    complete = step.finish_reason == "stop" and not isinstance(step.stop_reason, str)
    return "tool_calls" if called and complete else step.finish_reason


class ChatWriter(ChunkWriter):
    def __init__(self, reply: Reply) -> None:
        head = {"id": reply.id, "object": "chat.completion.chunk", "created": reply.created}
        super().__init__(reply, {**head, "model": reply.model})
        self._options = reply.call.reply

    def body(self, steps: Sequence[Step]) -> Json:
        choices = []
        for step in steps:
            (step,) = broken_calls_as_text([step], self.reply, keep_cut=True)
            message = write_message([*self._echo(), *step.events])
            choices.append(self._choice(step, "message", message, "tool_calls" in message))
        body = {**self.head, "object": "chat.completion", "choices": choices}
        body["usage"] = write_usage(self.reply.usage)
        body |= self.reply.prompt_fields()
        if steps[0].prompt_logprobs is not None:
            self._add_prompt_logprobs(body, steps[0].prompt_logprobs)
        return body

    def write_step(self, step: Step) -> bytes:
        if self.progress:
            return super().write_step(step)
        # OpenAI's SDK needs choices to appear in order, and counts a new one's logprobs twice.
        openings = [Step(index, [], ()) for index in range(self.reply.call.n)]
        return b"".join(map(super().write_step, [*openings, step]))

    def chunk(self, step: Step, progress: Progress) -> Json | None:
        delta: Json = {}
        events = step.events
        if not progress.started:
            delta = {"role": "assistant", "content": ""}
            events = [*self._echo(), *events]
        for event in events:
            if isinstance(event, ContentDelta):
                delta["content"] = delta.get("content", "") + event.text
            elif isinstance(event, ReasoningDelta):
                text = delta.get("reasoning", "") + event.text
                delta["reasoning"] = delta["reasoning_content"] = text
            elif isinstance(event, CallStart):
                progress.called = True
                call = {"index": event.index, **_call(event.id, event.name, "")}
                delta.setdefault("tool_calls", []).append(call)
            elif "tool_calls" in delta:
                delta["tool_calls"][-1]["function"]["arguments"] += event.text
            else:
                delta["tool_calls"] = [
                    {"index": event.index, "function": {"arguments": event.text}}
                ]
        details = step.logprobs or step.prompt_logprobs or self._options.return_token_ids
        if not (delta or step.finish_reason or details):
            return None
        chunk = {**self.head, "choices": [self._choice(step, "delta", delta, progress.called)]}
        if step.index == 0 and not progress.started:
            chunk |= self.reply.prompt_fields()
        if step.index == 0 and step.prompt_logprobs is not None:
            self._add_prompt_logprobs(chunk, step.prompt_logprobs)
        return chunk

    def _choice(self, step: Step, key: str, message: Json, called: bool) -> Json:
        choice: Json = {"index": step.index, key: message, "logprobs": None, "finish_reason": None}
        if step.logprobs is not None:
            choice["logprobs"] = {"content": self.reply.names.chat(step.logprobs)}
        if step.finish_reason is not None:
            choice["finish_reason"] = finish_reason(step, called)
            choice["stop_reason"] = step.stop_reason
        if self._options.return_token_ids:
            choice["token_ids"] = step.token_ids
        return choice

    def _add_prompt_logprobs(
        self, body: Json, positions: Sequence[PositionLogprobs | None]
    ) -> None:
        body["prompt_logprobs"] = write_prompt_logprobs(positions, self.reply.names.name)

    def _echo(self) -> list[ReplyEvent]:
        """With `echo`, a reply starts with the assistant's message that it continues."""
        prompt = self.reply.call.prompts[0]
        if not self._options.echo or not isinstance(prompt, Conversation):
            return []
        role, content, *_ = prompt.messages[-1]
        if role != "assistant" or not content:
            return []
        parts = (content,) if isinstance(content, str) else content
        return [ContentDelta("\n".join(part for part in parts if isinstance(part, str)))]


def _call(call_id: str | None, name: str, arguments: str) -> Json:
    function = {"name": name, "arguments": arguments}
    return {"id": call_id or new_id("call_"), "type": "function", "function": function}
