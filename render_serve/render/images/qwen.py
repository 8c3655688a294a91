"""Qwen-VL and GLM-4V: a token for each cell, at about the image's own size."""

import math
from dataclasses import replace

from render_serve.render.images.processor import ImageProcessor
from render_serve.render.images.settings import Settings, bounded

_MOST_PIXELS = 1 << 62
_EDGES = {"shortest_edge", "longest_edge"}  # Areas, in spite of their names.


def _cells(width: int, height: int, cell: int, least: int, most: int, frames: int = 1) -> int:
    """The limits are on the pixels of all frames. The order of float operations matters."""
    if max(width, height) / min(width, height) > 200:
        raise ValueError("has one side over 200 times the other, which the model cannot take")
    sides, pixels = (width, height), frames * width * height
    grid = [round(side / cell) for side in sides]
    rounded = frames * math.prod(grid) * cell**2
    if rounded > most:
        shrink = math.sqrt(pixels / most)
        grid = [max(1, math.floor(side / shrink / cell)) for side in sides]
    elif rounded < least:
        grow = math.sqrt(least / pixels)
        grid = [math.ceil(side * grow / cell) for side in sides]
    return bounded(math.prod(grid))


def _cell(settings: Settings) -> int:
    settings.require("do_resize", True)
    return settings.fixed("patch_size", 14, settings.image) * settings.fixed(
        "merge_size", 2, settings.image
    )


def qwen(settings: Settings) -> ImageProcessor:
    cell, token = _cell(settings), settings.token("image_token", "<|image_pad|>")
    least = _limit(settings, "min_pixels", "shortest_edge", 56 * 56)
    most = _limit(settings, "max_pixels", "longest_edge", 28 * 28 * 1280)

    def expand(width: int, height: int) -> str:
        return token * _cells(width, height, cell, least, most)

    markers = ["<|vision_start|>", "<|vision_end|>"]
    return settings.build(
        expand, token, token, markers, cell=cell, min_pixels=least, max_pixels=most
    )


def _limit(settings: Settings, key: str, edge: str, default: int) -> int:
    """`max_pixels` outranks the `size` beside it, but not the `size` of a stronger source."""
    settings.read |= {key, "size"}
    for source in settings.sources():
        # Only the source that holds a bad value is to blame for it.
        blamed = settings if source is settings.overrides else replace(settings, overrides={})
        if source.get(key) is not None:
            return blamed.checked(key, source[key], _MOST_PIXELS)
        if (size := source.get("size")) is not None:
            if not isinstance(size, dict) or not size or size.keys() - _EDGES:
                blamed.refuse("size", "an object with shortest_edge and longest_edge", size)
            if edge in size or source is not settings.overrides:
                return blamed.checked("size", size.get(edge), _MOST_PIXELS)
    return default


def glm(settings: Settings) -> ImageProcessor:
    cell, token = _cell(settings), settings.token("image_token", "<|image|>")
    frames = settings.fixed("temporal_patch_size", 2, settings.image)
    default = {"shortest_edge": 112 * 112, "longest_edge": 28 * 28 * 15000}
    least, most = settings.sides("size", default, _MOST_PIXELS)

    def expand(width: int, height: int) -> str:
        if min(width, height) < cell:
            grow = cell / min(width, height)
            width, height = int(width * grow), int(height * grow)
        return token * _cells(width, height, cell, least, most, frames)

    markers = ["<|begin_of_image|>", "<|end_of_image|>"]
    limits = {"min_pixels": least, "max_pixels": most}
    return settings.build(expand, token, token, markers, cell=cell, frames=frames, **limits)
