"""Tells what a model writes from what the template puts around it."""

from collections.abc import Collection

from render_serve.reply.learning.markup import Markup, after
from render_serve.reply.learning.probes import ANSWER, PROBE_WORD, TEXTS, Prober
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
    """`stops` are the tokens that are known to end a turn."""

    def __init__(
        self, probes: Prober, markup: Markup, thinks: ReasoningFormat | None, stops: Collection[str]
    ) -> None:
        self._markup, self._thinks, self._stops = markup, thinks, stops
        self.header, self.opened = probes.prompt, ""  # The prompt up to its reasoning, and that.
        at = probes.prompt.rfind(thinks.open) if thinks else -1
        if thinks and at > 0 and after(probes.prompt[at:], thinks.open + thinks.close) is not None:
            self.header, self.opened = probes.prompt[:at], probes.prompt[at:]
        lead, found, self._after_answer = self.reply(probes.answer).partition(ANSWER)
        self._before_answer = self._past_reasoning(lead) if found else ""
        self.answer = self._before_answer.lstrip()
        self._call_tail = probes.one_call.rpartition(TEXTS["qb_text"])[2]
        self.answer_end = self._answer_end() if self.answer else ""

    def reply(self, turn: str) -> str:
        return past_header(self._markup, self.header, turn)

    def calls(self, turn: str) -> str:
        """The calls in a turn that has nothing else, without its empty reasoning or answer."""
        text = self._past_reasoning(self.reply(turn))
        if self.answer_end and (past := after(self.answer, text)) is not None:
            closer = self._markup.shared_start(self.answer_end, past.lstrip())
            text = past.lstrip().removeprefix(closer) if closer else text
        # Whitespace that stands before an answer too belongs to the reasoning.
        space = self._before_answer.removesuffix(self.answer)
        return self.without_call_ending(text.removeprefix(space))

    def without_call_ending(self, text: str) -> str:
        ending = self._markup.shared_end(self._call_tail, self._turn_ending()).lstrip()
        first = self._markup.markers(self._turn_ending())[:1]
        own = self._call_tail.removesuffix(ending)
        for stop in (*self._stops, *(marker[0] for marker in first)):
            own = own.partition(stop)[0]
        return text.removesuffix(self._call_tail.removeprefix(own))

    def without_answer_ending(self, text: str) -> str:
        return text.removesuffix(self._turn_ending())

    def stops_in(self, text: str) -> tuple[str, ...]:
        return tuple(stop for stop in self._stops if stop in text)

    def _turn_ending(self) -> str:
        return after(self.answer_end, self._after_answer) or ""

    def _answer_end(self) -> str:
        """What closes an answer that has a marker of its own, if more than the turn's end does."""
        own = self._after_answer
        for stop in self._stops:
            own = own.partition(stop)[0]
        markers = self._markup.markers(own)
        if markers and markers[0][0] not in self._call_tail:
            last = own == self._after_answer and not own[markers[0].end() :].strip()
            return "" if last else own[: markers[0].end()].strip()
        return ""

    def _past_reasoning(self, text: str) -> str:
        for marker in self._thinks[:2] if self._thinks else ():
            if (rest := after(marker, text)) is not None:
                text = rest
        return text
