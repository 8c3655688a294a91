"""vLLM's derender: a token engine's reply, or one chunk of it, as an OpenAI reply or chunk."""

import dataclasses
import functools
from collections.abc import Sequence

import msgspec
import numpy as np

from render_serve.dialects.chat.reader import read_chat_fields
from render_serve.dialects.chat.writer import ChatWriter
from render_serve.dialects.completions.reader import read_completion_fields
from render_serve.dialects.completions.writer import CompletionWriter
from render_serve.dialects.fields import (
    Fields,
    Rules,
    check_count,
    check_vocabulary,
    id_list,
    whole_number,
)
from render_serve.dialects.logprobs import TokenNames, read_prompt_logprobs
from render_serve.dialects.sampling import read_stop
from render_serve.dialects.streams import ChunkWriter, Progress
from render_serve.dialects.tokens.reader import read_cached_tokens, read_choice_delta
from render_serve.dialects.writing import Reply, new_id, write_usage
from render_serve.pipeline.body import Body
from render_serve.pipeline.model import ServedModel
from render_serve.pipeline.prepare import PrepareOptions, prepare_call, rules_for
from render_serve.pipeline.sequences import read_options
from render_serve.protocol.call import Call
from render_serve.protocol.conversation import Completion, Conversation, Json, Notice, Prompt
from render_serve.protocol.engine import PositionLogprobs
from render_serve.protocol.errors import refuse
from render_serve.protocol.rendered import TokenIds
from render_serve.protocol.reply import Step, Usage
from render_serve.render import budget
from render_serve.reply.reader import ReplyReader
from render_serve.reply.sequence import SequenceReader

_NO_IDS: TokenIds = np.empty(0, np.uint32)
_NO_REQUEST = Notice(
    "no_chat_request",
    "without chat_request no tools are known, so calls come back as content",
    "chat_request",
)
_NO_ECHO = Notice("echo_ignored", "derender returns the generated text alone", "echo")


