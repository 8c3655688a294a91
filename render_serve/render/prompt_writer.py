"""A conversation to prompt text: settings, the choice of format, and control tokens."""

import datetime
import functools
import logging
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from typing import NamedTuple

from render_serve.protocol.conversation import Conversation, Notices
from render_serve.protocol.errors import LimitError, RenderError, SetupError, refuse
from render_serve.protocol.rendered import Feature
from render_serve.render import budget, deadline
from render_serve.render.adapt import samples
from render_serve.render.adapt.efforts import fit_effort
from render_serve.render.adapt.images import image_sizes
from render_serve.render.adapt.media import asks_about_media, with_placeholders, without_media
from render_serve.render.adapt.prefill import END_THINK
from render_serve.render.adapt.settings import (
    has_settings,
    note_unread,
    resolve,
    survey,
)
from render_serve.render.adapt.vllm_profile import vllm_settings, vllm_tool
from render_serve.render.escaping.boundaries import boundary_tokens, learn_edits
from render_serve.render.escaping.control_text import MARK, ControlText
from render_serve.render.escaping.marked_prompt import Write, write_marked
from render_serve.render.escaping.token_finder import TextEdits, folding_of
from render_serve.render.formats.extension import Extension
from render_serve.render.formats.template_format import TemplateFormat
from render_serve.render.images.expansion import Expander
from render_serve.render.lengths import LengthCheck
from render_serve.render.loading.tokenizer import ModelTokenizer
from render_serve.render.options import RenderOptions
from render_serve.render.templates.limits import weigh
from render_serve.render.templates.template import ChatTemplate, attempt

logger = logging.getLogger(__name__)

_REQUEST_TEMPLATES = 16  # How many to keep compiled.
_COMPILING_S = 0.1
_WEIGHED_BYTES = 2 << 20  # A smaller body cannot come near the budget before its template runs.


class Written(NamedTuple):
    text: str
    features: set[Feature]
    literal: Sequence[tuple[int, int]] = ()  # Control-token text to encode as ordinary text.
    escaped: bool = False
    images: Sequence[tuple[int, int]] = ()  # Where the text of each one is.


class _Format(NamedTuple):
    template: TemplateFormat | None  # None for an extension that builds the prompt.
    control_text: ControlText


def _afford(chat: Conversation) -> int:
    """Checks the budget before any text is copied or parsed. Returns the number of characters."""
    chars = weigh((chat.messages, chat.tools, chat.documents, chat.chat_template_kwargs))
    budget.require(chars * budget.CHAR_BYTES, "the prompt's text", "messages")
    texts = [c.arguments for m in chat.messages for c in m.tool_calls if type(c.arguments) is str]
    # Without their quotes, so that one broken text cannot hide the next.
    arguments = "".join(texts).encode(errors="replace").replace(b'"', b"")
    budget.spend(budget.json_cost(arguments), "the arguments of tool calls", "messages")
    return chars


