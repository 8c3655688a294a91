"""Pixtral and Mistral 3: rows of cells.

A shrunk side is floored, as transformers does. mistral-common rounds it, which now and then
gives one more row or column.
"""

import math

from render_serve.render.images.processor import ImageProcessor
from render_serve.render.images.settings import Settings, bounded


def pixtral(settings: Settings) -> ImageProcessor:
    settings.require("do_resize", True)
    settings.require("do_center_crop", False)
    (edge,) = settings.sides("size", {"longest_edge": 1024})
    cell = settings.fixed("patch_size", 16, settings.processor)
    cell *= settings.fixed("spatial_merge_size", 1, settings.processor)
    token = settings.argument("image_token", "[IMG]")
    next_row = settings.argument("image_break_token", "[IMG_BREAK]")
    end = settings.argument("image_end_token", "[IMG_END]")

    def expand(width: int, height: int) -> str:
        shrink = max(1, max(width, height) / edge)
        columns, rows = (math.ceil(math.floor(side / shrink) / cell) for side in (width, height))
        if not bounded(columns * rows):
            raise ValueError(f"is too narrow for the model: {width}x{height}")
        return next_row.join([token * columns] * rows) + end

    return settings.build(expand, token, token, [next_row, end], cell=cell, longest_edge=edge)
