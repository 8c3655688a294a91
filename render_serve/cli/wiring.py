"""Start-up steps that the three servers share."""

from collections.abc import Sequence

from render_serve.api.options import ServerOptions
from render_serve.api.prompts import LocalPrompts
from render_serve.api.service import TextSide
from render_serve.protocol.errors import SetupError
from render_serve.render.model_files import load_model_files
from render_serve.render.options import RenderOptions
from render_serve.render.output.reply_format import ReplyFormat
from render_serve.render.renderer import Renderer


def model_names(model: str, options: ServerOptions) -> Sequence[str]:
    return options.served_model_name or (model,)


def load_text_side(model: str, options: RenderOptions) -> TextSide:
    renderer = Renderer(load_model_files(model, options.revision), options)
    if not renderer.templates and not renderer.extension.builds_prompt:
        raise SetupError(f"{model} has no chat template: give one with --chat-template")
    return TextSide(renderer, ReplyFormat(renderer), LocalPrompts(renderer))
