"""Checks a request's images, and decodes them on threads of their own."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol, TypeAlias

import numpy as np
import numpy.typing as npt

from render_serve.engine_worker.core.job import Picture, Tile
from render_serve.engine_worker.models.config import VisionConfig
from render_serve.fingerprint.blocks import root_hash
from render_serve.protocol.engine import TokenRequest
from render_serve.protocol.errors import refuse
from render_serve.protocol.images import ImageSpan

Pixels: TypeAlias = npt.NDArray[np.uint8]  # [tiles, height, width, 3]

AT_ONCE = 2
_REMEMBERED = 1 << 16


class Cutter(Protocol):
    """Each method raises `RenderError`, with the image's `param`."""

    # For each channel. The tower takes `pixel * scale + shift`.
    scale: Sequence[float]
    shift: Sequence[float]

    def count(self, image: ImageSpan) -> int:
        """Its tiles. Reads no pixels."""

    def check(self, image: ImageSpan) -> None:
        """Decodes it, to find any damage."""

    def cut(self, image: ImageSpan) -> Pixels: ...


class Pictures:
    """For any thread."""

    def __init__(self, tower: VisionConfig, cutter: Cutter) -> None:
        self.cutter = cutter
        self._tower = tower
        self._threads = ThreadPoolExecutor(AT_ONCE, "pixels")
        self._sound: OrderedDict[Picture, None] = OrderedDict()
        self._lock = threading.Lock()

    def tiles(self, request: TokenRequest) -> list[Tile]:
        """Where each tile's embeddings go. Raises `RenderError` if the spans do not fit."""
        ids, salt, length = (
            request.token_ids,
            root_hash(request.cache_salt),
            self._tower.tile_tokens,
        )
        tiles: list[Tile] = []
        free, embed_id = 0, self._tower.image_token_id
        for image in request.images:
            if not free <= image.start < image.end <= len(ids):
                refuse(image.param, "must lie inside the prompt, and after the image before it")
            free, count = image.end, self.cutter.count(image)
            places = image.start + np.flatnonzero(ids[image.start : image.end] == embed_id)
            starts, lasts = places[::length], places[length - 1 :: length]
            if len(places) != count * length or (lasts - starts >= length).any():
                refuse(
                    image.param,
                    f"has {image.file.width}x{image.file.height} pixels, so the tokens from "
                    f"{image.start} to {image.end} must hold {count} runs of {length} with the ID "
                    f"{embed_id}. They hold that ID {len(places)} times",
                )
            picture = (salt, image.file.digest)
            tiles += [
                Tile(start, start + length, (picture, index), image)
                for index, start in enumerate(starts.tolist())
            ]
        return tiles

    def unchecked(self, tiles: Sequence[Tile]) -> list[Tile]:
        """One tile of each picture that has not been decoded lately."""
        firsts = [tile for tile in tiles if tile.key[1] == 0]
        with self._lock:
            for tile in firsts:
                if tile.picture in self._sound:
                    self._sound.move_to_end(tile.picture)
            return [tile for tile in firsts if tile.picture not in self._sound]

    def check(self, tile: Tile) -> Future[None]:
        """Keeps no pixels, since the picture may wait long for the tower, or never need it."""
        return self._threads.submit(self._check, tile)

    def cut(self, tile: Tile) -> Future[Pixels]:
        """All the tiles of its picture."""
        return self._threads.submit(self.cutter.cut, tile.image)

    def _check(self, tile: Tile) -> None:
        if self.unchecked([tile]):  # Another sequence may have been first.
            self.cutter.check(tile.image)
            with self._lock:
                self._sound[tile.picture] = None
                if len(self._sound) > _REMEMBERED:
                    self._sound.popitem(last=False)
