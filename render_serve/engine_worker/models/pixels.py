"""An image file to Idefics3's tiles, with the very pixels of transformers' Pillow processor."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
from PIL import Image

from render_serve.engine_worker.models.config import VisionConfig
from render_serve.fingerprint.manifest import Manifest
from render_serve.protocol.errors import SetupError, refuse
from render_serve.protocol.images import ImageSpan
from render_serve.render.images.header import open_image
from render_serve.render.images.idefics3 import Tiling, tiling
from render_serve.render.loading.model_files import read_json

# JPEG's own limit. A resize takes about 50 bytes for each pixel of a side, however thin the image.
_LONGEST_SIDE = 65535
_STRIP_PIXELS = 1 << 20
_GEOMETRY = ("longest_edge", "tile", "do_image_splitting", "image_seq_len")
_DEFAULTS = {
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": 0.5,
    "image_std": 0.5,
    "resample": Image.Resampling.LANCZOS,
}


class Idefics3Cutter:
    """A `Cutter`. `geometry` is the `ImageProcessor`'s settings, and `values` has the others."""

    def __init__(
        self, tower: VisionConfig, geometry: Mapping[str, Any], values: Mapping[str, Any]
    ) -> None:
        """Raises `SetupError`."""
        tiles = (geometry.get("tile"), geometry.get("image_seq_len"))
        if tiles != (tower.image_size, tower.tile_tokens):
            raise SetupError(
                f"the image processor has a max_image_size of {tiles[0]} and an image_seq_len of "
                f"{tiles[1]}, but the vision tower takes {tower.image_size} pixels a side and "
                f"gives {tower.tile_tokens} tokens"
            )
        self._geometry = geometry
        values = {**_DEFAULTS, **values}
        try:
            self._filter = Image.Resampling(values["resample"])
            factor = float(values["rescale_factor"]) if values["do_rescale"] else 1.0
            given = (values["image_mean"], values["image_std"])
            mean, std = (
                np.broadcast_to(np.asarray(x, np.float64), 3)
                for x in (given if values["do_normalize"] else (0, 1))
            )
            if not (std.all() and np.isfinite([*mean, *std, factor]).all()):
                raise ValueError("they must be finite, and image_std must not be 0")
        except (TypeError, ValueError) as error:
            raise SetupError(
                "the image processor has a bad resample, rescale_factor, image_mean or image_std: "
                f"{error}"
            ) from error
        self.scale, self.shift = (factor / std).tolist(), (-mean / std).tolist()

    def count(self, image: ImageSpan) -> int:
        plan = self._tiling(image)
        return plan.rows * plan.columns + 1

    def check(self, image: ImageSpan) -> None:
        open_image(image.file, image.param)

    def cut(self, image: ImageSpan) -> npt.NDArray[np.uint8]:
        resized, whole, side, rows, columns = self._tiling(image)
        canvas = _on_white(open_image(image.file, image.param)).resize(resized, self._filter)
        canvas = canvas.resize(whole, self._filter)
        tiles = np.empty((rows * columns + 1, side, side, 3), np.uint8)
        for index in range(rows * columns):
            top, left = (side * at for at in divmod(index, columns))
            tiles[index] = np.asarray(canvas.crop((left, top, left + side, top + side)))
        tiles[-1] = np.asarray(canvas.resize((side, side), self._filter))
        return tiles

    def _tiling(self, image: ImageSpan) -> Tiling:
        width, height = image.file.width, image.file.height
        if max(width, height) > _LONGEST_SIDE:
            refuse(image.param, f"has {width}x{height} pixels, and a side may have {_LONGEST_SIDE}")
        try:
            return tiling(self._geometry, width, height)
        except ValueError as error:
            refuse(image.param, str(error))


def load_cutter(
    folder: Path, tower: VisionConfig, manifests: Sequence[Manifest], overrides: Mapping[str, Any]
) -> Idefics3Cutter | None:
    """Cuts as the manifests' renderers count. None if they render no image. Raises `SetupError`."""
    parts = [facts for manifest in manifests if (facts := manifest.parts.get("images"))]
    if not parts:
        return None
    first, *others = ({key: json.loads(x.get(key, "null")) for key in _GEOMETRY} for x in parts)
    if any(other != first for other in others):
        raise SetupError("the files of --fingerprint have different settings for images")
    stored = read_json(folder / "processor_config.json").get("image_processor")
    if not isinstance(stored, dict):
        stored = read_json(folder / "preprocessor_config.json")
    given = {**overrides, **(overrides.get("images_kwargs") or {})}
    values = {k: v for source in (stored, given) for k, v in source.items() if v is not None}
    return Idefics3Cutter(tower, first, values)


def _on_white(image: Image.Image) -> Image.Image:
    """By strips, since the whole at once would take three more copies."""
    if image.mode == "RGB" and not image.has_transparency_data:
        return image
    result, rows = Image.new("RGB", image.size, None), -(-_STRIP_PIXELS // image.width)
    for top in range(0, image.height, rows):
        strip = image.crop((0, top, image.width, min(top + rows, image.height)))
        if image.has_transparency_data:
            white = Image.new("RGBA", strip.size, "white")
            strip = Image.alpha_composite(white, strip.convert("RGBA"))
        result.paste(strip.convert("RGB"), (0, top))
    return result
