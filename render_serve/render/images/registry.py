"""Finds a model's image processor, as transformers' `AutoProcessor` does."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from render_serve.protocol.errors import SetupError
from render_serve.render.images.idefics3 import idefics3
from render_serve.render.images.processor import ImageProcessor, UnknownProcessor
from render_serve.render.images.qwen import qwen
from render_serve.render.images.settings import FLAG, Settings
from render_serve.render.loading.model_files import Json, read_json

_FAMILIES: dict[str, Callable[[Settings], ImageProcessor]] = {
    "Qwen2VLProcessor": qwen,
    "Qwen2_5_VLProcessor": qwen,
    "Qwen3VLProcessor": qwen,
    "Idefics3Processor": idefics3,
    "SmolVLMProcessor": idefics3,
}


def load_processor(
    folder: Path, config: Json, tokenizer_config: Json, overrides: Mapping[str, Any]
) -> ImageProcessor:
    """Raises `UnknownProcessor` for what we cannot count, and `SetupError` for a bad override."""
    try:
        processor = read_json(folder / "processor_config.json")
        image = processor.get("image_processor") or read_json(folder / "preprocessor_config.json")
    except SetupError as error:
        raise UnknownProcessor(f"the model's processor is unknown: {error}") from error
    files = (processor, image, tokenizer_config, config)
    name = next((f["processor_class"] for f in files if f.get("processor_class")), None)
    if name not in _FAMILIES:
        raise UnknownProcessor(
            f"the model's processor, {name or config.get('model_type')}, "
            "is not one whose tokens we can count"
        )
    settings = Settings(
        name=name,
        config=config,
        tokenizer=tokenizer_config,
        processor=processor,
        image=image,
        overrides=overrides,
    )
    built = _FAMILIES[name](settings)
    if unknown := sorted(overrides.keys() - settings.read):
        raise SetupError(f"{FLAG}: {name} has no setting {unknown[0]!r} that we know")
    return built
