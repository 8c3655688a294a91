"""Whether a model's images are rendered, and what the fingerprint says of them."""

import hashlib
import logging
from collections.abc import Mapping, Set
from contextlib import suppress
from typing import Any

from render_serve.render.adapt.media import reads_only_text
from render_serve.render.images.processor import ImageProcessor, UnknownProcessor
from render_serve.render.images.registry import load_processor
from render_serve.render.loading.model_files import ModelFiles
from render_serve.render.options import RenderOptions

logger = logging.getLogger(__name__)

# Part of the fingerprint. Raise it with any change that can alter an image's tokens or its place.
IMAGE_RULES_VERSION = 1
_SIZES = ((1, 1), (64, 48), (333, 777), (1920, 1080), (1080, 2400), (8000, 6000))


def find_processor(
    files: ModelFiles, options: RenderOptions, builds_prompt: bool
) -> ImageProcessor | str:
    """Or else why no image is rendered."""
    overrides = options.mm_processor_kwargs or {}
    try:
        if options.media != "auto":
            raise UnknownProcessor(f"the server has --media {options.media}")
        if reads_only_text(files.config):
            raise UnknownProcessor("the model reads only text")
        processor = load_processor(files.folder, files.config, files.tokenizer_config, overrides)
        if builds_prompt:
            raise UnknownProcessor("the model's prompt format, which is code, shows no images")
    except UnknownProcessor as error:
        return str(error)
    return processor


def log_no_images(files: ModelFiles, options: RenderOptions, why: str | None) -> None:
    """Only where an operator would expect them."""
    if options.mm_processor_kwargs or (options.media == "auto" and "vision_config" in files.config):
        logger.warning("the images of %s are not rendered: %s", files.name, why)


def image_facts(processor: ImageProcessor, roles: Mapping[str, Set[str]]) -> dict[str, Any]:
    """`roles` has, for each template, those in which it shows images."""
    expansions = hashlib.sha256()
    for size in _SIZES:
        with suppress(ValueError):
            expansions.update(processor.expand(*size).encode())
        expansions.update(b"\0")
    return {
        **processor.settings,
        "tokens": [processor.placeholder, processor.embed],
        "roles": {name: sorted(roles[name]) for name in sorted(roles)},
        "rules": IMAGE_RULES_VERSION,
        "expansions": expansions.hexdigest()[:16],
    }
