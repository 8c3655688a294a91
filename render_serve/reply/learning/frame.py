"""Tells what a model writes from what the template puts around it."""

from collections.abc import Collection

from render_serve.reply.learning.markup import Markup, after, is_label
from render_serve.reply.learning.probes import ANSWER, PROBE_WORD, TEXTS, THOUGHT, Prober
from render_serve.reply.parsing.syntax import ReasoningFormat


def past_header(markup: Markup, header: str, turn: str) -> str:
    """`turn` without the part of it that a prompt ending in `header` supplies."""
    rest = after(header, turn)
    if rest is None:
        rest = markup.past_shared_start(header, turn)
        # A prompt may have more before its last marker than history has, such as instructions.
        markers, probe = markup.markers(header), PROBE_WORD.search(rest)
        at = rest.find(markers[-1][0], 0, probe.start()) if markers and probe else -1
        if at < 0 or (again := after(header[markers[-1].start() :], rest[at:])) is None:
            return rest
        rest = again
    return rest.removeprefix(header[len(header.rstrip()) :])


class Frame:
    """`stops` are tokens that are known to end a turn, for this model or for another."""

    def __init__(
        self, probes: Prober, markup: Markup, thinks: ReasoningFormat | None, stops: Collection[str]
    ) -> None:
        self._markup, self._prompt = markup, probes.prompt
        self._open, self._close = thinks[:2] if thinks else ("", "")
        self.header = probes.prompt  # Without any reasoning markers at its end.
        at = probes.prompt.rfind(self._open)
        if at > 0 and after(probes.prompt[at:], self._open + self._close) is not None:
            self.header = probes.prompt[:at]

        lead, found, answer_tail = self._reply(probes.answer).partition(ANSWER)
        before = self._past_reasoning(lead) if found else ""
        # Whitespace before an answer belongs to the reasoning, unless it leads a message's header.
        self.answer = before if before == lead and before.strip() else before.lstrip()
        self._space = before.removesuffix(self.answer)
        call_tail = probes.one_call.rpartition(TEXTS["qb_text"])[2]
        self.stops = tuple(stop for stop in stops if stop in call_tail or stop in answer_tail)
        self.answer_end = self._answer_end(answer_tail, call_tail) if self.answer else ""
        self.turn_end, self._answer_ending = self._split_ending(
            after(self.answer_end, answer_tail) or ""
        )
        own = call_tail.removesuffix(markup.shared_end(call_tail, self._answer_ending).lstrip())
        self._ends = (*self.stops, *(m[0] for m in markup.markers(self._answer_ending)[:1]))
        for stop in self._ends:
            own = own.partition(stop)[0]
        self._call_ending = call_tail.removeprefix(own)

    def calls(self, turn: str) -> str:
        """The calls in a turn that has nothing else, without its empty reasoning or answer."""
        text = self._past_reasoning(self._reply(turn))
        if self.answer_end and (past := after(self.answer + self.answer_end, text)) is not None:
            text = past
        return text.removeprefix(self._space).removesuffix(self._call_ending)

    def exchange(self, turn: str, *, has_calls: bool) -> tuple[str, str]:
        """A prompt's end, and what the model would write after it to give this turn of history."""
        text = self._reply(turn).removesuffix(
            self._call_ending if has_calls else self._answer_ending
        )
        supplied = self._prompt.removeprefix(self.header)
        opened = bool(supplied) and self._close not in supplied
        if THOUGHT in text:
            return (
                (self._prompt, after(self._open, text) or text) if opened else (self.header, text)
            )
        # History may have both markers of its empty reasoning, one or neither.
        rest = self._past_reasoning(text)
        if supplied:
            return self._prompt, self._close + rest if opened else rest
        return self._prompt, text if rest == text else self._open + self._close + rest

    def ends_turn(self, text: str) -> bool:
        return any(token in text for token in self._ends)

    def _reply(self, turn: str) -> str:
        return past_header(self._markup, self.header, turn)

    def _past_reasoning(self, text: str) -> str:
        for marker in (self._open, self._close):
            if (rest := after(marker, text)) is not None:
                text = rest
        return text

    def _answer_end(self, answer_tail: str, call_tail: str) -> str:
        """What closes an answer that has a marker of its own, if more than the turn's end does."""
        markers = self._markup.markers(answer_tail)
        if not markers or markers[0][0] in call_tail or markers[0][0] in self.stops:
            return ""
        end = markers[0].end()
        return answer_tail[:end].strip() if answer_tail[end:].strip() else ""

    def _split_ending(self, tail: str) -> tuple[str, str]:
        """What the model writes last in a turn, and the token that ends it with all behind that."""
        markers = self._markup.markers(tail)
        stop = next((m.start() for m in markers if m[0] in self.stops), None)
        if stop is None or any(map(str.isspace, tail[:stop].lstrip())):
            # The first token ends the turn then, unless it is part of a longer marker.
            stop = next((m.start() for m in markers if not is_label(m[0])), 0)
        written = tail[:stop] if self._markup.markers(tail[:stop]) else ""
        return written.strip(), tail[len(written) :]
