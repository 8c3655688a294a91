"""Thinking Machines' Inkling, whose prompt is a run of typed blocks and which has no template.

It follows the makers' `tml-renderers`. vLLM's renderer departs from that in small ways.
"""

import datetime
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, Self, cast

from tokenizers import Tokenizer

from render_serve.protocol.conversation import Conversation, Json, Message, Notices, ToolCall
from render_serve.protocol.errors import refuse
from render_serve.render import budget, turns
from render_serve.render.adapt.audit import first_lossy_tool
from render_serve.render.adapt.tool_calls import fit_arguments
from render_serve.render.adapt.traits import INSTRUCTION_ROLES, TemplateTraits, texts_of
from render_serve.render.formats.checks import check, message_tools
from render_serve.render.formats.extension import Draft, Extension

MODEL, SYSTEM = "<|message_model|>", "<|message_system|>"
TEXT, THINKING, CALL = "<|content_text|>", "<|content_thinking|>", "<|content_invoke_tool_json|>"
END, END_TURN = "<|end_message|>", "<|content_model_end_sampling|>"
XML, _UNNAMED_XML = "<|content_xml|>", "<|unused_200024|>"
_SPEAKERS = {
    "system": SYSTEM,
    "developer": SYSTEM,
    "user": "<|message_user|>",
    "assistant": MODEL,
    "tool": "<|message_tool|>",
}
# The model takes a number. These are the ones that vLLM gives the APIs' names.
_EFFORTS = {
    "none": 0.0,
    "minimal": 0.1,
    "low": 0.2,
    "medium": 0.7,
    "high": 0.9,
    "xhigh": 0.99,
    "max": 0.99,
}
_AS_OBJECT = TemplateTraits(arguments="object", verbatim_arguments=False)
_HAS_EXPONENT = re.compile(r"e[-+]\d")
_STRING_OR_EXPONENT = re.compile(r'"(?:[^"\\]+|\\.)*+"|(\d)(?:\.(\d+))?e([-+])0?(\d+)')


