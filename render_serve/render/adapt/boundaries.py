"""Finds the added tokens that a prompt format writes as turn boundaries."""

from collections.abc import Callable, Collection, Iterator

from render_serve.protocol.conversation import Conversation
from render_serve.protocol.errors import LimitError, RenderError
from render_serve.render.adapt.samples import (
    ANSWER,
    ASK,
    ASK_AGAIN,
    CALL,
    MARKS,
    RESULT,
    SYSTEM,
    TOOL,
)
from render_serve.render.adapt.token_finder import any_of

_PROBES = (
    Conversation(messages=[SYSTEM, ASK, ANSWER, ASK_AGAIN]),
    Conversation(messages=[ASK, CALL, RESULT, ANSWER, ASK_AGAIN], tools=[TOOL]),
)


def boundary_tokens(write: Callable[[Conversation], str], added: Collection[str]) -> set[str]:
    """Those of `added` that open or close a turn. Reasoning and call tags are not among them."""
    candidates = [token for token in added if token.strip() and not token.strip().isalnum()]
    if not candidates:
        return set()
    pattern = any_of(candidates)
    found: set[str] = set()
    for probe in _PROBES:
        try:
            text = write(probe)
        except LimitError:
            break
        except RenderError:
            continue
        gaps = [pattern.findall(gap) for gap in MARKS.split(text)]
        found.update(_around(MARKS.findall(text), gaps, with_tools=bool(probe.tools)))
    return found


def _around(marks: list[str], gaps: list[list[str]], with_tools: bool) -> Iterator[str]:
    for mark, before, after in zip(marks, gaps, gaps[1:], strict=False):
        if mark == RESULT.content:
            yield from before[-2:]  # What comes earlier closes the call.
            yield from after[:1]
        elif not with_tools and mark != ANSWER.content:
            yield from before
            yield from after[:1]  # What follows may open the assistant's reasoning.
        elif not with_tools and gaps[0]:
            # The assistant's header runs up to the token that closed the first header.
            header_end = gaps[0][-1]
            yield from before[: before.index(header_end)] if header_end in before else ()
