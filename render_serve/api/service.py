"""What one process serves: the parts that its routes are built from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from render_serve.api.options import ServerOptions
from render_serve.api.prompts import PromptSource
from render_serve.fingerprint.manifest import Manifest
from render_serve.protocol.engine import TokenEngine
from render_serve.render.output.reply_format import ReplyFormat
from render_serve.render.renderer import Renderer


@dataclass(frozen=True)
class TextSide:
    """Everything that knows about text. A worker that runs on token IDs alone has none."""

    renderer: Renderer
    replies: ReplyFormat
    prompts: PromptSource


@dataclass(frozen=True, kw_only=True)
class Service:
    role: Literal["renderer", "router", "worker"]
    model_names: Sequence[str]  # The first is the one that replies carry.
    manifest: Manifest
    options: ServerOptions
    text: TextSide | None = None
    engine: TokenEngine | None = None  # None on the render service.
