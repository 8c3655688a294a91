"""Learns a template's `TemplateTraits` by rendering probes through it.

A probe passes if every mark in it reaches the prompt. Each trait takes the least intrusive value
under which its probes pass, so a conversation is changed only where the template would fail on it
or lose some of it.
"""

import re
from collections.abc import Callable, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from typing import Any

from render_serve.protocol.conversation import Conversation, Json, Message, Notices, ToolCall
from render_serve.protocol.errors import LimitError
from render_serve.render.adapt import samples
from render_serve.render.adapt.fitting import fit
from render_serve.render.adapt.images import image_tag
from render_serve.render.adapt.samples import (
    ANSWER,
    ARGUMENTS,
    ASK,
    ASK_AGAIN,
    CALL,
    MARKS,
    RESULT,
    SYSTEM,
    calling,
    mark,
    result,
    turn,
)
from render_serve.render.adapt.settings import survey
from render_serve.render.adapt.tool_calls import to_json
from render_serve.render.adapt.traits import (
    INSTRUCTION_ROLES,
    STANDARD_ROLES,
    IdForm,
    TemplateTraits,
)
from render_serve.render.templates.template import attempt

_PRINTED_PART = re.compile(r"""['"]type['"]: ?['"](text|thinking|image)['"]""")
_CALL_MARKERS = ("<|tool_call|>", "[TOOL_CALLS]")
_OTHER_REASONING_KEYS = ("tool_plan", "thought", "thoughts")
_MADE_UP_ROLE = "bystander"


def learn(
    render: Callable[[Json], str], placeholder: str | None = None
) -> tuple[TemplateTraits, str | None]:
    """The traits, and the limit that cut probing short if one did.

    `render` runs the template on the given variables, or raises `RenderError`. `placeholder` is
    the token that stands for an image, if the model has one.
    """
    prober = _Prober(render)
    try:
        if not prober.learn_content():
            return TemplateTraits(), None  # It shows no plain chat, so nothing can be learned.
        prober.learn_order()
        prober.learn_instructions()
        prober.learn_tools()
        prober.learn_calls()
        prober.learn_reasoning()
        prober.learn_parts()
        if placeholder:
            prober.learn_images(placeholder)
        prober.learn_losses()
    except LimitError as error:  # Each further probe could take as long.
        return prober.traits, error.message
    return prober.traits, None


