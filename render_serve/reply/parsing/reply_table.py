"""Joins a reasoning format and a call format into the table for a whole reply.

Every table has these states, and a reply begins in one of them:

    start       the model may yet open its reasoning
    thinking    it has just been opened
    reasoning   within it
    answer      it is over, or there is none
    content     within the answer
"""

import re
from typing import Literal, TypeAlias

from render_serve.reply.parsing.argument_syntax import json_arguments
from render_serve.reply.parsing.arguments import ArgumentWriter as W
from render_serve.reply.parsing.call_objects import Keys
from render_serve.reply.parsing.call_table import CallTable, call_list
from render_serve.reply.parsing.families import MESSAGE_CALLS, CallFormat
from render_serve.reply.parsing.frames import Frame
from render_serve.reply.parsing.lookahead import ENDINGS, Ahead, any_of
from render_serve.reply.parsing.messages import MESSAGE_TABLES
from render_serve.reply.parsing.parser import Edge, Guard, State, Table, go
from render_serve.reply.parsing.syntax import ReasoningFormat, is_tag
from render_serve.reply.parsing.value_ends import Surroundings, followed_by

Opening: TypeAlias = Literal["start", "thinking", "reasoning", "answer", "content"]
# Which calls a request allows: none, any of its tools, or one that it names.
Calls: TypeAlias = Literal["none", "any", "named"]

_LABEL = re.compile(r"(?<=>)\w+$")


def _is_apart(writer: W, _: Ahead) -> bool:
    return writer.memory.content.place() == "apart"


def _is_markup(writer: W, ahead: Ahead) -> bool:
    """Within an answer, a tag may be spoken of. A special token that is would not be seen."""
    content = writer.memory.content
    if ahead.is_token:
        return content.place() != "code"
    return content.place() in ("apart", "joined") and not content.quotes_markup


def _opens_aside(writer: W, ahead: Ahead) -> bool:
    return _is_markup(writer, ahead) and not ahead.begins_sentence()


def _is_repeated(writer: W, _: Ahead) -> bool:
    return writer.memory.reasoning.leading is not None


def _ends_reasoning(writer: W, ahead: Ahead) -> bool:
    return not (writer.memory.reasoning.opens_span() and ahead.has("`"))


def _ends_answer(ends: list[str]) -> Guard:
    """An answer in JSON, or with a fence left open, looks like code to its end."""
    last = rf"(?:\s*{any_of(ends)})*+\s*[{ENDINGS}]"
    return lambda writer, ahead: writer.memory.content.place() != "code" or ahead.has(last)


def _follows_call(writer: W, ahead: Ahead) -> bool:
    return writer.memory.calls > 0 and _is_markup(writer, ahead)


def reply_table(
    reasoning: ReasoningFormat | None, call_format: CallFormat | None, calls: Calls
) -> Table:
    if reasoning in MESSAGE_CALLS:
        call_format = MESSAGE_CALLS[reasoning]
    messages = call_format.messages if call_format else ""
    table: Table = {"debris": State(W.content, {}, "content")}
    first: dict[str, Edge] = {}  # The markers that count at the start of the answer.
    in_content: dict[str, Edge] = {}
    in_reasoning: dict[str, Edge] = {}
    unopened = None
    if call_format is not None and calls != "none" and not messages:
        own = CallTable(call_format)
        table, first, unopened = own.table, own.first, own.unopened
        stray = go("content", W.drop).when(_follows_call)
        in_content |= dict.fromkeys(table["debris"].edges, stray)
        in_content |= {marker: edge.when(_is_apart) for marker, edge in own.unmarked.items()}
        in_content |= own.marked
        in_reasoning = {marker: edge for marker, edge in own.marked.items() if is_tag(marker)}
    if calls != "none":
        table |= call_list()
        is_list = followed_by(r"\s*\{" + Keys().first)
        first["["] = go("list", W.open_bare).when(is_list, first.get("["))
    if calls == "named":
        # Under vLLM's constraint for a named tool, the model writes the arguments alone.
        table |= json_arguments("only", go("content", W.end_call), {}, Surroundings())
        alone = go("only", W.only_tool, W.open_arguments)
        is_bare = call_format is not None and Frame(call_format.syntax).first == "{"
        first["{"] = first.get("{", alone) if is_bare else alone
    if messages:
        return table | MESSAGE_TABLES[messages](first)

    begin: dict[str, Edge] = {}
    in_aside: dict[str, Edge] = {}
    if reasoning is not None:
        opener, close, answer, *ends = (marker.strip() for marker in reasoning)
        openers = {opener, _LABEL.sub("", opener)}
        begin = dict.fromkeys(openers, go("thinking", W.cut))
        in_reasoning[close] = in_aside[close] = go("answer", W.cut).when(_ends_reasoning)
        in_aside |= dict.fromkeys(openers, go("aside", W.cut).when(_is_repeated))
        first |= dict.fromkeys(openers, go("aside", W.cut))
        first |= {close: go("answer", W.drop), answer: go("answer", W.cut)}
        if is_tag(close):
            for marker in openers:
                kept = go("content", W.quote_markup, text=marker)
                in_content[marker] = go("aside", W.cut).when(_opens_aside, kept)
            in_content[close] = go("content", W.drop).when(_is_markup)
        for edges in (first, in_content):
            edges |= dict.fromkeys(ends, go("content", W.cut).when(_ends_answer(ends)))
    start = State(W.space, first | begin, "content", unopened)
    if call_format is not None and call_format.syntax.in_prompt:
        # The prompt has opened a call, so the reply begins with a name or says that it has none.
        edges = {**start.edges, call_format.syntax.no_call: go("answer", W.cut)}
        start = State(W.space, edges, "content", unopened and go(unopened.to))
    return table | {
        "start": start,
        "thinking": State(W.space, begin, "reasoning"),
        "reasoning": State(W.reasoning, in_reasoning, "reasoning"),
        "aside": State(W.reasoning, in_aside, "reasoning"),  # Reasoning that is opened again.
        "answer": State(W.space, first, "content", unopened),
        "content": State(W.content, in_content, "content"),
    }
