"""LLaVA 1.5: every image is brought to one size, and so has the same tokens."""

from render_serve.render.images.processor import ImageProcessor
from render_serve.render.images.settings import Settings

_SQUARE = {"height": 224, "width": 224}


def llava(settings: Settings) -> ImageProcessor:
    settings.require("pad_size", None)
    siglip = str(settings.image.get("image_processor_type")).startswith("Siglip")
    if settings.choice("do_center_crop", not siglip):
        height, width = settings.sides("crop_size", _SQUARE)
    else:
        settings.require("do_resize", True)
        if not isinstance(size := settings.value("size", _SQUARE if siglip else None), dict):
            settings.refuse("size", "a height and a width", size)
        height, width = settings.sides("size", _SQUARE)
    patch = settings.fixed("patch_size", None, settings.processor)
    length = (height // patch) * (width // patch)
    length += settings.fixed("num_additional_image_tokens", 0, settings.processor, least=0)
    length -= settings.processor.get("vision_feature_select_strategy") == "default"
    length = settings.checked("crop_size", length, 1 << 16)
    token = settings.token("image_token", settings.argument("image_token", "<image>"))
    return settings.build(lambda width, height: token * length, token, token, tokens=length)
