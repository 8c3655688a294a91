"""Llama 4: tiles of the canvas that needs the least scaling, then the whole image as one more."""

import numpy as np

from render_serve.render.images.processor import ImageProcessor
from render_serve.render.images.settings import Settings, bounded

_MOST_TILES = 256
_START, _WHOLE, _PATCH, _END = "<|image_start|>", "<|image|>", "<|patch|>", "<|image_end|>"
_NEXT_TILE, _NEXT_ROW = "<|tile_x_separator|>", "<|tile_y_separator|>"


def llama4(settings: Settings) -> ImageProcessor:
    settings.require("do_resize", True)
    tile, across = settings.sides("size", {"height": 336, "width": 336})
    if tile != across:
        settings.refuse("size", "a square", settings.value("size", None))
    most = settings.number("max_patches", 16, _MOST_TILES)
    largest = settings.choice("resize_to_max_canvas", False)
    ratio = settings.processor.get("pixel_shuffle_ratio", 0.5)
    merged = round(1 / settings.fraction("pixel_shuffle_ratio", ratio, 0.01, 1) ** 2)
    length = (tile // settings.fixed("patch_size", 14, settings.processor)) ** 2 // merged
    if not length:
        settings.refuse("size", "room for a token", tile)
    # By area, so that the first of equal scales is the smallest canvas.
    grids = [(c, r) for c in range(1, most + 1) for r in range(1, most // c + 1)]
    grids.sort(key=lambda grid: grid[0] * grid[1])
    canvases = (np.array(grids) * tile).astype(np.float32)

    def expand(width: int, height: int) -> str:
        # torch divides in float32, where scales are equal that are not in float64.
        scales = (canvases / np.array((width, height), np.float32)).min(axis=1)
        enlarging = scales[scales >= 1]
        scale = enlarging.min() if enlarging.size and not largest else scales.max()
        columns, rows = grids[int(np.argmax(scales == scale))]
        bounded((columns * rows + 1) * length)
        run = _PATCH * length
        tiles = (_NEXT_TILE.join([run] * columns) + _NEXT_ROW) * rows if columns * rows > 1 else ""
        return f"{_START}{tiles}{_WHOLE}{run}{_END}"

    placeholder = settings.argument("image_token", _WHOLE)
    markers = [_START, _END, _NEXT_TILE, _NEXT_ROW]
    effective = {"tile": tile, "max_patches": most, "resize_to_max_canvas": largest}
    return settings.build(expand, placeholder, _PATCH, markers, tile_tokens=length, **effective)
