"""All that belongs to one model. A server looks one up for each request."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from render_serve.fingerprint.manifest import Manifest
from render_serve.render.renderer import PromptRenderer
from render_serve.reply.reply_format import ReplyFormat


@dataclass(frozen=True)
class ModelIdentity:
    """All that a worker without a tokenizer knows of its model."""

    names: Sequence[str]  # The first is the one that replies carry.
    manifest: Manifest
    parent: str | None = field(default=None, kw_only=True)  # For a LoRA adapter: its base model.
    root: str | None = field(default=None, kw_only=True)  # On a worker: where its weights are from.

    @property
    def base(self) -> str:
        return self.parent or self.names[0]

    @property
    def adapter(self) -> str | None:
        return self.names[0] if self.parent else None


@dataclass(frozen=True)
class ServedModel(ModelIdentity):
    renderer: PromptRenderer  # It also has the context length and the sampling defaults.
    replies: ReplyFormat
