"""Joins a reasoning format and a call format into the table for a whole reply.

Every table has these states, and a reply begins in one of them:

    start       the model may yet open its reasoning
    thinking    the prompt has just opened it
    reasoning   within it
    answer      it is over, or there is none
    content     within the answer
"""

from typing import Literal, TypeAlias

from render_serve.reply.parsing.argument_syntax import gap, json_arguments, json_calls
from render_serve.reply.parsing.arguments import ArgumentWriter as W
from render_serve.reply.parsing.families import (
    HARMONY_CALLS,
    HARMONY_REASONING,
    CallFormat,
)
from render_serve.reply.parsing.parser import Edge, State, Table, go
from render_serve.reply.parsing.syntax import ReasoningFormat

Opening: TypeAlias = Literal["start", "thinking", "reasoning", "answer", "content"]
# Which calls a request allows: none, any of its tools, or one that it names.
Calls: TypeAlias = Literal["none", "any", "named"]


def reply_table(
    reasoning: ReasoningFormat | None, call_format: CallFormat | None, calls: Calls
) -> Table:
    table: Table = {}
    openers: dict[str, Edge] = {}
    first: dict[str, Edge] = {}
    if calls != "none":
        # Whatever its own format, a constrained model answers with a JSON list of calls.
        table, first = json_calls(), {"[": go("calls")}
        if calls == "named":
            # Under vLLM's constraint for a named tool, it writes the arguments alone.
            table |= json_arguments("only", go("content", W.end_call), {})
            first["{"] = go("only.body", W.only_tool, W.open_arguments)
        if call_format is not None:
            table |= call_format.table
            openers = dict(call_format.openers)
    if reasoning is HARMONY_REASONING or call_format is HARMONY_CALLS:
        return table | _harmony(first)

    first |= openers
    in_reasoning = dict(openers) if call_format and call_format.ends_reasoning else {}
    begin: dict[str, Edge] = {}
    if reasoning is not None:
        begin[reasoning.open] = go("reasoning", W.cut)
        in_reasoning[reasoning.close] = go("answer", W.cut)
        if reasoning.answer:
            first[reasoning.answer] = go("answer", W.cut)
            openers[reasoning.answer_end] = go("content", W.cut)
    return table | {
        "start": State(W.space, first | begin, "content"),
        "thinking": State(W.space, begin, "reasoning"),
        "reasoning": State(W.reasoning, in_reasoning, "reasoning"),
        "answer": State(W.space, first, "content"),
        "content": State(W.content, openers, "content"),
    }


def _harmony(first: dict[str, Edge]) -> Table:
    """Messages, each a header and a body. A header that names a function makes a call."""
    ends = ("<|end|>", "<|call|>", "<|return|>")
    frame = {
        **dict.fromkeys(ends, go("start", W.cut)),
        **dict.fromkeys(("<|start|>", "<|channel|>"), go("header", W.cut)),
    }
    recipient = {"to=functions.": go("recipient")}
    fillers = ("assistant", "<|channel|>", "<|constrain|>", "json", "code")
    channels = {"analysis": "header.analysis", "commentary": "header", "final": "header"}

    def header(name: str, body: str) -> State:
        edges = {**frame, **recipient, "<|message|>": go(body, W.cut)}
        edges |= dict.fromkeys(fillers, go(name, W.cut))
        edges |= {channel: go(to, W.cut) for channel, to in channels.items()}
        return State(W.space, edges, "content")

    after_name = dict.fromkeys((" ", "<|channel|>", "<|constrain|>"), go("addressed", W.end_name))
    breaks = dict.fromkeys(ends, go("start", W.end_call))
    return json_arguments("json", go("start", W.end_call), breaks) | {
        "start": State(
            W.space, {**first, **frame, **recipient, "<|message|>": go("answer", W.cut)}, "content"
        ),
        "header": header("header", "answer"),
        "header.analysis": header("header.analysis", "reasoning"),
        "recipient": State(W.name, {**after_name, "<|message|>": go("json", W.end_name)}),
        "addressed": gap(
            {**dict.fromkeys((*fillers, *channels), go("addressed")), "<|message|>": go("json")}
        ),
        "thinking": State(W.space, {}, "reasoning"),
        "reasoning": State(W.reasoning, frame, "reasoning"),
        "answer": State(W.space, first, "content"),
        "content": State(W.content, frame, "content"),
    }
