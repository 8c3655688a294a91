"""InternVL: the grid of tiles that is nearest in shape, and a thumbnail."""

import math
from dataclasses import replace

from render_serve.render.images.processor import ImageProcessor
from render_serve.render.images.settings import Settings, bounded

_MOST_TILES = 256


def internvl(settings: Settings) -> ImageProcessor:
    tile = math.prod(settings.sides("size", {"height": 384, "width": 384}))
    length = settings.fixed("image_seq_length", 256, settings.processor)
    least, most = _tile_counts(settings)
    grids = [
        (n, c / (n // c)) for n in range(least, most + 1) for c in range(1, n + 1) if n % c == 0
    ]
    start = settings.token("start_image_token", "<img>")
    token = settings.token("context_image_token", "<IMG_CONTEXT>")
    end = settings.token("end_image_token", "</img>")

    def expand(width: int, height: int) -> str:
        tiles, nearest = 1, math.inf
        for count, aspect in grids:
            distance = abs(width / height - aspect)
            # Among equals, a larger grid wins if the image fills over half of it.
            if distance < nearest or (distance == nearest and 2 * width * height > count * tile):
                tiles, nearest = count, distance
        thumbnails = int(tiles > 1)
        return f"{start}{token * bounded((tiles + thumbnails) * length)}{end}"

    effective = {"tile_pixels": tile, "min_patches": least, "max_patches": most}
    return settings.build(expand, token, token, [start, end], image_seq_length=length, **effective)


def _tile_counts(settings: Settings) -> tuple[int, int]:
    least = settings.number("min_patches", 1, _MOST_TILES)
    most = settings.number("max_patches", 12, _MOST_TILES)
    # The processor passes its own default, so the image processor's never counts.
    if not replace(settings, image={}).choice("crop_to_patches", True) or most == 1:
        return 1, 1
    if least > most and "max_patches" in settings.overrides:
        settings.refuse("max_patches", f"a number of at least {least}", most)
    return settings.checked("min_patches", least, most), most
