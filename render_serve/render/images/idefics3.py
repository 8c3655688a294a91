"""Idefics3 and SmolVLM: square tiles by rows, then the whole image as one more."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from render_serve.render.images.processor import ImageProcessor
from render_serve.render.images.settings import Settings, bounded

_LONGEST = 4096  # transformers shrinks to this, whatever `size` asks for.


class Tiling(NamedTuple):
    """Sizes are (width, height). The last tile is `canvas` resized to `tile` a side."""

    resized: tuple[int, int]  # After the first resize.
    canvas: tuple[int, int]  # After the second: whole tiles.
    tile: int
    rows: int  # Both are 0 if the canvas is a single tile.
    columns: int


def tiling(settings: Mapping[str, Any], width: int, height: int) -> Tiling:
    """`settings` are those of an Idefics3 or SmolVLM `ImageProcessor`."""
    edge, tile = settings["longest_edge"], settings["tile"]
    short = min(_with_long_side(edge, width, height))
    short = max(short + short % 2, 1)
    size = (edge, short) if width >= height else (short, edge)
    if max(size) > _LONGEST:
        size = _with_long_side(_LONGEST, *size)
        size = (max(size[0], 1), max(size[1], 1))
    columns = rows = 1
    if settings["do_image_splitting"]:
        covered = _with_long_side(math.ceil(max(size) / tile) * tile, *size)
        columns, rows = (math.ceil(side / tile) for side in covered)
        if not rows * columns:
            raise ValueError(f"is too narrow for the model: {width}x{height}")
    grid = (rows, columns) if rows * columns > 1 else (0, 0)
    return Tiling(size, (columns * tile, rows * tile), tile, *grid)


def _with_long_side(long: int, width: int, height: int) -> tuple[int, int]:
    aspect = width / height  # The rounding of this quotient decides some sizes.
    return (long, int(long / aspect)) if width >= height else (int(long * aspect), long)


def idefics3(settings: Settings) -> ImageProcessor:
    settings.require("do_resize", True)
    length = settings.fixed("image_seq_len", 169, settings.processor)
    effective = {
        "longest_edge": settings.sides("size", {"longest_edge": 1456})[0],
        "tile": settings.sides("max_image_size", {"longest_edge": 364}, _LONGEST)[0],
        "do_image_splitting": settings.choice("do_image_splitting", True),
    }
    image, around, whole = "<image>", "<fake_token_around_image>", "<global-img>"
    if settings.name == "SmolVLMProcessor":  # The other does not ask the tokenizer.
        image = settings.token("image_token", image)
        around = settings.token("fake_image_token", around)
        whole = settings.token("global_image_token", whole)
    run = image * length

    def expand(width: int, height: int) -> str:
        *_, rows, columns = tiling(effective, width, height)
        bounded((rows * columns + 1) * (length + 2))
        lines = [
            "".join(f"{around}<row_{row + 1}_col_{column + 1}>{run}" for column in range(columns))
            for row in range(rows)
        ]
        tiles = "\n".join(lines) + "\n\n" if lines else ""
        return f"{tiles}{around}{whole}{run}{around}"

    places = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    markers = [around, whole, *places]
    return settings.build(expand, image, image, markers, image_seq_len=length, **effective)
