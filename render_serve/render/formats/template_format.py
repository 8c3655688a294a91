"""A prompt format that is a chat template, with what was learned about it."""

import dataclasses
import datetime
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, TypeAlias

from render_serve.protocol.conversation import Conversation, Json, Notices
from render_serve.protocol.errors import LimitError, RenderError
from render_serve.protocol.rendered import Feature
from render_serve.render.adapt import samples
from render_serve.render.adapt.audit import audit, shows
from render_serve.render.adapt.efforts import LEVELS, fit_effort, learn_efforts
from render_serve.render.adapt.fitting import fit
from render_serve.render.adapt.images import is_image, move_images
from render_serve.render.adapt.open_turn import TurnEnds, learn_ends, open_prompt
from render_serve.render.adapt.prefill import (
    END_THINK,
    continue_prompt,
    continue_reasoning,
    continues_reasoning,
)
from render_serve.render.adapt.probing import learn
from render_serve.render.adapt.settings import template_variables
from render_serve.render.adapt.traits import INSTRUCTION_ROLES, TemplateTraits, texts_of
from render_serve.render.adapt.vllm_profile import VllmProfile
from render_serve.render.templates.template import ChatTemplate, attempt

_Write: TypeAlias = Callable[[TemplateTraits, Notices], str]
# The same object each time, so that the next turn can reuse what was fitted to it.
_lacking = functools.lru_cache(256)(dataclasses.replace)


class TemplateFormat:
    def __init__(
        self,
        template: ChatTemplate,
        special_tokens: Mapping[str, str],
        default_kwargs: Mapping[str, Any],
        *,
        like_vllm: bool = False,
        think_token: bool = False,
        image_placeholder: str | None = None,
    ) -> None:
        self.template = template
        self._special_tokens = special_tokens
        self._vllm = VllmProfile(template) if like_vllm else None
        self._has_tags = think_token or END_THINK in template.source
        self._efforts: Mapping[bool | None, Sequence[str]] = {}
        self._ends = TurnEnds()
        self.traits = TemplateTraits()
        try:
            self.cut_short = self._learn({**special_tokens, **default_kwargs}, image_placeholder)
        except LimitError as error:
            self.cut_short = error.message

    def _learn(self, usual: Json, image_placeholder: str | None) -> str | None:
        """Returns the limit that cut probing short, if one did."""

        def run(variables: Json) -> str:
            given = {**usual, "add_generation_prompt": True, **variables}
            return self.template.render(given, samples.DATE)

        def probe(chat: Conversation, _: Notices | None = None) -> str:
            fitted = fit(chat, frozenset(), self.traits, Notices())
            opens = {"documents": None, "add_generation_prompt": chat.opens_reply}
            return run(fitted | template_variables(chat) | opens)

        question = Conversation(messages=[samples.ASK])
        if usual.get("reasoning_effort") in LEVELS and attempt(probe, question) is None:
            del usual["reasoning_effort"]  # Requests will get another, so probes must not fail.
        self.traits, cut_short = learn(run, image_placeholder)
        if not (cut_short or self._vllm):
            self._ends = learn_ends(probe, question)
            if "reasoning_effort" in self.template.variables:
                self._efforts = learn_efforts(probe)
        return cut_short

    def write(
        self,
        conversation: Conversation,
        features: Set[Feature],
        date: datetime.date,
        notes: Notices,
    ) -> str:
        """The prompt for a conversation whose settings are resolved and whose media is gone."""
        if Feature.IMAGES in features and not self.traits.image_roles:
            raise RenderError("the chat template shows no images", param="messages")
        if (effort := conversation.reasoning_effort) and self._efforts:
            taken = self._efforts[conversation.thinking]
            if effort not in taken:
                effort = fit_effort(effort, taken, "The template", notes)
                conversation = dataclasses.replace(conversation, reasoning_effort=effort)
        in_reasoning = not self._vllm and continues_reasoning(conversation)
        present = {*features, Feature.TOOL_HISTORY} if in_reasoning else features  # It may add one.

        def write(traits: TemplateTraits, notes: Notices) -> str:
            def render(chat: Conversation, notes: Notices = notes) -> str:
                vllm = self._vllm
                if vllm and Feature.IMAGES in features:  # vLLM would fail on such an image.
                    moved = move_images(chat.messages, traits, notes)
                    chat = dataclasses.replace(chat, messages=moved)
                fitted = vllm.fit(chat, notes) if vllm else fit(chat, present, traits, notes)
                opens = {"add_generation_prompt": chat.opens_reply}
                return self.template.render({**fitted, **self._settings(chat), **opens}, date)

            if in_reasoning:
                text = continue_reasoning(conversation, render, self._has_tags, notes)
            elif conversation.continue_final_message:
                text = continue_prompt(conversation, render, notes)
            elif conversation.opens_reply and not self._vllm:
                text = open_prompt(conversation, render, self._ends, notes)
            else:
                text = render(conversation)
            audit(conversation, text, traits, notes)
            return text

        found = Notices()
        try:
            text = write(self.traits, found)
        except RenderError as error:
            text, found = self._retry(write, features, error)
        if "text_dropped" in found and not self._vllm and _lacks_system(conversation, text):
            without_system = _first_success(write, [_lacking(self.traits, system=False)])
            text, found = without_system or (text, found)
        notes.update(found)
        return text

    def _settings(self, conversation: Conversation) -> Json:
        documents = conversation.documents
        own = conversation.chat_template_kwargs if self._vllm else template_variables(conversation)
        return {
            **self._special_tokens,
            "documents": None if documents is None else list(documents),
            **own,
        }

    def _retry(
        self,
        write: _Write,
        features: Set[Feature],
        error: RenderError,
    ) -> tuple[str, Notices]:
        """A history that the template refuses would otherwise fail on every later turn too."""
        if self._vllm or isinstance(error, LimitError) or error.param == "continue_final_message":
            raise error
        outcome = _first_success(write, _plainer(self.traits, features))
        if outcome is None:
            raise error
        outcome[1].add("template_refused", f"Rendered in a plainer form, because {error.message}")
        return outcome


def _first_success(write: _Write, choices: Iterable[TemplateTraits]) -> tuple[str, Notices] | None:
    for traits in choices:
        if (text := attempt(write, traits, notes := Notices())) is not None:
            return text, notes
    return None


def _plainer(traits: TemplateTraits, features: Set[Feature]) -> Iterator[TemplateTraits]:
    """Traits that ask less and less of the template."""
    flat = _lacking(
        traits,
        part_roles=frozenset(),
        system_run=False,
        late_system=False,
        developer=False,
        late_developer=False,
        repeats=False,
        assistant_first=False,
        calls=False,
        results=False,
    )
    if Feature.TOOLS in features:
        yield _lacking(traits, complete_tools=True)
        yield _lacking(traits, tools=False)
    yield _lacking(traits, empty_turns=False)
    yield flat
    if Feature.TOOLS in features:
        yield _lacking(flat, tools=False)


def _lacks_system(conversation: Conversation, text: str) -> bool:
    """Mistral's templates, for one, show the system turn only if a user speaks last."""
    first = conversation.messages[0]
    parts = texts_of(first) if first.role in INSTRUCTION_ROLES else ()
    texts = (part.strip() for part in parts if not is_image(part))
    ends = [end for piece in texts if piece for end in (piece[:40], piece[-40:])]
    return bool(ends) and not any(shows(text, end) for end in ends)
