"""Learns what escaping must know of a prompt format: its turn boundaries, and its edits."""

import re
from collections.abc import Callable, Collection, Iterator

from jinja2 import nodes

from render_serve.protocol.conversation import Conversation, Message
from render_serve.render.adapt.samples import (
    ANSWER,
    ASK,
    ASK_AGAIN,
    CALL,
    MARKS,
    RESULT,
    SYSTEM,
    TOOL,
    mark,
    tool,
    turn,
)
from render_serve.render.escaping.token_finder import TextEdits
from render_serve.render.patterns import any_of
from render_serve.render.templates.template import attempt

Write = Callable[[Conversation], str]

_TALKS = (
    Conversation(messages=[SYSTEM, ASK, ANSWER, ASK_AGAIN]),
    Conversation(messages=[turn("developer", "more"), ASK, ANSWER, SYSTEM, ASK_AGAIN]),
)
_TOOL_ROUND = Conversation(messages=[ASK, CALL, RESULT, ANSWER, ASK_AGAIN], tools=[TOOL])
# These stand in an assistant's header as its other tokens do, so only the name tells them apart.
_REASONING_TAG = re.compile("think|thought|reason", re.IGNORECASE)
_BRACKETED = re.compile(rf"[<\[]/?{mark('key')}[>\]]", re.IGNORECASE)


def boundary_tokens(write: Write, added: Collection[str]) -> set[str]:
    """Those of `added` that open or close a turn. Reasoning tags are not among them."""
    candidates = [token for token in added if token.strip() and not token.strip().isalnum()]
    if not candidates:
        return set()
    pattern = any_of(candidates)
    found: set[str] = set()
    for text in _written(write, *_TALKS):
        found.update(pattern.findall(text))
    for text in _written(write, _TOOL_ROUND):
        gaps = [pattern.findall(gap) for gap in MARKS.split(text)]
        for label, before, after in zip(MARKS.findall(text), gaps, gaps[1:], strict=False):
            if label == RESULT.content:
                found.update(before[-2:], after)  # What comes earlier closes the call.
    return {token for token in found if not _REASONING_TAG.search(token)}


def learn_edits(write: Write, tree: nodes.Template) -> TextEdits:
    schema = tool({mark("key"): {"type": "string", "description": "A word.", mark("key"): "1"}})
    keyed = _written(write, Conversation(messages=[ASK], tools=[schema]))
    return TextEdits(
        erases=[word for word in dict.fromkeys(_erased_words(tree)) if _erases(write, word)],
        decodes_json=any(node.name == "from_json" for node in tree.find_all(nodes.Filter)),
        brackets_keys=any(map(_BRACKETED.search, keyed)),
    )


def _erased_words(node: nodes.Node) -> Iterator[str]:
    """The word of each `replace(word, "")`, in the order in which they run."""
    for child in node.iter_child_nodes():
        yield from _erased_words(child)
    match node:
        case (
            nodes.Filter(name="replace", args=[nodes.Const(value=word), nodes.Const(value=""), *_])
            | nodes.Call(
                node=nodes.Getattr(attr="replace"),
                args=[nodes.Const(value=word), nodes.Const(value=""), *_],
            )
        ) if word and isinstance(word, str):
            yield word


def _erases(write: Write, word: str) -> bool:
    """Whether `word` goes from the text of a user or of a tool."""
    text = mark("left") + word + mark("right")
    asked = Conversation(messages=[Message("user", text)])
    returned = Conversation(messages=[ASK, CALL, RESULT._replace(content=text)], tools=[TOOL])
    return any(mark("left") + mark("right") in out for out in _written(write, asked, returned))


def _written(write: Write, *probes: Conversation) -> Iterator[str]:
    return filter(None, (attempt(write, probe) for probe in probes))