class Derender:
    """One request. All that a stream must remember travels in `stream_state`."""

    def __init__(self, model: ServedModel, json: Json, limits: Rules, *, chat: bool) -> None:
        self._body = body = Fields(json)
        replies, rules = model.replies, rules_for(model, limits)
        self._model, self._replies, self._rules, self._chat = model, replies, rules, chat
        self._stream = body.flag("stream")
        self._key = "chat_request" if chat else "completion_request"
        self._has_request = json.get(self._key) is not None
        if self._has_request:
            read = read_chat_fields if chat else read_completion_fields
            self._call = read(body.child(self._key), rules)
        else:
            bare: Prompt = Conversation(messages=()) if chat else Completion(prompt="")
            self._call = Call(prompts=[bare])
        self._warnings: list[Notice] = []
        if isinstance(prompt := self._call.prompts[0], Conversation):
            self._warnings += replies.warnings(prompt)
            if not self._has_request and replies.tool_call_parser:
                self._warnings.append(_NO_REQUEST)
        if self._call.reply.echo:
            self._warnings.append(_NO_ECHO)
        self._call.reply = self._call.reply._replace(
            echo=False,
            prompt_only=False,
            return_assistant_tokens_mask=False,  # The render route has returned it.
        )
        self._own_stops = frozenset(self._call.sampling.get("stop_token_ids", ()))
        self._names = TokenNames(replies.token_bytes, self._call.reply.tokens_as_ids)
        self._call.n = 1  # Each choice is given its own prompt, however many share one.

    def run(self) -> tuple[Json, Reply]:
        body = self._body
        if self._stream:
            sources = [Fields(body.json.get("generate_chunk"), "generate_chunk")]
        elif self._chat:
            sources = [Fields(body.json.get("generate_response"), "generate_response")]
        elif not (sources := body.children("generate_responses")):
            refuse("generate_responses", "must be an array that is not empty")
        for source in sources:
            source.one_of("output_mode", ("tokens",))
            source.required("choices", list)  # An engine's error event must not pass for a chunk.
        reply = Reply(
            id=sources[0].optional("request_id", str) or new_id("derender-"),
            model=body.optional("model", str) or self._model.names[0],
            call=self._call,
            names=self._names,
            warnings=self._warnings,
        )
        writer = ChatWriter(reply) if self._chat else CompletionWriter(reply)
        written = self._chunk(sources[0], writer) if self._stream else self._whole(sources, writer)
        return written, reply

    def _whole(self, sources: Sequence[Fields], writer: ChunkWriter) -> Json:
        usage = writer.reply.usage
        steps: list[Step] = []
        prompts: list[TokenIds] = []  # One for each choice.
        for i, source in enumerate(sources):
            ids = self._prompt_ids(source, i, len(sources))
            usage.prompt_tokens += self._prompt_tokens(source, i, len(sources)) or len(ids)
            if (cached := read_cached_tokens(source)) is not None:
                usage.cached_tokens = (usage.cached_tokens or 0) + cached
            choices = source.children("choices")
            if not choices:
                refuse(source.param("choices"), "must be an array that is not empty")
            total = len(steps) + len(choices)
            check_count(source.param("choices"), total, self._rules.max_n, "--max-n")
            prompt_logprobs = read_prompt_logprobs(source, None)
            for position in filter(None, prompt_logprobs or ()):
                self._check_ids([entry.token_id for entry in position.top], source.path)
            for choice in choices:
                index = choice.integer("index", 0) if self._chat else None
                reader = self._reader(choice, ids, None)
                step = self._step(choice, len(steps) if index is None else index, reader, usage)
                self._pay_for_prompt(choice, ids, prompt_logprobs)
                step.prompt_logprobs = prompt_logprobs
                steps.append(step)
                prompts.append(ids)
        writer.reply.prompt_ids = prompts if all(map(len, prompts)) else ()
        body = writer.whole([[step] for step in steps])
        if (transfer := sources[0].optional("kv_transfer_params", dict)) and len(sources) == 1:
            body["kv_transfer_params"] = transfer
        return body

    def _chunk(self, source: Fields, writer: ChunkWriter) -> Json:
        state = self._body.child("stream_state")
        created = state.integer("created", 0, 2**40)
        writer.head["created"] = created or writer.reply.created
        known = state.child("choices")
        saved = dict(known.json)
        chunk = {**writer.head, "choices": []}
        choices = source.children("choices")
        check_count(source.param("choices"), len(choices), self._rules.max_n, "--max-n")
        prompt_ids = functools.cache(lambda: self._prompt_ids(source, 0, 1))
        for choice in choices:
            index = choice.integer("index", 0, self._rules.max_n - 1) or 0
            mine = Fields(saved, known.path).child(str(index))
            if mine.flag("finished"):
                continue  # A stop string ended it here, before the engine knew.
            progress = Progress(
                mine.flag("started"), mine.flag("called"), mine.integer("text_offset", 0) or 0
            )
            reader_state = mine.required("reader", str) if mine.json else None
            ids = _NO_IDS if mine.json else prompt_ids()
            writer.reply.prompt_ids = [ids] * (index + 1) if len(ids) else ()
            self._pay_for_prompt(choice, ids, None)
            reader = self._reader(choice, ids, reader_state)
            step = self._step(choice, index, reader, Usage())
            if step.warnings:
                writer.reply.note(step)
            if (written := writer.chunk(step, progress)) is not None:
                chunk |= written | {"choices": chunk["choices"] + written["choices"]}
            else:
                empty: Json = {"delta": {}} if self._chat else {"text": ""}
                chunk["choices"].append({"index": index, **empty, "finish_reason": None})
            progress.started = True
            saved[str(index)] = (
                {"finished": True}
                if step.finish_reason
                else {"reader": reader.save(), **msgspec.to_builtins(progress)}
            )
        if source.json.get("usage") is not None:
            generated = source.child("usage").integer("completion_tokens", 0) or 0
            prompt = self._prompt_tokens(source, 0, 1)
            chunk["usage"] = write_usage(Usage(prompt, generated, read_cached_tokens(source)))
        if created is not None:  # The first chunk had the request's own.
            writer.reply.warnings = ()
        writer.reply.with_warnings(chunk)
        return {"chunk": chunk, "stream_state": {"created": chunk["created"], "choices": saved}}

    def _pay_for_prompt(
        self, choice: Fields, ids: TokenIds, logprobs: Sequence[PositionLogprobs | None] | None
    ) -> None:
        size = self._names.cost(Step(0, [], (), prompt_logprobs=logprobs))
        if self._call.reply.return_token_ids:
            size += len(ids) * budget.TOKEN_BYTES
        budget.spend(size, "the prompt, repeated for each choice", choice.path)

    def _reader(self, choice: Fields, ids: TokenIds, state: str | None) -> ReplyReader:
        options = read_options(self._call, self._call.prompts[0])
        if not self._stream and isinstance(choice.json.get("stop_reason"), str):
            # The engine met a stop string, which its tokens still hold.
            stop = (*options.stop, *read_stop(choice, "stop_reason"))
            options = dataclasses.replace(options, stop=stop, stops_in_reasoning=True)
        return self._replies.reader(ids, options, state)

    def _step(self, choice: Fields, index: int, reader: ReplyReader, usage: Usage) -> Step:
        delta = read_choice_delta(choice, self._call.sampling.get("logprobs"))
        self._check_ids(list(delta.token_ids), choice.param("token_ids"))
        for chosen, top in delta.logprobs or ():
            self._check_ids([entry.token_id for entry in (chosen, *top)], choice.param("logprobs"))
        size = self._names.cost(Step(index, [], delta.token_ids, delta.logprobs))
        budget.spend(size, "the text of the token IDs", choice.param("token_ids"))
        if not self._stream and delta.finish_reason is None:
            delta = delta._replace(finish_reason="stop")
        # Not every engine includes the token that stopped it, so "stop" alone proves nothing.
        ends = (
            *self._model.renderer.eos_token_ids,
            *self._replies.stop_token_ids,
            delta.stop_reason,
        )
        last = delta.token_ids[-1] if delta.token_ids else -1
        stopped = delta.finish_reason == "stop" and (last in ends or last in self._own_stops)
        if stopped:
            delta = delta._replace(stop_reason=last)
        sequence = SequenceReader(index, reader, self._call.reply, usage, self._own_stops)
        return sequence.read(delta, stopped=stopped)

    def _check_ids(self, ids: list[int], param: str) -> None:
        check_vocabulary(ids, self._model.renderer.id_limit, param)

    def _for_prompt(self, key: str, i: int, count: int) -> tuple[object, str]:
        """A whole completions request has a list of these, with one for each prompt."""
        value = self._body.json.get(key)
        if value is None or self._chat or self._stream:
            return value, key
        if not isinstance(value, list) or len(value) != count:
            refuse(key, "must be an array as long as generate_responses")
        return value[i], f"{key}[{i}]"

    def _prompt_tokens(self, source: Fields, i: int, count: int) -> int:
        value, param = self._for_prompt("prompt_tokens", i, count)
        if value is None:
            return source.child("usage").integer("prompt_tokens", 0) or 0
        return whole_number(value, param, 0, 2**40)

    def _prompt_ids(self, source: Fields, i: int, count: int) -> TokenIds:
        value, param = self._for_prompt("prompt_token_ids", i, count)
        if value is None:
            value, param = source.json.get("prompt_token_ids"), source.param("prompt_token_ids")
        if value is not None:
            self._check_ids(ids := id_list(value, param), param)
            return np.array(ids, np.uint32)
        if self._chat and self._has_request and self._replies.reasoning_parser:
            # Only the prompt shows whether the output starts inside the reasoning.
            body, options = Body(b"", self._body.json), PrepareOptions("count", omit_media=True)
            return prepare_call(self._model, body, self._call, options).rendered[0].ids
        return _NO_IDS