class _Prober:
    def __init__(self, render: Callable[[Json], str]) -> None:
        self._render = render
        self._tools: Sequence[Json] = ()  # Sent with every probe from `learn_tools` on.
        self.traits = TemplateTraits()

    def learn_content(self) -> bool:
        user = frozenset({"user"})
        forms: list[Json] = [
            {"wrapped_roles": roles, "tool_list": tool_list}
            for tool_list in (False, True)
            for roles in (frozenset(), STANDARD_ROLES, user, STANDARD_ROLES - user)
        ]
        forms.append({"needs_reasoning": True})
        return self._adopt(forms, [ASK, ANSWER, ASK_AGAIN]) or self._adopt(forms, [ASK])

    def learn_order(self) -> None:
        twice = [ASK, ANSWER, turn("assistant", "more"), ASK_AGAIN]
        self._set(repeats=self._whole([ASK, ASK_AGAIN]) and self._whole(twice))
        self._adopt([{}, {"assistant_first": False}], [ANSWER, ASK])

    def learn_instructions(self) -> None:
        more = turn("system", "more")
        self._learn_wrapping({"system", "developer"}, [SYSTEM, ASK], SYSTEM)
        self._set(system=self._whole([SYSTEM, ASK]))
        self._set(system_run=self._whole([SYSTEM, more, ASK]))
        self._set(late_system=self.traits.system and self._in_place(more))
        developer = turn("developer", "more")
        knows_role = self._whole([developer, ASK]) and not self._same_as_made_up([developer, ASK])
        self._set(developer=self.traits.system and knows_role)
        self._set(developer_run=self._whole([SYSTEM, developer, turn("developer", "last"), ASK]))
        self._set(
            late_developer=self.traits.developer
            and self._in_place(developer)
            and not self._same_as_made_up([ASK, ANSWER, developer, ASK_AGAIN])
        )

    def learn_tools(self) -> None:
        documents = Conversation(messages=[ASK], documents=[samples.DOCUMENT])
        self._set(documents=mark("document") in self._write(documents, self.traits))
        self._tools = [samples.TOOL]
        alone, with_system = (
            {mark("purpose"), mark("key")} <= self._marks(talk) for talk in ([ASK], [SYSTEM, ASK])
        )
        self._set(
            tools=alone or with_system,
            system_for_tools=None if alone == with_system else with_system,
        )
        text = self._text([ASK])
        self._set(call_marker=next((m for m in _CALL_MARKERS if m in text), None))
        # From here on, a mark can come from the messages only.
        self._tools = [samples.tool({"word": {"type": "string", "description": "A word."}})]

    def learn_calls(self) -> None:
        self._learn_wrapping({"tool"}, [ASK, CALL, RESULT], RESULT)
        forms = [
            {"results": results, "named_results": named, "arguments": arguments}
            for results in (True, False)
            for named in (False, True)
            for arguments in ("object", "text")
        ]
        if self._adopt(forms, [ASK, CALL, RESULT]):
            self._learn_arguments()
            self._learn_call_turns()
        else:
            self._set(calls=False)
            talk = [ASK, CALL, RESULT, ANSWER, ASK_AGAIN]
            # A template that knows only the user would put a result in the assistant's mouth.
            as_answer = [m._replace(role="assistant") if m is RESULT else m for m in talk]
            as_own = self._text(talk, repeats=True) != self._text(as_answer, repeats=True)
            self._set(results=self._whole(talk) and as_own)
        ids = [{"call_ids": form} for form in ("any", "present", "nine")]
        long_id = "call_0123456789abcdef"
        self._adopt(
            ids,
            *(
                [ASK, calling(ARGUMENTS, ids=(call_id,)), result("result", call_id)]
                for call_id in (None, "c1", long_id)
            ),
        )
        if self.traits.calls and self.traits.call_ids != "nine":
            self._set(id_form=self._id_form())
        self._adopt([{"bridge": b} for b in (None, "", " ")], [ASK, CALL, RESULT, ASK_AGAIN])

    def learn_reasoning(self) -> None:
        reasoned = mark("thought")
        probes = (
            [ASK, CALL._replace(reasoning=reasoned), RESULT],
            [ASK, ANSWER._replace(reasoning=reasoned), ASK_AGAIN],
        )
        if not any(map(self._whole, probes)):
            self._set(reasoning_part=any(self._whole(p, reasoning_part=True) for p in probes))

    def learn_parts(self) -> None:
        talk = [SYSTEM, ASK, ANSWER, turn("system", "more"), ASK_AGAIN]
        spoken = CALL._replace(content=mark("aside"))
        developer = [turn("developer", "more"), ASK]
        probes = [[ASK, ANSWER, ASK_AGAIN], talk, developer, [SYSTEM, ASK, spoken, RESULT]]
        roles = set()
        for role in STANDARD_ROLES:
            as_parts = replace(self.traits, part_roles=frozenset({role}))
            if all(self._same_in_parts(probe, role, as_parts) for probe in probes):
                roles.add(role)
        self._set(part_roles=frozenset(roles))

    def learn_images(self, placeholder: str) -> None:
        """Results come in the wrong order, since a step or the template may sort them."""

        def shown(message: Message) -> Message:
            return message._replace(content=(image_tag(1, 1), str(message.content)))

        def in_order(role: str, talk: Sequence[Message]) -> bool:
            marks = [m.content[1] for m in talk if isinstance(m.content, tuple)]
            traits = replace(self.traits, image_roles=frozenset({"user", role}))
            text = self._write(Conversation(messages=talk, tools=self._tools), traits)
            found = re.findall("|".join([re.escape(placeholder), *map(str, marks)]), text)
            wanted = [piece for mark in marks for piece in (placeholder, mark)]
            return found == wanted and not _PRINTED_PART.search(text)

        ask, again = shown(ASK), shown(ASK_AGAIN)
        results = shown(result("other", "ghiJKL456")), shown(RESULT)
        talks = {
            "user": [SYSTEM, ask, ANSWER, again],
            "assistant": [ask, shown(ANSWER), again],
            "tool": [ask, calling(ARGUMENTS, ARGUMENTS), *results, ANSWER, again],
            **{
                role: [shown(turn(role, "rules")), ask, ANSWER, shown(turn(role, "more")), again]
                for role in INSTRUCTION_ROLES
            },
        }
        roles = frozenset(role for role, talk in talks.items() if in_order(role, talk))
        self._set(image_roles=roles if "user" in roles else frozenset())

    def learn_losses(self) -> None:
        """Decides only how closely a prompt is checked, so a limit that it meets does no harm."""
        with suppress(LimitError):
            self._set(whole_calls=self._whole(samples.DEEP_CALLS))
            self._tools = samples.DEEP_TOOLS
            marks = set(MARKS.findall(repr(self._tools)))
            self._set(whole_schemas=marks <= self._marks([ASK]) & self._marks([SYSTEM, ASK]))

    def _learn_wrapping(self, roles: Set[str], talk: Sequence[Message], said: Message) -> None:
        """A template may read parts in some roles and strings in others."""
        for wrapped in (self.traits.wrapped_roles, self.traits.wrapped_roles ^ roles):
            for form in ("object", "text"):
                if said.content in self._marks(talk, wrapped_roles=wrapped, arguments=form):
                    self._set(wrapped_roles=wrapped)
                    return

    def _learn_arguments(self) -> None:
        sent = to_json(ARGUMENTS)
        as_object, as_text = (
            self._text([ASK, calling(value), RESULT], arguments="either")
            for value in (ARGUMENTS, sent)
        )
        if as_object == as_text:
            self._set(arguments="either")
        elif sent in as_text and repr(ARGUMENTS) in as_object:
            self._set(arguments="text")
        broken = f'{{"key": "{mark("cut")}'
        text = self._text([ASK, calling(broken), RESULT])
        self._set(verbatim_arguments=self.traits.arguments != "object" and broken in text)

    def _learn_call_turns(self) -> None:
        self._adopt([{}, {"call_first": False}], [CALL, RESULT])
        both = calling(ARGUMENTS, {"word": mark("second")})
        self._set(parallel_calls=self._whole([ASK, both, RESULT, result("other", "ghiJKL456")]))
        reasoned = CALL._replace(reasoning=mark("thought"))
        keys = [{}, *({"reasoning_keys": (key,)} for key in _OTHER_REASONING_KEYS)]
        reasons = self._adopt(keys, [ASK, reasoned, RESULT])
        spoken = CALL._replace(content=mark("aside"))
        self._adopt([{}, {"text_with_calls": False}], [ASK, spoken, RESULT])
        if reasons:
            spoken = reasoned._replace(content=mark("aside"))
            self._adopt([{}, {"text_with_reasoned_calls": False}], [ASK, spoken, RESULT])
        else:
            self._set(text_with_reasoned_calls=self.traits.text_with_calls)

    def _id_form(self) -> IdForm | None:
        """None if any IDs will do: the template ignores them, or prints them beside the names."""
        name, ids = mark("name"), [mark(f"id{letter}") for letter in "abc"]

        def rounds(one: str, two: str, three: str) -> str:
            calls = [
                ToolCall(i, name + end, ARGUMENTS)
                for i, end in ((one, ""), (two, "s"), (three, ""))
            ]
            first, second = (CALL._replace(tool_calls=tuple(c)) for c in (calls[:2], calls[2:]))
            results = result("one", one), result("two", two), result("three", three)
            return self._text([ASK, first, *results[:2], second, results[2]])

        text = rounds(*ids)
        own = re.findall(rf"([\w.]*?){name}s?([:_.-])(\d)", text)
        if ids[0] not in text:
            if len(own) == 2 * len(ids):
                return IdForm("never", by_order=True)
            return None if text == rounds(*ids[:1] * 3) else IdForm("never")
        if name not in text:  # The model can name a tool only in the ID.
            return IdForm("as sent")
        numbers = "".join(number for _, _, number in own)
        if numbers not in ("010", "012") or text.count(ids[0]) > 1:
            return None
        prefix, separator, _ = own[0]
        return IdForm("in results", prefix, separator, per_turn=numbers == "010")

    def _in_place(self, late: Message) -> bool:
        """Whether a turn in mid-conversation is shown where it stands."""
        talk = [ASK, ANSWER, late, ASK_AGAIN]
        order = [message.content for message in talk]
        found = [m for m in MARKS.findall(self._text(talk)) if m in order]
        return found == order and self._whole([SYSTEM, *talk])

    def _same_as_made_up(self, messages: Sequence[Message]) -> bool:
        """A template that takes any role at all has not been trained on this one."""
        other = [m._replace(role=_MADE_UP_ROLE) if m.role == "developer" else m for m in messages]
        text = self._text(other).lower().replace(_MADE_UP_ROLE, "developer")
        return text == self._text(messages).lower()

    def _same_in_parts(
        self, messages: Sequence[Message], role: str, as_parts: TemplateTraits
    ) -> bool:
        split = [
            m._replace(content=(str(m.content), mark("tail" + "s" * i))) if m.role == role else m
            for i, m in enumerate(messages)
        ]
        for tools in (self._tools, ()):
            conversation = Conversation(messages=split, tools=tools)
            text, joined = (self._write(conversation, traits) for traits in (as_parts, self.traits))
            if _PRINTED_PART.search(text) or MARKS.findall(text) != MARKS.findall(joined):
                return False
        return True

    def _adopt(self, choices: Sequence[Json], *probes: Sequence[Message]) -> bool:
        """Takes the first choice under which all probes pass, if there is one."""
        for changes in choices:
            if all(self._whole(probe, **changes) for probe in probes):
                self._set(**changes)
                return True
        return False

    def _set(self, **changes: Any) -> None:
        self.traits = replace(self.traits, **changes)

    def _whole(self, messages: Sequence[Message], **changes: Any) -> bool:
        return set(MARKS.findall(repr(messages))) <= self._marks(messages, **changes)

    def _marks(self, messages: Sequence[Message], **changes: Any) -> set[str]:
        """None at all if the template prints a part as Python or JSON."""
        text = self._text(messages, **changes)
        return set() if _PRINTED_PART.search(text) else set(MARKS.findall(text))

    def _text(self, messages: Sequence[Message], **changes: Any) -> str:
        conversation = Conversation(messages=messages, tools=self._tools)
        return self._write(conversation, replace(self.traits, **changes))

    def _write(self, conversation: Conversation, traits: TemplateTraits) -> str:
        """Empty if the template refuses."""
        variables = fit(conversation, survey(conversation), traits, Notices())
        return attempt(self._render, {**variables, "documents": conversation.documents}) or ""
