"""Writes OpenAI completions."""

from collections.abc import Sequence

from render_serve.dialects.logprobs import write_prompt_logprobs
from render_serve.dialects.streams import ChunkWriter, Progress
from render_serve.dialects.writing import Reply, write_usage
from render_serve.protocol.conversation import Json
from render_serve.protocol.engine import PositionLogprobs
from render_serve.protocol.reply import ContentDelta, Step


class CompletionWriter(ChunkWriter):
    def __init__(self, reply: Reply) -> None:
        head = {"id": reply.id, "object": "text_completion", "created": reply.created}
        super().__init__(reply, {**head, "model": reply.model})
        self._options = reply.call.reply

    def body(self, steps: Sequence[Step]) -> Json:
        choices = [self._choice(step, Progress()) for step in steps]
        return {**self.head, "choices": choices, "usage": write_usage(self.reply.usage)}

    def chunk(self, step: Step, progress: Progress) -> Json | None:
        choice = self._choice(step, progress)
        shown = choice["text"] or choice["logprobs"] or self._options.return_token_ids
        if progress.started and not (shown or step.finish_reason):
            return None
        return {**self.head, "choices": [choice]}

    def _choice(self, step: Step, progress: Progress) -> Json:
        reply, options = self.reply, self._options
        text = "".join([event.text for event in step.events if isinstance(event, ContentDelta)])
        choice: Json = {"index": step.index, "text": text, "logprobs": None}
        choice["finish_reason"] = step.finish_reason
        if step.finish_reason is not None:
            choice["stop_reason"] = step.stop_reason
        if options.return_token_ids:
            choice["token_ids"] = step.token_ids
        ids = step.token_ids
        positions: Sequence[PositionLogprobs | None] | None = step.logprobs
        prompt = step.index // reply.call.n
        if not progress.started and prompt < len(reply.prompt_ids):
            if options.return_token_ids:
                choice["prompt_token_ids"] = reply.prompt_ids[prompt]
            if options.echo:
                choice["text"] = reply.prompt_texts[prompt] + text
                if step.prompt_logprobs is not None and "logprobs" in reply.call.sampling:
                    ids = [*reply.prompt_ids[prompt].tolist(), *ids]
                    positions = [*step.prompt_logprobs, *(positions or ())]
        if step.prompt_logprobs is not None:
            choice["prompt_logprobs"] = write_prompt_logprobs(
                step.prompt_logprobs, reply.names.name
            )
        if positions is not None:
            choice["logprobs"], progress.text_offset = reply.names.completion(
                ids, positions, progress.text_offset
            )
        return choice
