"""Loads the model that a server is to serve."""

import logging

from render_serve.api.server_options import ServerOptions
from render_serve.pipeline.model import ServedModel
from render_serve.pipeline.renderer import Renderer
from render_serve.protocol.errors import SetupError
from render_serve.render.loading.model_files import load_model_files
from render_serve.render.options import RenderOptions
from render_serve.reply.detection import check_parser_names

logger = logging.getLogger(__name__)


def load_model(model: str, server: ServerOptions, options: RenderOptions) -> ServedModel:
    check_parser_names(options)
    renderer = Renderer(load_model_files(model, options.revision), options)
    if not renderer.templates and not renderer.extension.builds_prompt:
        raise SetupError(f"{model} has no chat template: give one with --chat-template")
    served = renderer.served_as(*server.served_model_name)
    calls = served.replies.tool_call_parser or "none (set one with --tool-call-parser)"
    reasoning = served.replies.reasoning_parser or "none"
    logger.info("tool-call parser: %s; reasoning parser: %s", calls, reasoning)
    for fault in served.replies.faults:
        logger.warning("replies may be misread. %s", fault)
    return served
