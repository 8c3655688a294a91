"""Makes a reader for each sequence, from parsers that are compiled once for the model."""

from typing import get_args

from render_serve.protocol.rendered import TokenIds
from render_serve.reply import constraints
from render_serve.reply.detokenizer import Detokenizer, Marks, Vocabulary
from render_serve.reply.openings import OpeningFinder
from render_serve.reply.parsers import Parsers
from render_serve.reply.parsing import families
from render_serve.reply.parsing.arguments import ArgumentWriter
from render_serve.reply.parsing.events import ParserState
from render_serve.reply.parsing.parser import Parser, compile_table
from render_serve.reply.parsing.reply_table import Calls, reply_table
from render_serve.reply.reader import ReadOptions, ReplyReader, StopFilter, damaged, load_state


class Readers:
    def __init__(self, vocabulary: Vocabulary, parsers: Parsers, calls_off: bool) -> None:
        self._vocabulary, self._calls_off = vocabulary, calls_off
        self._names = f"{parsers.reasoning} {parsers.calls}"
        self._reasoning, calls = parsers.reasoning_format, parsers.call_format
        if parsers.taught_hermes:
            calls = families.with_hermes(calls)
        tables = {kind: reply_table(self._reasoning, calls, kind) for kind in get_args(Calls)}
        markers = {marker for state in tables["named"].values() for marker in state.edges}
        self._marks = Marks(vocabulary, markers)
        self._machines = {kind: compile_table(tables[kind], self._marks.apply) for kind in tables}
        self._always_parses = bool(self._reasoning or (calls and calls.syntax.in_prompt))
        self.openings = OpeningFinder(vocabulary, self._reasoning)

    def reader(
        self, prompt_ids: TokenIds, options: ReadOptions, state: str | None = None
    ) -> ReplyReader:
        """A reader for what follows `prompt_ids`, or one that goes on from a saved `state`.

        Raises `RenderError` for a state that is damaged or was saved under other options.
        """
        tools = self._callable_tools(options)
        calls: Calls = "named" if options.tool_choice.mode == "named" else "any"
        calls = calls if tools else "none"
        parses = options.parse and (bool(tools) or self._always_parses)
        layout = f"{self._names} {calls}" if parses else ""
        machine, marks = self._machines[calls], self._marks

        earlier = None if state is None else load_state(state, marks.hidden if parses else {})
        if earlier is not None:
            memory = earlier.memory
            needed = {memory.state, *["after"] * (memory.doubt != "none")} if memory else set()
            fits = needed <= machine.table.keys()
            if earlier.layout != layout or parses != (memory is not None) or not fits:
                raise damaged("it belongs to another model or request")
        else:
            memory = self._first_memory(prompt_ids, options) if parses else None

        skip = options.skip_special_tokens
        parser = None
        if memory is not None:
            in_prose = marks.hidden if skip else marks.shown
            writer = ArgumentWriter(memory, tools, in_prose, marks.shown, calls == "any")
            parser = Parser(machine, writer)
        stops = [stop for stop in options.stop if stop]
        # A caller who names the end of the reasoning as a stop means to stop there.
        close = self._reasoning.close.strip() if self._reasoning else None
        waits = parses and close is not None and not any(close in stop for stop in stops)
        if parses:
            stops += {marks.apply(stop) for stop in stops}.difference(stops)
        stop_filter = StopFilter(stops, options.include_stop_str_in_output) if stops else None
        detokenizer = Detokenizer(self._vocabulary, skip, marks.by_id if parses else {})
        waits = waits and not options.stops_in_reasoning
        reader = ReplyReader(
            detokenizer, stop_filter, options.min_tokens, parser, marks, layout, waits
        )
        if earlier is None:
            detokenizer.follow(prompt_ids[-3:].tolist())
        else:
            reader.restore(earlier)
        return reader

    def _first_memory(self, prompt_ids: TokenIds, options: ReadOptions) -> ParserState:
        opening = self.openings.find(prompt_ids)
        if opening == "content" and options.tool_choice.mode in ("required", "named"):
            opening = "answer"  # The constraint's list of calls starts here.
        memory = ParserState(
            opening, "reasoning" if opening in ("thinking", "reasoning") else "content"
        )
        if opening in ("thinking", "answer"):
            memory.content.cut()
            memory.reasoning.cut()
        if memory.home == "reasoning":
            memory.thought = []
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