class Inkling(Extension):
    name = "inkling"
    model_types: tuple[str, ...] = ("inkling_mm_model", "inkling_text")
    builds_prompt = True
    escapes_all_roles = True  # As the library does.
    control_tokens = (*_SPEAKERS.values(), TEXT, THINKING, CALL, END, END_TURN, XML, _UNNAMED_XML)

    _xml = XML
    _header = MODEL
    _vllm_quirks = False  # vLLM keeps closer to the library for Inkling 2 than for the first.

    def make_tokenizer(self, own: Tokenizer | None) -> None:
        if own is not None and own.token_to_id(XML) is None and own.token_to_id(_UNNAMED_XML):
            self._xml = _UNNAMED_XML

    def matching_vllm(self) -> Self:
        twin = super().matching_vllm()
        twin._vllm_quirks, twin.escapes_all_roles = True, False
        return twin

    def build(self, conversation: Conversation, date: datetime.date) -> Draft:
        notes = check(conversation, "Inkling", _SPEAKERS, ("reasoning_effort",), INSTRUCTION_ROLES)
        messages = conversation.messages
        blocks = self._messages(messages, notes)
        if conversation.continue_final_message:
            blocks = [*blocks[:-1], self._unfinished(messages[-1], notes)]
        first = next(
            (i for i, m in enumerate(messages) if m.role not in INSTRUCTION_ROLES), len(messages)
        )
        effort = f"{SYSTEM}{TEXT}Thinking effort level: {self._effort(conversation)}{END}"
        header = self._header if conversation.opens_reply else ""
        out = [self._tools(conversation, notes), *blocks[:first], effort, *blocks[first:], header]
        return Draft("".join(out), tuple(notes.values()))

    def _effort(self, conversation: Conversation) -> str:
        asked = conversation.reasoning_effort or conversation.chat_template_kwargs.get(
            "reasoning_effort"
        )
        if conversation.thinking is False and not self.like_vllm:
            asked = "none"
        level: Any = _EFFORTS["high"] if asked is None else asked
        if isinstance(level, str):
            with suppress(ValueError):
                level = _EFFORTS[level] if level in _EFFORTS else float(level)
        if type(level) not in (int, float) or not 0 <= level <= 1:
            refuse("reasoning_effort", "must be a level's name or a number from 0 to 1 for Inkling")
        if self._vllm_quirks:
            return str(round(float(level), 2))
        return f"{round(round(level * 1000) / 1000 * 100) / 100:g}"

    def _tools(self, conversation: Conversation, notes: Notices) -> str:
        roles = ("developer",) if self.like_vllm else INSTRUCTION_ROLES
        bringers = (m for m in conversation.messages if m.extra and m.role in roles)
        tools = [*conversation.tools, *(tool for m in bringers for tool in message_tools(m))]
        if not tools:
            return ""

        def declare() -> tuple[str, int | None]:
            text = self._json(list(map(_declaration, tools)), sort=True, plus="+")
            turns.hold(len(text) * budget.CHAR_BYTES)
            return text, first_lossy_tool(tools, text)

        text, lossy = turns.once("inkling tools", (self, tools), declare)
        if lossy is not None:
            notes.add("tool_text_dropped", "Inkling does not show all of the tools.", "tools")
        return f"{SYSTEM}tool_declare{self._xml}{text}{END}"

    def _messages(self, messages: Sequence[Message], notes: Notices) -> list[str]:
        """The text of each. A result is headed by its tool's name, which is found by the ID."""

        def write(
            start: int, stop: int, before: tuple[dict[str | None, str], Notices]
        ) -> tuple[list[str], tuple[dict[str | None, str], Notices]]:
            names, found, out = dict(before[0]), Notices(before[1]), []
            for message in messages[start:stop]:
                names.update((call.id, call.name) for call in message.tool_calls)
                author = ""
                if message.role == "tool":
                    author = message.name or names.get(message.tool_call_id, "")
                    if not author:
                        found.add("tool_result_unmatched", "A tool result answers no call.")
                out.append("".join(self._blocks(message, author, found)))
            turns.hold(len(names) * budget.VALUE_BYTES)
            return out, (names, found)

        nothing: dict[str | None, str] = {}
        blocks, (_, found) = turns.fold("inkling", messages, self, (nothing, Notices()), write)
        notes.update(found)
        return blocks

    def _blocks(self, message: Message, author: str, notes: Notices) -> Iterator[str]:
        answers = message.role == "assistant"
        if answers and message.reasoning:
            yield f"{MODEL}{THINKING}{message.reasoning}{END}"
        texts = self._texts(message)
        budget.spend(len(author) * len(texts) * budget.CHAR_BYTES, "a tool's name, repeated")
        for text in texts:
            yield f"{_SPEAKERS[message.role]}{author}{TEXT}{text}{END}"
        if answers:
            yield from (self._call(call, notes) for call in message.tool_calls)
            yield END_TURN

    def _texts(self, message: Message) -> Sequence[str]:
        texts = texts_of(message)
        if self._vllm_quirks and message.role == "tool":
            return ["".join(texts)]
        if len(texts) > 1 or any(texts):
            return texts
        # An empty block stands for a message that would otherwise leave no trace.
        says_more = message.role == "assistant" and (message.reasoning or message.tool_calls)
        return [] if says_more or self._vllm_quirks else [""]

    def _call(self, call: ToolCall, notes: Notices) -> str:
        arguments = cast(Json, fit_arguments(call, _AS_OBJECT, notes))
        # The library sorts the parameters, and leaves the keys inside them as they are.
        shown = self._json(dict(sorted(arguments.items())), sort=self._vllm_quirks)
        return f'{MODEL}{call.name}{CALL}{{"name":{self._json(call.name)},"args":{shown}}}{END}'

    def _unfinished(self, message: Message, notes: Notices) -> str:
        return "".join(self._blocks(message, "", notes)).removesuffix(END_TURN).removesuffix(END)

    def _json(self, value: Any, sort: bool = False, plus: str = "") -> str:
        text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), sort_keys=sort)
        if self._vllm_quirks or not _HAS_EXPONENT.search(text):
            return text
        return _STRING_OR_EXPONENT.sub(lambda found: _like_rust(found, plus), text)


class Inkling2(Inkling):
    """The same prompt in another vocabulary. Only vLLM treats it differently."""

    name = "inkling2"
    model_types = ("inkling2", "inkling2_text", "inkling2_loop", "inkling2_loop_text")

    def matching_vllm(self) -> Self:
        twin = Extension.matching_vllm(self)
        twin._header = ""
        return twin

    def _tools(self, conversation: Conversation, notes: Notices) -> str:
        hidden = self.like_vllm and conversation.tool_choice.mode == "none"
        return "" if hidden else super()._tools(conversation, notes)


def _declaration(tool: Json) -> Json:
    function = tool.get("function")
    function = function if isinstance(function, dict) else tool
    return {
        "description": function.get("description") or "",
        "name": function.get("name"),
        "parameters": function.get("parameters") or {},
        "type": tool.get("type") or "function",
    }


def _like_rust(found: re.Match[str], plus: str) -> str:
    """The library writes 0.00001 and 1e-7, where Python writes 1e-05 and 1e-07."""
    digit, fraction, sign, exponent = found.groups("")
    if not digit:
        return found[0]
    if (sign, exponent) == ("-", "5"):
        return f"0.0000{digit}{fraction}"
    return f"{digit}{fraction and '.'}{fraction}e{plus if sign == '+' else sign}{exponent}"
