"""A whole turn: free reasoning, and then calls, an answer that fits a schema, or free text."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from render_serve.protocol.conversation import Json
from render_serve.reply.detokenizer import Vocabulary
from render_serve.reply.grammars.calls import MENTION, Calls, CallWriter, closer_of
from render_serve.reply.grammars.nodes import (
    SPACE,
    AnyToken,
    Free,
    Inexpressible,
    Marker,
    Node,
    Opener,
    Token,
    Value,
    either,
    is_special,
    optional,
    row,
)
from render_serve.reply.grammars.shapes import Shapes
from render_serve.reply.grammars.spelling import Spelling
from render_serve.reply.parsers import Parsers
from render_serve.reply.parsing import families
from render_serve.reply.parsing.reply_table import Opening
from render_serve.reply.parsing.syntax import CallSyntax, ReasoningFormat

_HARMONY_CALLS = [
    CallSyntax(f"{header}{kind}<|message|>$arguments")
    for header in (
        "<|channel|>commentary to=functions.$name",
        "<|channel|>analysis to=functions.$name",
        " to=functions.$name<|channel|>commentary",
    )
    for kind in (" <|constrain|>json", " json")
]
_HARMONY_PREAMBLE = "<|channel|>commentary<|message|>"


class Turn(NamedTuple):
    start: Node
    after_token_ids: tuple[int, ...] = ()  # It applies from after these.


class TurnWriter:
    """Built once for a model that has a call format. Methods raise `Inexpressible`."""

    def __init__(self, vocabulary: Vocabulary, parsers: Parsers, stops: Collection[int]) -> None:
        form, reasoning = parsers.call_format, parsers.reasoning_format or ReasoningFormat("", "")
        assert form is not None
        formats, headers = [form], [reasoning.answer]
        self._one_call = form.messages == "harmony"  # Its call ends the turn.
        if self._one_call:
            formats = [*map(families.of_syntax, _HARMONY_CALLS)]
            headers.append(_HARMONY_PREAMBLE)
        elif parsers.taught_hermes and form.syntax != families.CALL_FORMATS["hermes"].syntax:
            formats.append(families.CALL_FORMATS["hermes"])
        texts = _texts([formats, reasoning, headers, [*map(closer_of, form.wrappers)]])
        spelling = Spelling(vocabulary, texts)
        self._open, self._close = spelling.exact(reasoning.open), spelling.exact(reasoning.close)
        self._header = spelling.exact(reasoning.answer)
        self._answer_end = spelling.exact(reasoning.answer_end)
        self._headers = either(row(*spelling.exact(text)) for text in headers)
        self._no_call = row(*spelling.exact(form.syntax.no_call))
        # Such a turn is a run of messages, each with a header that says what it holds.
        self._framed = bool(form.messages)
        self._space = "" if self._framed else SPACE
        self._writers = [CallWriter(each, spelling, exact=self._framed) for each in formats]
        # The added tokens that free text may hold. Reasoning may also draft calls.
        self._in_text = frozenset(vocabulary.added.keys() - vocabulary.special - {*stops})
        drafted = frozenset() if self._framed else spelling.ids.difference(stops)
        self._in_thought = self._in_text | drafted
        # An engine's grammar may know only one of the tokens that end a turn.
        stop = optional(AnyToken(frozenset(stops))) if stops else ""
        self._stop = row(optional(row(*spelling.exact(reasoning.turn_end))), stop)

    def arguments(self, schema: Json, shapes: Shapes) -> list[Node]:
        """One tool's, in each of the model's syntaxes. Those that spell them alike share a node."""
        first = self._writers[0]
        own = first.arguments(schema, shapes)
        return [
            own
            if writer.syntax.arguments == first.syntax.arguments
            else writer.arguments(schema, shapes)
            for writer in self._writers
        ]

    def bound(
        self,
        tools: Mapping[str, Sequence[Node]],
        several: bool,
        answer: Json | None,
        opening: Opening,
    ) -> Turn:
        """Calls, or else the answer if there is one."""
        calls = either(each.whole for each in self._calls(tools, several, answer is not None))
        header = "" if opening in ("answer", "content") else row(*self._header)
        end = optional(row(*self._answer_end))
        before = "" if self._framed else optional(row(header, end))  # An answer without words.
        ways = [row(before, calls, self._space)]
        if answer is not None:
            ways.append(row(header, self._no_call, Value(answer), end))
        return self._after_reasoning(row(self._space, either(ways)), opening, may_end=False)

    def free(self, tools: Mapping[str, Sequence[Node]], several: bool, opening: Opening) -> Turn:
        """Any text, and then perhaps calls."""
        found = self._calls(tools, several, False)
        whole = either(each.whole for each in found)
        if self._framed:
            return self._after_reasoning(self._messages(whole), opening, may_end=True)
        if not all(each.exits for each in found):
            raise Inexpressible("nothing marks the start of a call")
        rests: dict[Marker, list[Node]] = {}
        for marker, rest in (pair for each in found for pair in each.exits):
            rests.setdefault(marker, []).append(rest)
        exits = tuple((marker, row(either(ways), SPACE)) for marker, ways in rests.items())
        if is_special(self._answer_end):
            exits += ((self._answer_end, row(SPACE, optional(whole), SPACE)),)
        header = optional(row(SPACE, *self._header)) if is_special(self._header) else ""
        mention = MENTION if all(each.mentionable for each in found) else None
        text = row(header, Free(exits, True, self._in_text, mention))
        if self._writers[0].syntax.in_prompt:
            return self._after_reasoning(either([whole, row(self._no_call, text)]), opening, True)
        return self._after_reasoning(text, opening, may_end=True)

    def _calls(
        self, tools: Mapping[str, Sequence[Node]], several: bool, beside_json: bool
    ) -> list[Calls]:
        several = several and not self._one_call
        return [
            writer.calls({name: own[i] for name, own in tools.items()}, several, beside_json)
            for i, writer in enumerate(self._writers)
        ]

    def _messages(self, calls: Node) -> Node:
        """Calls, or a message that calls or one more message may follow."""

        def message(then: Node) -> Node:
            return row(self._headers, Free(((self._close[:1], then),), may_end=True))

        following = optional(row(*self._close[1:], either([calls, message("")])))
        return either([calls, message(following)])

    def _after_reasoning(self, answer: Node, opening: Opening, may_end: bool) -> Turn:
        """With `may_end`, the model may end its turn before it has closed its reasoning."""
        if not self._close or opening in ("answer", "content"):
            if self._framed:
                raise Inexpressible("the prompt has opened a message that cannot be a call")
            return Turn(row(answer, self._stop))
        match self._close:
            case [Token(close)] if opening != "start" and not self._header:
                return Turn(row(answer, self._stop), (close,))
        opener = Opener(self._open) if opening == "start" else ""
        thought = row(opener, Free(((self._close, ""),), tokens=self._in_thought))
        start = row(optional(thought) if opener else thought, answer)
        if may_end:
            unclosed = Free(((self._close, None),), may_end=True, tokens=self._in_thought)
            start = either([start, row(opener, unclosed)])
        return Turn(row(start, self._stop))


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        yield from value.values()
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts(item)
