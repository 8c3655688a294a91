"""How one model writes its replies: what the routes need to know for the way back."""

from typing import get_args

from render_serve.protocol.conversation import Conversation, Notice
from render_serve.protocol.engine import StructuredOutputs
from render_serve.protocol.rendered import TokenIds
from render_serve.render.renderer import PromptRenderer
from render_serve.reply import constraints
from render_serve.reply.detection import OpeningFinder, choose_parsers
from render_serve.reply.detokenizer import Detokenizer, Marks, Vocabulary
from render_serve.reply.parsing import families
from render_serve.reply.parsing.arguments import ArgumentWriter
from render_serve.reply.parsing.events import ParserState
from render_serve.reply.parsing.parser import Parser, compile_table
from render_serve.reply.parsing.reply_table import Calls, reply_table
from render_serve.reply.reader import ReadOptions, ReplyReader, StopFilter, damaged, load_state

_NO_PARSER = Notice(
    "no_tool_call_parser",
    "This model's format for tool calls is not known, so they may come back as content: "
    "start the server with --tool-call-parser.",
    "tools",
)
_NOT_STRICT = Notice(
    "strict_not_enforced",
    "A strict tool's schema is enforced only if tool_choice forces a call or a format is set.",
    "tools",
)


class ReplyFormat:
    """Built once for a renderer."""

    def __init__(self, renderer: PromptRenderer) -> None:
        self._vocabulary = vocabulary = Vocabulary(renderer.tokenizer)
        self._choice = choice = choose_parsers(renderer)
        self.tool_call_parser, self.reasoning_parser = choice.calls, choice.reasoning
        calls = families.CALL_FORMATS.get(choice.calls or "")
        if choice.taught_hermes:
            calls = families.with_hermes(calls)
        self._calls_off = renderer.options.tool_call_parser == "none"
        self._reasoning = families.REASONING_FORMATS.get(choice.reasoning or "")
        stop_tokens = calls.stop_tokens if calls else ()
        if self._reasoning is families.HARMONY_REASONING:
            stop_tokens = families.HARMONY_CALLS.stop_tokens
        # What ends a turn, beyond the model's EOS.
        self.stop_token_ids: tuple[int, ...] = tuple(
            vocabulary.added_ids[token] for token in stop_tokens if token in vocabulary.added_ids
        )
        tables = {kind: reply_table(self._reasoning, calls, kind) for kind in get_args(Calls)}
        markers = {marker for state in tables["named"].values() for marker in state.edges}
        self._marks = Marks(vocabulary, markers)
        self._machines = {kind: compile_table(tables[kind], self._marks.apply) for kind in tables}
        self._openings = OpeningFinder(vocabulary, self._reasoning)

    def reader(
        self, prompt_ids: TokenIds, options: ReadOptions, state: str | None = None
    ) -> ReplyReader:
        """A reader for what follows `prompt_ids`, or one that goes on from a saved `state`.

        Raises `RenderError` for a state that is damaged or was saved under other options.
        """
        tools = self._callable_tools(options)
        calls: Calls = "named" if options.tool_choice.mode == "named" else "any"
        calls = calls if tools else "none"
        parses = options.parse and (bool(tools) or self._reasoning is not None)
        layout = f"{self.reasoning_parser} {self.tool_call_parser} {calls}" if parses else ""
        machine, marks = self._machines[calls], self._marks

        earlier = None if state is None else load_state(state, marks.hidden if parses else {})
        if earlier is not None:
            memory = earlier.memory
            fits = memory.state in machine if memory else True
            if earlier.layout != layout or parses != (memory is not None) or not fits:
                raise damaged("it belongs to another model or request")
        else:
            memory = self._first_memory(prompt_ids, options) if parses else None

        skip = options.skip_special_tokens
        parser = None
        if memory is not None:
            writer = ArgumentWriter(
                memory, tools, marks.hidden if skip else marks.shown, marks.shown
            )
            parser = Parser(machine, writer)
        stops = [stop for stop in options.stop if stop]
        if parses:
            stops += {marks.apply(stop) for stop in stops}.difference(stops)
        stop_filter = StopFilter(stops, options.include_stop_str_in_output) if stops else None
        detokenizer = Detokenizer(self._vocabulary, skip, marks.by_id if parses else {})
        reader = ReplyReader(detokenizer, stop_filter, options.min_tokens, parser, marks, layout)
        if earlier is None:
            detokenizer.follow(prompt_ids[-3:].tolist())
        else:
            reader.restore(earlier)
        return reader

    def _first_memory(self, prompt_ids: TokenIds, options: ReadOptions) -> ParserState:
        opening = self._openings.find(prompt_ids)
        if opening == "content" and options.tool_choice.mode in ("required", "named"):
            opening = "answer"  # The constraint's list of calls starts here.
        memory = ParserState(
            opening, "reasoning" if opening in ("thinking", "reasoning") else "content"
        )
        if opening in ("thinking", "answer"):
            memory.content.cut()
            memory.reasoning.cut()
        return memory

    def _callable_tools(self, options: ReadOptions) -> dict[str, object]:
        choice = options.tool_choice
        if choice.mode == "none" or (choice.mode == "auto" and self._calls_off):
            return {}
        functions = map(constraints.function_of, options.tools)
        return {
            name: function.get("parameters")
            for function in functions
            if isinstance(name := function.get("name"), str)
            and name.strip()
            and (choice.mode != "named" or name == choice.name)
        }

    def reasoning_ended(self, prompt_ids: TokenIds) -> bool | None:
        """Whether the prompt has closed the reasoning. None without a reasoning parser."""
        if self._reasoning is None:
            return None
        return self._openings.find(prompt_ids) in ("answer", "content")

    def constraint(
        self,
        conversation: Conversation,
        prompt_ids: TokenIds,
        parallel_calls: bool = True,
        notices: list[Notice] | None = None,
    ) -> StructuredOutputs | None:
        """What enforces `tool_choice` and `response_format`. Raises `RenderError` if none can.

        What it leaves unenforced is added to `notices`.
        """
        loosened: set[str] = set()
        schema = constraints.answer_schema(conversation, parallel_calls, loosened)
        if loosened and notices is not None:
            why = f"Not enforced in the tools' schemas: {', '.join(sorted(loosened))}."
            notices.append(Notice("tool_schema_loosened", why, "tools"))
        if schema is None:
            return None
        return self.after_reasoning(constraints.of_schema(schema), prompt_ids)

    def after_reasoning(self, answer: StructuredOutputs, prompt_ids: TokenIds) -> StructuredOutputs:
        """A constraint that binds the answer alone."""
        opening = self._openings.find(prompt_ids)
        if opening == "start" and not self._choice.expects_reasoning:
            opening = "answer"
        tokens = self._vocabulary.added_ids
        return constraints.after_reasoning(answer, self._reasoning, opening, tokens)

    def warnings(self, conversation: Conversation) -> tuple[Notice, ...]:
        """What to tell a caller who asks for a reply to `conversation`."""
        free_to_call = conversation.tools and conversation.tool_choice.mode == "auto"
        unknown = self.tool_call_parser is None and not self._calls_off
        notices = (_NO_PARSER,) if free_to_call and unknown else ()
        functions = map(constraints.function_of, conversation.tools)
        unconstrained = free_to_call and conversation.response_format is None
        if unconstrained and any(function.get("strict") for function in functions):
            return (*notices, _NOT_STRICT)
        return notices

    def token_bytes(self, token_id: int) -> bytes:
        """What one token stands for, as logprobs report it."""
        return self._vocabulary.inner_piece(token_id)
