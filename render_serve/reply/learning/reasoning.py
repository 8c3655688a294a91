"""Derives the markers around a model's reasoning."""

import re
from collections.abc import Collection

from render_serve.reply.learning.frame import past_header
from render_serve.reply.learning.markup import Markup, after
from render_serve.reply.learning.probes import ANSWER, PROBE_WORD, THOUGHT, Prober
from render_serve.reply.parsing.syntax import ReasoningFormat

_CLOSING_TAG = re.compile(r"</((?:\w+:)?(?:think|thinking|thought|reasoning))>")


def shown_reasoning(probes: Prober, markup: Markup) -> ReasoningFormat | None:
    """From a turn in which the template shows reasoning."""
    lead, found, rest = probes.reasoned.partition(THOUGHT)
    if not found:
        return None
    opener = past_header(markup, probes.prompt, lead + THOUGHT).removesuffix(THOUGHT).strip()
    if not opener:  # The prompt opens it. History may have the opener as well, or leave it out.
        more = markup.past_shared_start(lead, probes.prompt).strip()
        closes = after(more, rest) is not None
        opener = _last_marker(markup, lead.rstrip()) if closes else more
    header = lead.rstrip().removesuffix(opener).strip()
    closer = _closer(markup, PROBE_WORD.split(rest)[0].strip(), header, ANSWER in rest)
    # What stands before a plain answer too, and is not closed there, is only the turn's header.
    before_answer = probes.answer.partition(ANSWER)[0]
    if not (opener and closer) or (opener in before_answer and closer not in before_answer):
        return None
    return ReasoningFormat(opener, closer)


def mentioned_reasoning(
    prompt: str, source: str, tokens: Collection[str]
) -> ReasoningFormat | None:
    """For a template that drops all reasoning: a tag that it opens, or one that it looks for."""
    opened = re.search(r"<([^<>/\s]+)>\s*\Z", prompt)
    closer = f"</{opened[1]}>" if opened else ""
    if opened and (closer in source or closer in tokens or _CLOSING_TAG.match(closer)):
        return ReasoningFormat(f"<{opened[1]}>", closer)
    closed = _CLOSING_TAG.search(source)
    return ReasoningFormat(f"<{closed[1]}>", closed[0]) if closed else None


def _last_marker(markup: Markup, lead: str) -> str:
    """With the label that follows it, if there is one."""
    line = lead.rpartition("\n")[2]
    markers = markup.markers(line)
    return line[markers[-1].start() if markers else 0 :].strip()


def _closer(markup: Markup, gap: str, header: str, answered: bool) -> str:
    markers = markup.markers(gap)
    if not markers or "\n" in gap[: markers[0].start()]:
        return gap if answered and not markers else gap.partition("\n")[0]
    # Where reasoning is a message of its own, the next one's header is part of its end.
    for marker in markup.markers(header):
        if (at := gap.find(again := header[marker.start() :])) >= 0:
            return gap[: at + len(again)]
    return gap[: markers[0].end()]
