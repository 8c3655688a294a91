"""Kimi-K2.5: a token for each cell of an image that is shrunk and padded, but never enlarged."""

import math
from dataclasses import replace

from render_serve.render.images.processor import ImageProcessor
from render_serve.render.images.settings import Settings, bounded


def kimi(settings: Settings) -> ImageProcessor:
    if isinstance(own := settings.image.get("media_proc_cfg"), dict):
        # Moonshot's spelling. vLLM reads it, and applies no overrides to it.
        saved = replace(settings, image=own, tokenizer={}, overrides={}, read=set())
        saved.require("fixed_output_tokens", None)
        merge = saved.value("merge_kernel_size", None)
        merge = saved.checked(
            "merge_kernel_size", merge[0] if merge and isinstance(merge, list) else merge, 64
        )
        patch = saved.number("patch_size", None)
        patches = saved.number("in_patch_limit", None, 1 << 30)
        along = saved.number("patch_limit_on_one_side", None)
    else:
        settings.require("do_resize", True)
        merge = settings.fixed("merge_size", 2, settings.image)
        patch = settings.fixed("patch_size", 14, settings.image)
        patches = settings.number("max_patches", 16384, 1 << 30)
        along, across = settings.sides("size", {"max_height": 512, "max_width": 512})
        if along != across:
            settings.refuse("size", "a square", settings.value("size", None))
    token = settings.token("image_token", "<|media_pad|>")

    def expand(width: int, height: int) -> str:
        whole = max(1.0, width // patch) * max(1.0, height // patch)
        scale = min(1.0, math.sqrt(patches / whole), along * patch / max(width, height))
        sides = (min(max(1, int(side * scale)), along * patch) for side in (width, height))
        return token * bounded(math.prod(math.ceil(side / (patch * merge)) for side in sides))

    markers = ["<|media_begin|>", "<|media_content|>", "<|media_end|>"]
    effective = {"patch_size": patch, "merge_size": merge, "max_patches": patches, "side": along}
    built = settings.build(expand, token, token, markers, **effective)
    return replace(built, modality="vision_chunk")
