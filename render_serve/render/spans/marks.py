"""Finds where a prompt shows each message, by writing it again with marks in the texts.

The marks count only if the prompt is the same once they are taken out.
"""

import itertools
import re
import secrets
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from render_serve.protocol.conversation import Conversation, Message
from render_serve.protocol.errors import RenderError
from render_serve.render import budget
from render_serve.render.adapt.images import is_image
from render_serve.render.templates.template import attempt

Span: TypeAlias = tuple[int, int]

# Digits pass unchanged through tojson, repr and changes of case. Random, so no text holds them.
_STEM = f"1{secrets.randbelow(10**20):020}"
_MARK = re.compile(rf"{_STEM}(\d{{8}})")
_START, _END, _THOUGHT = range(3)
# Templates trim a text, and look for tags and switches at its edges. So marks go inside those.
_EDGE = 256
_HEAD = re.compile(r"(?:\s|<[^<>\s]+>|/\w+)*")
_TAIL_REVERSED = re.compile(r"(?:\s|>[^<>\s]+<|\w+/)*")


class Shown(NamedTuple):
    body: Span | None = None  # Of the message's content.
    thought: int | None = None  # A place at the end of its reasoning.
    lacks_text: bool = False  # The prompt does not show all of the content.


def find_messages(
    chat: Conversation, text: str, write: Callable[[Conversation], str], first: int = 0
) -> list[Shown]:
    """One for each message. Those before `first` are not looked for."""
    messages = chat.messages
    # A message that is continued ends the prompt, and a mark could change how.
    stop = len(messages) - (chat.continue_final_message and messages[-1].role == "assistant")
    budget.require(3 * sys.getsizeof(text) + 512 * (stop - first), "the messages' places")
    # Some templates treat a blank text apart. Mistral's know the last question by comparing.
    for by_text, marks_blanks in itertools.product((False, True), (True, False)):
        numbers = _by_text(messages[:stop]) if by_text else {at: at for at in range(first, stop)}
        edges: dict[int, tuple[str, str]] = {}
        marked = list(messages)
        for at, number in numbers.items():
            marked[at] = _marked(messages[at], number, marks_blanks, edges)
        pieces = _MARK.split(attempt(write, replace(chat, messages=marked)) or "")
        if "".join(pieces[::2]) == text:
            shown = dict(_read(pieces, text, edges, numbers))
            return [shown.get(at, Shown()) if at >= first else Shown() for at in range(len(marked))]
    raise RenderError(
        "cannot tell which message wrote which tokens, because the chat template cuts, "
        "parses or compares the messages' text",
        param="messages",
    )


def _by_text(messages: Sequence[Message]) -> dict[int, int]:
    """The number in each message's marks. Users' messages that are equal stay so."""
    firsts: dict[object, int] = {}
    return {
        at: firsts.setdefault(message.content, at) if message.role == "user" else at
        for at, message in enumerate(messages)
    }


def _marked(
    message: Message, index: int, marks_blanks: bool, edges: dict[int, tuple[str, str]]
) -> Message:
    def mark(text: str, kind: int) -> tuple[str, str]:
        head, tail = _edges(text)
        at = head if kind == _START else tail
        edge = text[:at].lstrip() if kind == _START else text[at:].rstrip()
        return f"{text[:at]}{_STEM}{3 * index + kind:08}{text[at:]}", edge

    if message.reasoning and not message.reasoning.isspace():
        message = message._replace(reasoning=mark(message.reasoning, _THOUGHT)[0])
    content = message.content
    parts = list(content) if isinstance(content, tuple) and content else [content or ""]
    texts = {
        at: part for at, part in enumerate(parts) if isinstance(part, str) and not is_image(part)
    }
    places = [at for at, part in texts.items() if part and not part.isspace()]
    if not marks_blanks and message.role == "assistant":  # Reasoning tags may leave nothing.
        places = [at for at in places if _edges(texts[at])[0] < len(texts[at].rstrip())]
    if not places and marks_blanks and not message.tool_calls:
        places = list(texts)[:1]
    if not places:
        return message
    texts[places[-1]], tail = mark(texts[places[-1]], _END)
    texts[places[0]], head = mark(texts[places[0]], _START)
    edges[index] = head, tail
    if not (isinstance(content, tuple) and content):
        return message._replace(content=texts[0])
    return message._replace(content=tuple(texts.get(at, p) for at, p in enumerate(content)))


def _edges(text: str) -> Span:
    start, stop = len(text) - len(text.lstrip()), len(text.rstrip())
    head = _HEAD.match(text, start, min(start + _EDGE, max(start, stop)))
    back = _TAIL_REVERSED.match(text[max(stop - _EDGE, 0) : stop][::-1])
    assert head, "it matches an empty text"
    assert back, "so does this"
    return head.end(), max(head.end(), stop - back.end())


def _read(
    pieces: Sequence[str], text: str, edges: dict[int, tuple[str, str]], numbers: dict[int, int]
) -> Iterator[tuple[int, Shown]]:
    places: defaultdict[int, deque[int]] = defaultdict(deque)
    at = 0
    for piece, code in zip(pieces[::2], pieces[1::2], strict=False):
        at += len(piece)
        places[int(code)].append(at)
    for index, number in numbers.items():
        # Each takes the first that is left: a template may show a message twice.
        queues = (places.get(3 * number + kind) for kind in (_START, _END, _THOUGHT))
        start, end, thought = (queue.popleft() if queue else None for queue in queues)
        found = [place for place in (start, end) if place is not None]
        body = None
        if found:
            (head, tail), start, end = edges[number], found[0], found[-1]
            start -= len(head) if text.endswith(head, 0, start) else 0
            body = start, end + (len(tail) if text.startswith(tail, end) else 0)
        yield index, Shown(body, thought, number in edges and len(found) < 2)
