"""Gemma 3 gives every image the same tokens. Gemma 4 scales every image to a budget of them."""

import math
from dataclasses import replace

from render_serve.render.images.processor import ImageProcessor
from render_serve.render.images.settings import Settings, bounded

_BUDGETS = (70, 140, 280, 560, 1120)
_MOST_CROPS = 256


def gemma3(settings: Settings) -> ImageProcessor:
    length = settings.fixed("image_seq_length", 256, settings.processor)
    start = settings.token("boi_token", "<start_of_image>")
    soft = settings.token("image_token", "<image_soft_token>")
    end = settings.token("eoi_token", "<end_of_image>")
    one = f"\n\n{start}{soft * length}{end}\n\n"
    # The processor passes its own defaults for these, so the image processor's never count.
    call = replace(settings, image={})
    pans = call.choice("do_pan_and_scan", False)
    smallest = call.number("pan_and_scan_min_crop_size", 256)
    most = call.number("pan_and_scan_max_num_crops", 4, _MOST_CROPS)
    key = "pan_and_scan_min_ratio_to_activate"
    aspect = call.fraction(key, call.value(key, 1.2), 0, 1000)

    def expand(width: int, height: int) -> str:
        short, long = sorted((width, height))
        crops = min(most, max(2, min(long // smallest, math.floor(long / short + 0.5))))
        if not pans or long / short < aspect or min(short, math.ceil(long / crops)) < smallest:
            return one
        bounded((crops + 1) * length)
        introduced = (
            f"Here is the original image {one} and here are some crops to help you see better"
        )
        return introduced + f" {one}" * crops

    crop = {"min_crop_size": smallest, "max_num_crops": most, "min_ratio": aspect} if pans else None
    return settings.build(expand, start, soft, [end], image_seq_length=length, pan_and_scan=crop)


def gemma4(settings: Settings) -> ImageProcessor:
    settings.require("do_resize", True)
    budget = settings.choice("max_soft_tokens", 280, _BUDGETS)
    cell = settings.fixed("patch_size", 16, settings.image)
    cell *= settings.fixed("pooling_kernel_size", 3, settings.image)
    start, end = settings.token("boi_token", "<|image>"), settings.token("eoi_token", "<image|>")
    token = settings.token("image_token", "<|image|>")

    def expand(width: int, height: int) -> str:
        scale = math.sqrt(budget * cell**2 / (width * height))
        cells = math.floor(scale * width / cell) * math.floor(scale * height / cell)
        # A sliver that rounds to nothing becomes one line of cells.
        cells = cells or min(max(width, height) // min(width, height), budget)
        return f"{start}{token * cells}{end}"

    return settings.build(expand, token, token, [start, end], cell=cell, max_soft_tokens=budget)
