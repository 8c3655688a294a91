"""Finds a model's image processor, as transformers' `AutoProcessor` does."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from render_serve.protocol.conversation import Json
from render_serve.protocol.errors import SetupError
from render_serve.render.images.gemma import gemma3, gemma4
from render_serve.render.images.idefics3 import idefics3
from render_serve.render.images.internvl import internvl
from render_serve.render.images.kimi import kimi
from render_serve.render.images.llama4 import llama4
from render_serve.render.images.llava import llava
from render_serve.render.images.pixtral import pixtral
from render_serve.render.images.processor import ImageProcessor, UnknownProcessor
from render_serve.render.images.qwen import glm, qwen
from render_serve.render.images.settings import FLAG, Settings
from render_serve.render.loading.model_files import read_json


class _Family(NamedTuple):
    build: Callable[[Settings], ImageProcessor]
    image_processors: str  # The classes that it may hold, less `ImageProcessor`.
    model_types: str = ""  # Those that have it where no file names a processor.


_FAMILIES = {
    "Qwen2VLProcessor": _Family(qwen, "Qwen2VL", "qwen2_vl"),
    "Qwen2_5_VLProcessor": _Family(qwen, "Qwen2VL Qwen2_5_VL", "qwen2_5_vl"),
    "Qwen3VLProcessor": _Family(qwen, "Qwen2VL", "qwen3_vl qwen3_vl_moe qwen3_5 qwen3_5_moe"),
    "Glm4vProcessor": _Family(glm, "Glm4v Glm46V", "glm4v glm4v_moe"),
    "Glm46VProcessor": _Family(glm, "Glm4v Glm46V", "glm46v"),
    "Kimi_K25Processor": _Family(kimi, "Kimi_K25", "kimi_k25"),
    "KimiK25Processor": _Family(kimi, "KimiK25VisionProcessor"),  # Moonshot's own code.
    "Gemma3Processor": _Family(gemma3, "Gemma3", "gemma3"),
    "Gemma4Processor": _Family(gemma4, "Gemma4", "gemma4"),
    "Gemma4UnifiedProcessor": _Family(gemma4, "Gemma4Unified", "gemma4_unified"),
    "Llama4Processor": _Family(llama4, "Llama4", "llama4"),
    "PixtralProcessor": _Family(pixtral, "Pixtral", "mistral3 pixtral"),
    "Idefics3Processor": _Family(idefics3, "Idefics3 SmolVLM", "idefics3"),
    "SmolVLMProcessor": _Family(idefics3, "Idefics3 SmolVLM", "smolvlm"),
    "InternVLProcessor": _Family(internvl, "GotOcr2", "internvl"),
    "LlavaProcessor": _Family(llava, "CLIP Llava Siglip", "llava"),
}
# Overrides for other media, for the values of pixels, or for where the work is done.
_HARMLESS = re.compile(
    r".*(video|audio|frame|fps|duration).*|sampling_rate|use_fast|backend|device|disable_grouping"
    r"|do_(rescale|normalize|convert_rgb)|image_(mean|std)|rescale_factor|resample"
)


def load_processor(
    folder: Path, config: Json, tokenizer_config: Json, overrides: Mapping[str, Any]
) -> ImageProcessor:
    """Raises `UnknownProcessor` for what we cannot count, and `SetupError` for a bad override."""
    try:
        processor = read_json(folder / "processor_config.json")
        image = processor.get("image_processor")
        if not isinstance(image, dict):
            image = read_json(folder / "preprocessor_config.json")
    except SetupError as error:
        raise UnknownProcessor(f"the model's processor is unknown: {error}") from error
    name = _name(config, processor, image, tokenizer_config)
    _check_image_processor(name, image)
    settings = Settings(
        name=name,
        tokenizer=tokenizer_config,
        processor=processor,
        image=image,
        overrides=_flattened(overrides),
    )
    built = _FAMILIES[name].build(settings)
    for key in settings.overrides:
        if key not in settings.read and not _HARMLESS.fullmatch(key):
            raise SetupError(f"{FLAG}: {key!r} is not a setting of {name} that we can follow")
    return built


def _name(config: Json, *files: Json) -> str:
    model_type = config.get("model_type")
    if model_type == "internvl_chat":
        # Some ship the conversion's files too, which no engine reads. Their placeholder is no
        # token, so an engine cannot tell it from a user's text.
        raise UnknownProcessor(
            "the model's type, internvl_chat, is InternVL's own layout, and we can count only "
            "the conversion for transformers, whose name ends in -hf"
        )
    usual = (name for name, family in _FAMILIES.items() if model_type in family.model_types.split())
    name = next(filter(None, map(_stated_name, (*files, config))), None) or next(usual, None)
    if name is None:
        raise UnknownProcessor(
            f"the model's type, {model_type or 'which config.json does not give'}, "
            "has no processor whose tokens we can count"
        )
    if name not in _FAMILIES:
        raise UnknownProcessor(
            f"the model's processor, {name}, is not one whose tokens we can count"
        )
    return name


def _stated_name(file: Json) -> str:
    """Code that the model ships comes first, since its engine runs that."""
    shipped = file.get("auto_map")
    name = shipped.get("AutoProcessor") if isinstance(shipped, dict) else None
    return str(name or file.get("processor_class") or "").rpartition(".")[2]


def _check_image_processor(name: str, image: Json) -> None:
    if not image:
        raise UnknownProcessor(f"the model's processor, {name}, has no preprocessor_config.json")
    stated = image.get("image_processor_type")
    stem = re.sub(r"ImageProcessor(Fast|Pil)?$", "", str(stated))
    if stated is not None and stem not in _FAMILIES[name].image_processors.split():
        raise UnknownProcessor(
            f"the model's processor, {name}, holds {stated}, whose tokens we cannot count"
        )


def _flattened(overrides: Mapping[str, Any]) -> Json:
    """`images_kwargs` holds the settings that are for images alone."""
    flat = {key: value for key, value in overrides.items() if value is not None}
    scoped = flat.pop("images_kwargs", {})
    if not isinstance(scoped, Mapping):
        raise SetupError(f"{FLAG}: images_kwargs must be a JSON object")
    return flat | {key: value for key, value in scoped.items() if value is not None}
