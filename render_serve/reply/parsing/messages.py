"""Formats in which a reply is a row of messages, each with a header that says what it is."""

import re
from collections.abc import Callable, Mapping

from render_serve.reply.parsing.argument_syntax import gap, json_arguments
from render_serve.reply.parsing.arguments import ArgumentWriter as W
from render_serve.reply.parsing.call_objects import Keys, call_object
from render_serve.reply.parsing.lookahead import END, ENDINGS, Ahead, any_of
from render_serve.reply.parsing.parser import Edge, State, Table, go
from render_serve.reply.parsing.value_ends import Surroundings

_RECIPIENT = re.compile(r"\bto=(\S+)")
_CHANNEL = re.compile(r"\b(?:analysis|commentary|final)\b")
_HEADER = re.compile(
    r"(?:\s*(?:assistant|analysis|commentary|final|to=[\w.-]*)(?:\s+(?:json|code))?\b)+"
)


def _recipient(writer: W) -> str:
    names = _RECIPIENT.findall(writer.memory.word)
    return next((name for name in names if name not in ("assistant", "user", "all")), "")


def _address(writer: W) -> bool:
    name = _recipient(writer)
    _end_header(writer)
    writer.memory.word = name
    prefix = "functions." if name.startswith("functions.") else ""
    return writer.open_message() and writer.end_name(prefix)


def _end_header(writer: W) -> bool:
    words = _HEADER.sub("", writer.take_word())
    return writer.drop() if words.strip() else writer.cut()


def _is_analysis(writer: W, _: Ahead) -> bool:
    return _CHANNEL.findall(writer.memory.word)[-1:] == ["analysis"]


def _ignore_call(writer: W) -> bool:
    return writer.note("tool_call_ignored")


def _release(writer: W) -> bool:
    """No body has followed, so the model wrote its answer in the header."""
    text, writer.memory.word = writer.memory.word, ""
    header = _HEADER.match(text)
    writer.cut()
    writer.content(text[header.end() if header else 0 :])
    return True


def _harmony(first: Mapping[str, Edge]) -> Table:
    ends = ("<|end|>", "<|call|>", "<|return|>")
    openers = ("<|start|>", "<|channel|>")
    frame = dict.fromkeys(ends, go("start", W.cut)) | dict.fromkeys(openers, go("header", W.cut))
    # Nothing but a function of the request can be run, so a message to any other is a thought.
    body = go("addressed", _address).when(
        lambda writer, _: writer.may_call(_recipient(writer)),
        go("reasoning", _ignore_call, _end_header).when(
            lambda writer, _: bool(_recipient(writer)),
            go("reasoning", _end_header).when(_is_analysis, go("answer", _end_header)),
        ),
    )
    header = {
        **dict.fromkeys((*ends, *ENDINGS), go("start", _release)),
        **dict.fromkeys((*openers, "<|constrain|>"), go("header", text=" ")),
        "<|message|>": body,
    }
    breaks = dict.fromkeys((*ends, END), go("start", W.end_call))
    around = Surroundings(any_of(ends), any_of(openers))
    recipient = {"to=": go("header", text=" ").after(lambda writer: bool(writer.word("to=")))}
    return json_arguments("json", go("start", W.end_call), breaks, around) | {
        "start": State(W.space, {**first, **frame, **recipient, "<|message|>": body}, "content"),
        "header": State(W.noise, header, None, go("content", _release)),
        "addressed": gap({"{": go("json", W.open_arguments), **breaks}),
        **_bodies(first, frame),
    }


def _skip_name(writer: W) -> bool:
    """The call's own JSON has it again."""
    return re.fullmatch(r"[\w.:/-]*", writer.take_word()) is not None or writer.drop()


def _inkling(first: Mapping[str, Edge]) -> Table:
    """The header is a tool's name or nothing, and the token after it gives the message's kind."""
    ends = ("<|end_message|>", "<|content_model_end_sampling|>")
    texts = ("<|content_text|>", "<|content_invoke_tool_text|>", "<|content_tool_error|>")
    kinds = {
        **dict.fromkeys(texts, go("answer", W.drop_noise, W.cut)),
        "<|content_thinking|>": go("reasoning", W.drop_noise, W.cut),
        "<|content_invoke_tool_json|>": go("addressed", _skip_name, W.open_message),
    }
    frame = kinds | dict.fromkeys((*ends, "<|message_model|>"), go("start", W.cut))
    breaks = dict.fromkeys((*ends, END), go("start", W.end_call))
    around = Surroundings(any_of(ends), any_of(["<|message_model|>"]))
    header = kinds | dict.fromkeys((*ends, *ENDINGS), go("start", _release))
    return call_object("call", Keys(), "start", breaks, around) | {
        "start": State(W.space, {**first, **frame}, "content", go("header")),
        "header": State(W.noise, header, None, go("content", _release)),
        "addressed": gap({"{": go("call")}),
        **_bodies(first, frame),
    }


def _bodies(first: Mapping[str, Edge], frame: Mapping[str, Edge]) -> Table:
    return {
        "thinking": State(W.space, {}, "reasoning"),
        "reasoning": State(W.reasoning, frame, "reasoning"),
        "answer": State(W.space, first, "content"),
        "content": State(W.content, frame, "content"),
        "debris": State(W.content, frame, "content"),
    }


# Each is given the markers with which a constrained answer begins.
MESSAGE_TABLES: Mapping[str, Callable[[Mapping[str, Edge]], Table]] = {
    "harmony": _harmony,
    "inkling": _inkling,
}
