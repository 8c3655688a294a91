"""Loads the models that a server is to serve."""

import logging
from collections.abc import Sequence

from render_serve.api.server_options import ServerOptions
from render_serve.cli.added_models import ModelSpec
from render_serve.pipeline.model import ServedModel
from render_serve.pipeline.renderer import Renderer
from render_serve.protocol.errors import SetupError
from render_serve.render.loading.model_files import load_model_files
from render_serve.render.loading.sharing import SharedTokenizers
from render_serve.render.options import RenderOptions
from render_serve.reply.detection import check_parser_names

logger = logging.getLogger(__name__)


def load_model(model: str, server: ServerOptions, options: RenderOptions) -> ServedModel:
    return load_models([ModelSpec(model, server.served_model_name or (model,), options)])[0]


def load_models(specs: Sequence[ModelSpec]) -> list[ServedModel]:
    found, models = [], []
    for spec in specs:  # Before any is loaded, so that a mistake in the last one fails fast.
        with spec.named_in_errors():
            check_parser_names(spec.options)
            found.append(load_model_files(spec.model, spec.options.revision))
    shared = SharedTokenizers() if len(specs) > 1 else None
    for spec, files in zip(specs, found, strict=True):
        with spec.named_in_errors():
            renderer = Renderer(files, spec.options, shared=shared)
            if not renderer.templates and not renderer.extension.builds_prompt:
                why = "has no chat template: give one with --chat-template"
                raise SetupError(f"{spec.model} {why}")
        models.append(renderer.served_as(*spec.names))
        _log_parsers(models[-1], f"{spec.names[0]}: " if len(specs) > 1 else "")
    return models


def _log_parsers(served: ServedModel, lead: str) -> None:
    calls = served.replies.tool_call_parser or "none (set one with --tool-call-parser)"
    reasoning = served.replies.reasoning_parser or "none"
    logger.info("%stool-call parser: %s; reasoning parser: %s", lead, calls, reasoning)
    for fault in served.replies.faults:
        logger.warning("%sreplies may be misread. %s", lead, fault)