class PromptWriter:
    def __init__(
        self,
        sources: Mapping[str, str],
        tokenizer: ModelTokenizer,
        extension: Extension,
        options: RenderOptions,
        images: Expander | None = None,
        no_images: str | None = None,
    ) -> None:
        """`no_images` says why a model that may have a vision tower has no `images`."""
        self._tokenizer = tokenizer
        self._images, self.no_images = images, no_images
        self._extension = extension.matching_vllm() if options.match == "vllm" else extension
        self._options = options
        self._defaults = options.default_chat_template_kwargs or {}
        self._for_request = functools.lru_cache(_REQUEST_TEMPLATES)(self._load_for_request)
        self._formats: dict[str, _Format] = {}
        try:
            self._resolve(Conversation(messages=()), Notices())
        except RenderError as error:
            raise SetupError(f"--default-chat-template-kwargs: {error}") from error
        if extension.builds_prompt:
            self._formats["default"] = self._guarded(None)
        for name, source in () if extension.builds_prompt else sources.items():
            try:
                self._formats[name] = self._load(source)
            except RenderError as error:
                raise SetupError(f"{name}: {error}" if len(sources) > 1 else str(error)) from error
        self.control_tokens = frozenset(
            token for entry in self._formats.values() for token in entry.control_text.tokens
        )
        formats = self._formats.values()
        self.cut_short = next(
            filter(None, (f.template and f.template.cut_short for f in formats)), None
        )
        self.templates = {n: f.template.template for n, f in self._formats.items() if f.template}
        self.image_roles = {
            name: f.template.traits.image_roles for name, f in self._formats.items() if f.template
        }
        if self.templates:
            self._log_unread_defaults()

    def write(
        self,
        request: Conversation,
        date: datetime.date,
        omit_media: bool,
        notes: Notices,
        length_check: LengthCheck | None = None,
    ) -> Written:
        """`length_check` sees a very long prompt before the slow search for control tokens."""
        chars = _afford(request) if budget.body_bytes() > _WEIGHED_BYTES else 0
        tuned = has_settings(request)
        conversation = self._resolve(request, notes) if tuned or self._defaults else request
        features = survey(conversation)
        if tuned:
            features.add(Feature.TEMPLATE_KWARGS)
        if Feature.MEDIA in features:
            mode = self._options.media
            if mode == "placeholder" or (mode == "auto" and not asks_about_media(conversation)):
                conversation = with_placeholders(conversation, notes)
                features.remove(Feature.MEDIA)
            else:
                allowed = omit_media or mode == "omit"
                conversation = without_media(conversation, allowed, notes, self._why_not(request))
        conversation = self._edit(conversation, features, notes)
        may_show = self._images and Feature.PARTS in features
        if sizes := image_sizes(conversation.messages) if may_show else ():
            features.add(Feature.IMAGES)
        template, control_text = self._choose(conversation)
        if tuned and template:
            if conversation.reasoning_effort is None:  # An extension has taken care of it.
                request = replace(request, reasoning_effort=None)
            note_unread(request, template.template.variables, notes)

        def write(chat: Conversation, notes: Notices) -> str:
            return self._text(chat, template, features, date, notes)

        if length_check and length_check.suspects(chars):
            length_check.check(attempt(write, conversation, Notices()) or "")
        if control_text.suspects(conversation):
            written = self._with_control_text(conversation, control_text, write, features, notes)
        else:
            written = Written(write(conversation, notes), features)
        if self._images and sizes:
            text, literal, images = self._images.expand(written.text, written.literal, sizes)
            written = written._replace(text=text, literal=literal, images=images)
        return written

    def _why_not(self, request: Conversation) -> str | None:
        """For an image that is still media."""
        if self._images is None:
            return self.no_images
        if field := request.image_settings:
            return f"a request's {field} is not read: the server has --mm-processor-kwargs"
        return "only a data URL or a base64 source is read: nothing is fetched"

    def has_generation_tags(self, conversation: Conversation) -> bool:
        chosen = self._choose(conversation).template
        return chosen is not None and chosen.template.has_generation_tags

    def _with_control_text(
        self,
        conversation: Conversation,
        control_text: ControlText,
        write: Write,
        features: set[Feature],
        notes: Notices,
    ) -> Written:
        mode = self._options.control_tokens
        if mode == "parse" and self._options.match == "vllm" and self._extension.escapes_all_roles:
            mode = "escape"  # vLLM leaves such a format to its own library, which does so.
        if mode == "parse":
            features = features | {Feature.CONTROL_TEXT}
            # Text would take the place of an image.
            of_images = control_text.of_images if Feature.IMAGES in features else None
            if not (of_images and of_images.suspects(conversation)):
                return Written(write(conversation, notes), features)
            control_text = of_images
        found = Notices()
        marked, where = control_text.mark(conversation, found)
        new_ids = bool(found)
        try:
            prompt = write_marked(marked, None if new_ids else conversation, write, where)
        except RenderError as error:
            raise type(error)(error.message.replace(MARK, ""), param=error.param) from None
        text, literal = control_text.unmark(prompt.text)
        escaped = bool(literal) or new_ids or prompt.disarmed  # Else no token came together.
        token = repr(text[slice(*literal[0])][:80]) if literal else None
        if escaped and mode == "reject":
            shown = f": {token or 'in a call ID'}" if token or new_ids else ""
            refuse(where, f"holds a control token{shown}")
        if token or prompt.disarmed:
            why = f"{token or 'A control token'} in {where} was encoded as plain text."
            notes.add("control_text_escaped", why, where)
        notes.update(prompt.notes | found)
        if escaped:
            features = features | {Feature.CONTROL_TEXT}
        return Written(text, features, literal, escaped)

    def _log_unread_defaults(self) -> None:
        read = {name for template in self.templates.values() for name in template.variables}
        unread = Notices()
        note_unread(Conversation(messages=(), chat_template_kwargs=self._defaults), read, unread)
        for notice in unread.values():
            logger.warning("--default-chat-template-kwargs: %s", notice.message)

    def _resolve(self, request: Conversation, notes: Notices) -> Conversation:
        if self._options.match == "vllm" and not self._extension.builds_prompt:
            return vllm_settings(request, self._defaults)
        return resolve(request, self._defaults, notes)

    def _edit(
        self, conversation: Conversation, features: set[Feature], notes: Notices
    ) -> Conversation:
        if conversation.continue_final_message and conversation.add_generation_prompt:
            raise RenderError(
                "continue_final_message and add_generation_prompt cannot both be true",
                param="add_generation_prompt",
            )
        excludes = self._options.exclude_tools_when_tool_choice_none
        if excludes and conversation.tool_choice.mode == "none":
            conversation = replace(conversation, tools=())
        if type(self._extension) is not Extension:
            if (effort := conversation.reasoning_effort) and self._extension.efforts:
                effort = fit_effort(effort, self._extension.efforts, self._extension.name, notes)
                conversation = replace(conversation, reasoning_effort=effort)
            conversation = self._extension.edit(conversation)
            tools = list(conversation.tools)
            if self._options.match == "vllm" and self._extension.builds_prompt:
                tools = [vllm_tool(tool) for tool in tools]
            tools = [self._extension.serialize_tool(tool) for tool in tools]
            conversation = replace(conversation, tools=tools)
            features |= survey(conversation)
        return conversation

    def _choose(self, conversation: Conversation) -> _Format:
        formats, asked = self._formats, conversation.chat_template
        if not asked:
            name = "tool_use" if conversation.tools and "tool_use" in formats else "default"
            if name in formats:
                return formats[name]
            names = f"default chat template: name one of {', '.join(formats)}"
            raise RenderError(f"the model has no {names if formats else 'chat template'}")
        if asked in formats:
            return formats[asked]
        if self._extension.builds_prompt:
            why = f"the {self._extension.name} prompt format uses no chat template"
        elif not self._options.trust_request_chat_template:
            why = "a request's chat_template needs --trust-request-chat-template"
        else:
            try:
                return self._for_request(asked)
            except RenderError as error:
                raise type(error)(error.message, param="chat_template") from None
        raise RenderError(why, param="chat_template")

    def _text(
        self,
        conversation: Conversation,
        template: TemplateFormat | None,
        features: Set[Feature],
        date: datetime.date,
        notes: Notices,
    ) -> str:
        if template is not None:
            return template.write(conversation, features, date, notes)
        draft = self._extension.build(conversation, date)
        for notice in draft.warnings:  # A plug-in's may be a plain pair.
            notes.add(*notice, getattr(notice, "param", None) or "messages")
        return draft.text

    def _load(self, source: str) -> _Format:
        deadline.expect(_COMPILING_S)
        options = self._options
        template = ChatTemplate(
            source, timeout_s=options.template_timeout, max_chars=options.max_prompt_size
        )
        learned = TemplateFormat(
            template,
            self._tokenizer.special_tokens,
            self._defaults,
            like_vllm=options.match == "vllm",
            think_token=any(t.content == END_THINK for t in self._tokenizer.added_tokens.values()),
            image_placeholder=self._images.processor.placeholder if self._images else None,
        )
        return self._guarded(learned)

    def _load_for_request(self, source: str) -> _Format:
        """A half-probed template is not kept: its IDs would depend on how busy the server was."""
        loaded = self._load(source)
        if loaded.template and loaded.template.cut_short:
            raise LimitError(loaded.template.cut_short)
        return loaded

    def _guarded(self, template: TemplateFormat | None) -> _Format:
        def write(probe: Conversation) -> str:
            probe = self._resolve(probe, Notices())
            return self._text(probe, template, survey(probe), samples.DATE, Notices())

        added = self._tokenizer.added_tokens.values()
        named = set(self._tokenizer.special_tokens.values())
        special = {token.content for token in added if token.special or token.content in named}
        special.update(self._extension.control_tokens)
        image_tokens = set[str]()
        if self._images:
            processor = self._images.processor
            image_tokens = {processor.placeholder, processor.embed}
            special |= image_tokens | (processor.markers & {token.content for token in added})
        edits = TextEdits()
        if template and not template.cut_short:
            try:
                if any(not token.special for token in added):
                    special |= boundary_tokens(write, [token.content for token in added])
                edits = learn_edits(write, template.template.tree)
            except LimitError as error:
                template.cut_short = error.message
        control_text = ControlText(
            special,
            all_roles=self._extension.escapes_all_roles,
            edits=edits,
            folding=folding_of(self._tokenizer.backend, special),
            image_tokens=image_tokens,
        )
        return _Format(template, control_text)
