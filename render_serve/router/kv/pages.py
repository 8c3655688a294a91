"""Joins tiny pages, such as SGLang's single tokens, into blocks that are worth indexing."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from render_serve.router.kv.events import ImagePiece, Removed, Stored

BLOCK = 16
_EMPTY = -1  # `hash` never gives it.
# What a row follows: the name of a block, or at the start of a prompt its salt and adapter.
_Parent: TypeAlias = int | tuple[str | None, str | None]
_Image: TypeAlias = tuple[int, int, str]  # Its first and last page in a row, and its digest.


class Pages:
    """Turns events about pages into events about blocks, each named after its last page.

    A prompt may branch off at any page, so every page must be found again. A dictionary entry for
    each would take ten times the memory, so they lie in arrays, one row for each block or start of
    a block, and only a branch in mid-row pays for a search.
    """

    def __init__(self, page_size: int) -> None:
        self._page_size = page_size
        self._width = BLOCK // page_size
        self._names = np.empty((0, self._width), np.int64)
        self._tags = np.empty((0, self._width), np.uint16)  # A name's low bits: quick to search.
        self._tokens = np.empty((0, BLOCK), np.uint32)
        self._parents: list[_Parent] = []
        self._images: dict[int, list[_Image]] = {}  # For the rows that have any.
        self._rows: dict[int, int] = {}  # By the name of the row's last page.
        self._free: list[int] = []

    def __len__(self) -> int:
        return len(self._rows)

    def store(self, event: Stored) -> Stored | None:
        """The blocks that these pages complete. None if their parent is unknown."""
        names = np.fromiter(map(hash, event.handles), np.int64, len(event.handles))
        tokens, before = event.token_ids, list[_Image]()
        parent: _Parent = event.cache_salt, event.adapter
        if event.parent is not None:
            parent = name = hash(event.parent)
            if (place := self._find(name)) is None:
                return None
            row, pages = place
            if pages < self._width:
                names = np.concatenate([self._names[row, :pages], names])
                tokens = np.concatenate([self._tokens[row, : pages * self._page_size], tokens])
                parent = self._parents[row]
                kept = self._images.get(row, ())
                before = [(a, min(b, pages - 1), digest) for a, b, digest in kept if a < pages]
                if name in self._rows:  # The first new row holds all that this one did.
                    self._release([self._rows.pop(name)])
        blocks: list[int] = names[self._width - 1 :: self._width].tolist()
        images = self._join(before, event.images, len(names) - len(event.handles))
        self._write(names, tokens, [parent, *blocks], images)
        tokens = tokens[: len(blocks) * BLOCK]
        pieces = [ImagePiece(n, each[2], False) for n, row in images.items() for each in row]
        if isinstance(parent, int):
            return Stored(blocks, parent, tokens, BLOCK, images=pieces)
        return Stored(blocks, None, tokens, BLOCK, parent[0], adapter=parent[1], images=pieces)

    def remove(self, event: Removed) -> Removed:
        """Engines evict from the end of a prompt, so the start of a row may stay."""
        gone = set(map(hash, event.handles))
        ends, unused = list(self._rows.keys() & gone), []
        gone.add(_EMPTY)
        for end in ends:
            row = self._rows.pop(end)
            kept = [name for name in self._names[row].tolist() if name not in gone]
            if kept and kept[-1] not in self._rows:
                self._rows[kept[-1]] = row
                self._names[row, self._names[row].tolist().index(kept[-1]) + 1 :] = _EMPTY
            else:
                unused.append(row)
        self._release(unused)
        return Removed(ends)

    def _find(self, name: int) -> tuple[int, int] | None:
        """A row that has this page, and how many pages it has up to there."""
        if (row := self._rows.get(name)) is not None:
            return row, self._names[row].tolist().index(name) + 1
        near = np.flatnonzero(self._tags == name & 0xFFFF)
        for at in near[self._names.ravel()[near] == name].tolist():
            return at // self._width, at % self._width + 1
        return None

    def _join(
        self, before: list[_Image], pieces: Sequence[ImagePiece], shift: int
    ) -> dict[int, list[_Image]]:
        """The images of each new row. The first row begins with `shift` pages that had `before`."""
        rows = {0: before} if before else {}
        for page, digest, begins in pieces:
            n, page = divmod(page + shift, self._width)
            if (row := rows.setdefault(n, [])) and not begins and row[-1][1:] == (page - 1, digest):
                row[-1] = row[-1][0], page, digest
            else:
                row.append((page, page, digest))
        return rows

    def _write(
        self,
        names: np.ndarray,
        tokens: np.ndarray,
        parents: list[_Parent],
        images: dict[int, list[_Image]],
    ) -> None:
        count = -(-len(names) // self._width)
        table = np.full((count, self._width), _EMPTY)
        table.flat[: len(names)] = names
        ends = [*table[:-1, -1].tolist(), int(names[-1])]
        new = list({end: n for n, end in enumerate(ends) if end not in self._rows}.values())
        rows = self._take(len(new))
        self._names[rows] = self._tags[rows] = table[new]
        self._tokens[rows] = np.resize(tokens, (count, BLOCK))[new]
        for row, n in zip(rows, new, strict=True):
            self._rows[ends[n]], self._parents[row] = row, parents[n]
            if n in images:
                self._images[row] = images[n]

    def _take(self, count: int) -> list[int]:
        if count > len(self._free):
            size = len(self._parents)
            more = max(count, size // 4)
            self._names = np.pad(self._names, ((0, more), (0, 0)), constant_values=_EMPTY)
            self._tags = np.pad(self._tags, ((0, more), (0, 0)))
            self._tokens = np.pad(self._tokens, ((0, more), (0, 0)))
            self._parents += [_EMPTY] * more
            self._free += range(size, size + more)
        return [self._free.pop() for _ in range(count)]

    def _release(self, rows: list[int]) -> None:
        self._names[rows] = _EMPTY
        self._free += rows
        for row in rows if self._images else ():
            self._images.pop(row, None)
