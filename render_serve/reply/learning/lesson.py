"""All that a model's prompt format shows of its replies."""

from collections.abc import Collection
from typing import NamedTuple

from render_serve.reply.learning.calls import learn_calls
from render_serve.reply.learning.frame import Frame
from render_serve.reply.learning.markup import Markup
from render_serve.reply.learning.probes import Prober, Render
from render_serve.reply.learning.reasoning import mentioned_reasoning, shown_reasoning
from render_serve.reply.parsing.syntax import CallSyntax, ReasoningFormat


class Lesson(NamedTuple):
    probes: Prober
    frame: Frame
    reasoning: ReasoningFormat | None
    calls: CallSyntax | None
    several_calls: bool  # A turn may hold more than one.


def learn(render: Render, source: str, tokens: Collection[str], stops: Collection[str]) -> Lesson:
    """`source` is the text of the templates, `tokens` the added tokens, and `stops` end a turn."""
    probes = Prober(render)
    seen = probes.prompt + probes.answer + probes.reasoned + probes.one_call
    markup = Markup(token for token in tokens if token in seen)
    reasoning = shown_reasoning(probes, markup)
    reasoning = reasoning or mentioned_reasoning(probes.prompt, source, tokens)
    frame = Frame(probes, markup, reasoning, stops)
    calls, several = (probes.one_call and learn_calls(probes, markup, frame)) or (None, False)
    if reasoning and not (calls and calls.in_prompt):
        space = frame.answer.removesuffix(frame.answer.lstrip())
        opener = space + reasoning.open
        opener = opener if opener in probes.reasoned else reasoning.open
        reasoning = ReasoningFormat(
            opener, reasoning.close, frame.answer.rstrip(), frame.answer_end
        )
    return Lesson(probes, frame, reasoning, calls, several)
