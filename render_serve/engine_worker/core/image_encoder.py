"""Runs the vision tower a slice at a time, for the tiles that running prompts have yet to pass.

A prompt starts after its cached blocks, so their tiles are never asked for. Finished tiles are
kept for a while: the `n` sequences of a prompt, a preempted one, and a picture that comes back
after other text all find them.
"""

import logging
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from render_serve.engine_worker.core.batching import Ints
from render_serve.engine_worker.core.job import Chunk, Job, Picture, Tile, TileKey
from render_serve.engine_worker.core.pictures import AT_ONCE, Pictures, Pixels
from render_serve.engine_worker.core.sizing import TILE_CACHE_BYTES
from render_serve.engine_worker.models.model import Model
from render_serve.engine_worker.models.vision import Encoding
from render_serve.kernels.transfers import upload
from render_serve.protocol.errors import ServeError, Unavailable

logger = logging.getLogger(__name__)


class _Need(NamedTuple):
    tile: Tile
    job: Job  # The first in rank that has it.


class ImageEncoder:
    """Belongs to the engine's thread. `wake` is called on another, when pixels are ready."""

    def __init__(
        self, model: Model, pictures: Pictures, block_size: int, wake: Callable[[], None]
    ) -> None:
        assert model.tower is not None
        self.pictures = pictures
        self.encoded = 0
        self._tower, self._config = model.tower, model.config
        self._block_size = block_size
        self._wake = wake
        self._scale, self._shift = (
            torch.tensor(values, dtype=torch.float32, device=model.kernels.device)
            for values in (pictures.cutter.scale, pictures.cutter.shift)
        )
        length = self._tower.config.tile_tokens
        fitting = TILE_CACHE_BYTES // (4 * length * model.config.hidden_size)
        self.capacity = max(fitting, block_size // length + 2)  # All that one block overlaps.
        self._embeddings: OrderedDict[TileKey, Tensor] = OrderedDict()
        self._needs: dict[TileKey, _Need] = {}
        self._pixels: dict[Picture, tuple[Future[Pixels], _Need]] = {}
        self._begun: tuple[TileKey, Encoding] | None = None

    @property
    def busy(self) -> bool:
        """Whether `encode` has work."""
        return self._begun is not None or self._next() is not None

    def reach(self, job: Job) -> int:
        """How far the job's tokens can run now.

        Short of the end, that is a whole block, which others with this prompt can then share.
        """
        for tile in job.tiles_after(job.computed):
            if tile.key not in self._embeddings:
                return tile.start - tile.start % self._block_size
        return len(job.table.tokens)

    def gather(self, chunks: Iterable[Chunk], token_ids: Ints) -> Tensor | None:
        """A `Batch`'s embeddings. It changes the image tokens among `token_ids` to match."""
        parts, rows, offset = [], 0, 0
        for job, start, end in chunks:
            for tile in job.tiles_after(start):
                if tile.start >= end:
                    break
                first, last = max(tile.start, start), min(tile.end, end)
                parts.append(self._embeddings[tile.key][first - tile.start : last - tile.start])
                self._embeddings.move_to_end(tile.key)
                at, count = offset + first - start, last - first
                token_ids[at : at + count] = ~np.arange(rows, rows + count)
                rows += count
            offset += end - start
        return torch.cat(parts) if parts else None

    def look_ahead(self, running: Sequence[Job]) -> list[tuple[Job, ServeError]]:
        """Starts decoding the next pictures, and drops all work that nobody needs any more.

        Returns the jobs whose pictures could not be decoded.
        """
        upcoming = (_Need(tile, job) for job in running for tile in job.tiles_after(job.computed))
        self._needs = {}
        # No more than can be kept, so that no tile is evicted to make room for a later one.
        for need in islice(upcoming, self.capacity):
            if need.tile.key in self._embeddings:
                self._embeddings.move_to_end(need.tile.key)
            else:
                self._needs.setdefault(need.tile.key, need)
        if self._begun and self._begun[0] not in self._needs:
            self._begun = None
        firsts: dict[Picture, _Need] = {}
        for need in self._needs.values():
            if len(firsts) < AT_ONCE:
                firsts.setdefault(need.tile.picture, need)
        for picture in self._pixels.keys() - firsts.keys():
            self._pixels.pop(picture)[0].cancel()
        failed = []
        for picture, need in firsts.items():
            if picture not in self._pixels:
                self._pixels[picture] = (self.pictures.cut(need.tile), need)
                self._pixels[picture][0].add_done_callback(lambda _: self._wake())
            future, asker = self._pixels[picture]
            if future.done() and (error := future.exception()):
                del self._pixels[picture]  # Any other job asks again, and gets its own error.
                if asker.job is need.job:
                    failed.append((need.job, _refusal(asker.tile, error)))
        return list(dict(failed).items())

    def encode(self, tokens: float, seconds: float, clock: Callable[[], float]) -> None:
        """Runs one slice, and more within `seconds` and the work of `tokens` of the decoder."""
        work, now = tokens * self._config.token_work, clock()
        deadline = now + seconds
        while begun := self._begun or self._begin():
            key, encoding = self._begun = begun
            try:
                work -= next(encoding)
            except StopIteration as end:
                self._keep(key, end.value)
            before, now = now, clock()
            if work <= 0 or now + (now - before) > deadline:
                return

    def _next(self) -> tuple[Tile, Pixels] | None:
        for tile, _ in self._needs.values():
            if entry := self._pixels.get(tile.picture):
                future = entry[0]
                if future.done() and future.exception() is None:
                    return tile, future.result()
        return None

    def _begin(self) -> tuple[TileKey, Encoding] | None:
        if (found := self._next()) is None:
            return None
        tile, pixels = found
        moved = upload(pixels[tile.key[1]], self._scale.device)
        return tile.key, self._tower.encode(torch.addcmul(self._shift, moved, self._scale))

    def _keep(self, key: TileKey, embeddings: Tensor) -> None:
        self._begun = None
        self._needs.pop(key).job.encoded_tiles += 1
        self.encoded += 1
        self._embeddings[key] = embeddings
        if len(self._embeddings) > self.capacity:
            self._embeddings.popitem(last=False)


def _refusal(tile: Tile, error: BaseException) -> ServeError:
    if isinstance(error, ServeError):
        return error
    logger.error("An image could not be resized", exc_info=error)
    return Unavailable(f"{tile.image.param} could not be resized: {type(error).__name__}")
