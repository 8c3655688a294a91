"""Writes the replies of vLLM's `/inference/v1/generate`."""

from collections.abc import Sequence

from render_serve.protocol.conversation import Json
from render_serve.protocol.reply import Step
from render_serve.render.dialects.logprobs import write_prompt_logprobs, write_token_logprobs
from render_serve.render.dialects.writers.base import Reply, gather_message, write_usage
from render_serve.render.dialects.writers.broken_calls import broken_calls_as_text
from render_serve.render.dialects.writers.chat import finish_reason, write_message
from render_serve.render.dialects.writers.chunks import ChunkWriter, Progress


class GenerateWriter(ChunkWriter):
    def __init__(self, reply: Reply, output_mode: str = "tokens") -> None:
        super().__init__(reply, {"request_id": reply.id, "output_mode": output_mode})
        self._mode = output_mode
        self._cached_tokens: int | None = None

    def body(self, steps: Sequence[Step]) -> Json:
        reply = self.reply
        steps = [broken_calls_as_text([step], reply, keep_cut=True)[0] for step in steps]
        body = {
            **self.head,
            "model": reply.model,
            "created": reply.created,
            "choices": [self._choice(step) for step in steps],
            "usage": write_usage(reply.usage),
        }
        return self._with_prompt(body, steps[0])

    def chunk(self, step: Step, progress: Progress) -> Json:
        chunk = {**self.head, "choices": [self._choice(step)]}
        usage = self.reply.usage
        # A router wants the cache hit now: a stop string may end the stream before its usage.
        if usage.cached_tokens != self._cached_tokens and self.reply.call.reply.include_usage:
            self._cached_tokens = usage.cached_tokens
            chunk["usage"] = write_usage(usage)
        if not progress.started and step.index == 0:
            return self._with_prompt(chunk, step)
        return chunk

    def _choice(self, step: Step) -> Json:
        choice: Json = {
            "index": step.index,
            "token_ids": step.token_ids,
            "logprobs": None,
            "finish_reason": step.finish_reason,
            "stop_reason": step.stop_reason,
        }
        if self._mode == "text":
            choice["text"] = gather_message(step.events).content
        elif self._mode == "derender":
            choice["message"] = write_message(step.events)
            choice["finish_reason"] = finish_reason(step, "tool_calls" in choice["message"])
        if step.logprobs is not None:
            choice["logprobs"] = (
                write_token_logprobs(step.logprobs)
                if self._mode == "tokens"
                else {"content": self.reply.names.chat(step.logprobs)}
            )
        return choice

    def _with_prompt(self, body: Json, step: Step) -> Json:
        if self.reply.call.reply.return_token_ids:
            body["prompt_token_ids"] = self.reply.prompt_ids[0]
        if step.prompt_logprobs is not None:
            body["prompt_logprobs"] = write_prompt_logprobs(step.prompt_logprobs)
        return body
