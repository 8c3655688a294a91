"""The library's entrance: a model's files to a renderer with a fingerprint."""

import datetime
import os
from collections.abc import Callable
from typing import Any, Self

from render_serve.dialects.registry import CHAT, find_dialect
from render_serve.pipeline.body import body_of
from render_serve.pipeline.identity import build_manifest
from render_serve.pipeline.model import ServedModel
from render_serve.pipeline.prepare import PrepareOptions, prepare
from render_serve.protocol.conversation import Json
from render_serve.protocol.rendered import Rendered
from render_serve.render.loading.model_files import ModelFiles, load_model_files
from render_serve.render.loading.sharing import SharedTokenizers
from render_serve.render.malloc import release_free_memory
from render_serve.render.options import RenderOptions
from render_serve.render.renderer import PromptRenderer, utc_today
from render_serve.reply.reply_format import ReplyFormat


class Renderer(PromptRenderer):
    """Turns requests into token IDs, as a render service would. Safe to share between threads."""

    def __init__(
        self,
        files: ModelFiles,
        options: RenderOptions,
        today: Callable[[], datetime.date] = utc_today,
        shared: SharedTokenizers | None = None,
    ) -> None:
        super().__init__(files, options, today, shared)
        self._replies = ReplyFormat(self)
        self.fingerprint = build_manifest(self, self._replies)
        self.digest = self.fingerprint.digest if self.fingerprint.complete else None
        release_free_memory()

    @classmethod
    def from_pretrained(cls, model: str | os.PathLike[str], **options: Any) -> Self:
        """Loads a hub model or a folder. Keywords mirror the flags. Raises `SetupError`."""
        settings = RenderOptions.from_keywords(options)
        return cls(load_model_files(os.fspath(model), settings.revision), settings)

    def served_as(self, *names: str) -> ServedModel:
        return ServedModel(names or (self.files.name,), self.fingerprint, self, self._replies)

    def render(self, request: Json) -> Rendered:
        """Renders an OpenAI chat body. Raises `RenderError`."""
        return self.render_request(CHAT.path, request)[0]

    def render_request(self, path: str, body: Json) -> list[Rendered]:
        """Renders each prompt of a body for the API at `path`, such as /v1/messages."""
        prepared = prepare(
            self.served_as(), find_dialect(path).path, body_of(body), PrepareOptions("prompt")
        )
        for rendered in prepared.rendered:
            rendered.warnings = tuple(prepared.warnings(rendered))
        return prepared.rendered
