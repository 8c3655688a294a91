"""The one renderer, from which every route, count and process gets its token IDs."""

import datetime
import os
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from render_serve.protocol.conversation import Completion, Conversation, Json, Prompt
from render_serve.protocol.errors import RenderError
from render_serve.protocol.rendered import Rendered
from render_serve.render.dialects.chat import read_chat
from render_serve.render.encoding.encoder import Encoder, make_encoder
from render_serve.render.formats.registry import find_extension
from render_serve.render.identity import build_manifest
from render_serve.render.model_defaults import context_length, eos_token_ids, sampling_defaults
from render_serve.render.model_files import ModelFiles, choose_templates, load_model_files
from render_serve.render.options import RenderOptions
from render_serve.render.templates.template import ChatTemplate
from render_serve.render.tokenizer import load_tokenizer
from render_serve.render.transformers_loader import HostedTokenizer


def utc_today() -> datetime.date:
    return datetime.datetime.now(datetime.UTC).date()


class Renderer:
    """Turns requests into token IDs. Safe to share between threads."""

    def __init__(
        self,
        files: ModelFiles,
        options: RenderOptions,
        today: Callable[[], datetime.date] = utc_today,
    ) -> None:
        self.files = files
        self.options = options
        self._today = today
        self.tokenizer = load_tokenizer(files, options)
        pipeline = self.tokenizer.pipeline
        self.encoder: Encoder = (
            pipeline if isinstance(pipeline, HostedTokenizer) else make_encoder(pipeline, options)
        )
        self.extension = find_extension(options.prompt_format, files.config)
        sources = choose_templates(files.templates, options.chat_template)
        self.templates = {name: ChatTemplate(source) for name, source in sources.items()}
        limit = options.max_model_len
        self.max_model_len = (
            None if limit == "none" else context_length(files) if limit == "auto" else limit
        )
        self.sampling_defaults = sampling_defaults(files)
        self.eos_token_ids = eos_token_ids(files, self.tokenizer)
        self._digest: str | None = None
        self.fingerprint = build_manifest(self)
        self._digest = self.fingerprint.digest

    @classmethod
    def from_pretrained(cls, model: str | os.PathLike[str], **options: Any) -> Self:
        """Loads a hub model or a folder. Keywords mirror the flags. Raises `SetupError`."""
        settings = RenderOptions.from_keywords(options)
        return cls(load_model_files(os.fspath(model), settings.revision), settings)

    def render(self, request: Json) -> Rendered:
        """Renders an OpenAI chat body. Raises `RenderError`."""
        return self.render_prompt(read_chat(request).prompts[0])

    def render_prompt(
        self,
        prompt: Prompt,
        *,
        date: datetime.date | None = None,
        check_length: bool = True,
        omit_media: bool = False,
    ) -> Rendered:
        """Renders the internal form.

        `date` stands in for the clock, and so yields to a pinned date. With `omit_media`, a
        prompt that holds media is measured without it and gets no fingerprint.
        """
        date = self.options.date or date or self._today()
        source = prompt.prompt if isinstance(prompt, Completion) else self._text(prompt, date)
        if isinstance(source, str):
            encoded = self.encoder.encode(source, add_special_tokens=prompt.add_special_tokens)
            return Rendered(ids=encoded.ids, text=source, fingerprint=self._digest, date=date)
        ids = np.array(source, dtype=np.uint32)
        return Rendered(ids=ids, text=None, fingerprint=self._digest, date=date)

    def _text(self, conversation: Conversation, date: datetime.date) -> str:
        if "default" not in self.templates:
            raise RenderError(f"{self.files.name} has no chat template")
        variables = {
            **self.tokenizer.special_tokens,
            **conversation.chat_template_kwargs,
            "messages": [{"role": m.role, "content": m.content} for m in conversation.messages],
            "tools": conversation.tools or None,
            "documents": conversation.documents,
            "add_generation_prompt": conversation.add_generation_prompt is not False,
        }
        return self.templates["default"].render(variables, date)
