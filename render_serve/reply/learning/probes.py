"""Known turns, and what a model's prompt format writes for them."""

import json
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from render_serve.protocol.conversation import Conversation, Json, Message, ToolCall
from render_serve.protocol.errors import LimitError, RenderError
from render_serve.protocol.rendered import Rendered

Render: TypeAlias = Callable[[Conversation], Rendered]
Call: TypeAlias = tuple[str, Json]

# No template holds these words. None has a digit, which could pass for a call's index.
QUESTION, ANSWER, THOUGHT = "Which quokka is it?", "Quokka answers.", "Quokka ponders."
NAMES = ("quokka_find", "quokka_keep")
IDS = ("quokkaIdA", "quokkaIdB")  # Nine letters, as the strictest templates demand.
# The keys are in alphabetical order, since some templates sort them.
TEXTS = {"qa_text": "quokkaone", "qb_text": "quokkatwo"}
TYPED = {
    "number": ("qc_number", 4721),
    "boolean": ("qd_boolean", True),
    "null": ("qe_null", None),
    "array": ("qf_array", [4721]),
    "object": ("qg_object", {"n": 4721}),
}
LAST_KEY = "qh_text"


def _tool(name: str) -> Json:
    types = dict.fromkeys((*TEXTS, LAST_KEY), "string") | {k: t for t, (k, _) in TYPED.items()}
    types[TYPED["null"][0]] = "string"  # Some templates fail on a type that they do not know.
    properties = {key: {"type": kind, "description": "A value."} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": []}
    function = {"name": name, "description": "Acts.", "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [_tool(name) for name in NAMES]
PROBE_WORD = re.compile("|".join(map(re.escape, (ANSWER, THOUGHT, *NAMES, *IDS, *TEXTS))))


class Shown(NamedTuple):
    text: str  # What follows the user's words.
    codes: frozenset[str]  # The render's warnings.


class Prober:
    """Renders the question and one reply to it. A refusal gives no text."""

    def __init__(self, render: Render) -> None:
        self._render = render
        self._thinking: bool | None = True
        self._named_ids = False
        self.limit: str | None = None  # The limit that the template ran into, which ends probing.
        whole = self._whole(None)
        if not whole.text:
            self._thinking = None
            whole = self._whole(None)
        self.instructions, _, self.prompt = whole.text.rpartition(QUESTION)
        one = self.turn(calls=[(NAMES[0], TEXTS)])
        # Calls that the renderer wrote for the template say nothing about the model's own format.
        self.taught_hermes = "tool_calls_as_text" in one.codes
        if IDS[0] in one.text and NAMES[0] not in one.text:
            self._named_ids = True  # The ID is the only place for the name.
            one = self.turn(calls=[(NAMES[0], TEXTS)])
        self.one_call = "" if self.taught_hermes else one.text
        self.answer = self.turn(ANSWER).text
        self.reasoned = self.turn(ANSWER, THOUGHT).text
        if THOUGHT not in self.reasoned and self.one_call:  # Many show it only beside a call.
            self.reasoned = self.turn("", THOUGHT, [(NAMES[0], TEXTS)]).text

    def turn(
        self, content: str = "", reasoning: str | None = None, calls: Sequence[Call] = ()
    ) -> Shown:
        made = tuple(
            ToolCall(
                f"functions.{name}:{index}" if self._named_ids else IDS[index],
                name,
                json.dumps(arguments, ensure_ascii=False),
            )
            for index, (name, arguments) in enumerate(calls)
        )
        text, codes = self._whole(Message("assistant", content, made, reasoning))
        if not text and reasoning is None:  # A template may insist on the field.
            return self.turn(content, "", calls)
        return Shown(text.rpartition(QUESTION)[2], codes)

    def _whole(self, reply: Message | None) -> Shown:
        conversation = Conversation(
            messages=[Message("user", QUESTION), *([reply] if reply else [])],
            tools=TOOLS,
            add_generation_prompt=reply is None,
            thinking=self._thinking,
        )
        if self.limit is None:
            try:
                rendered = self._render(conversation)
                return Shown(rendered.text or "", frozenset(n.code for n in rendered.warnings))
            except LimitError as error:
                self.limit = error.message
            except RenderError:
                pass
        return Shown("", frozenset())
