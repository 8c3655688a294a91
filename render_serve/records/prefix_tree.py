"""A radix tree of token sequences. The tokens stay in a file, so memory holds only its shape."""

from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np
import numpy.typing as npt

from render_serve.protocol.rendered import TokenIds


class Spill:
    """Arrays that are put aside in a temporary file."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def put(self, values: npt.NDArray[Any]) -> int:
        offset = self._file.seek(0, 2)
        self._file.write(values.tobytes())
        return offset

    def get(self, offset: int, count: int, kind: type[np.number[Any]]) -> npt.NDArray[Any]:
        self._file.seek(offset)
        return np.frombuffer(self._file.read(count * np.dtype(kind).itemsize), kind)


class PrefixTree:
    """A node is a number. It stands for one sequence, and goes on doing so as the tree grows."""

    def __init__(self, spill: Spill) -> None:
        self._spill = spill
        self.lengths: list[int] = []
        self._above: list[int | None] = []
        self._offsets: list[int] = []  # Of the tokens that a node has more than the one above.
        self._below: dict[tuple[int, int], int] = {}  # By a node and the next token.

    def new_root(self) -> int:
        return self._add(None, 0, 0)

    def extend(self, node: int, token_ids: Sequence[int]) -> int:
        rest = np.array(token_ids, np.uint32)
        while len(rest):
            length, key = self.lengths[node], (node, int(rest[0]))
            if (below := self._below.get(key)) is None:
                below = self._below[key] = self._add(
                    node, length + len(rest), self._spill.put(rest)
                )
                return below
            edge = self._edge(below, min(len(rest), self.lengths[below] - length))
            differs = np.flatnonzero(edge != rest[: len(edge)])
            shared = int(differs[0]) if len(differs) else len(edge)
            node, rest = self.cut(below, length + shared), rest[shared:]
        return node

    def cut(self, node: int, length: int) -> int:
        """The node for the first `length` tokens of another."""
        while (above := self._above[node]) is not None and self.lengths[above] >= length:
            node = above
        if above is None or self.lengths[node] == length:
            return node
        middle = self._add(above, length, self._offsets[node])
        self._offsets[node] += 4 * (length - self.lengths[above])
        self._above[node] = middle
        self._below[above, int(self._edge(middle, 1)[0])] = middle
        self._below[middle, int(self._edge(node, 1)[0])] = node
        return middle

    def prefixes(self, node: int | None) -> Iterator[int]:
        """The node itself and those above it, longest first."""
        while node is not None:
            yield node
            node = self._above[node]

    def tokens(self, node: int) -> TokenIds:
        ids = np.empty(self.lengths[node], np.uint32)
        while (above := self._above[node]) is not None:
            start, end = self.lengths[above], self.lengths[node]
            ids[start:end], node = self._edge(node, end - start), above
        return ids

    def _edge(self, node: int, count: int) -> TokenIds:
        return self._spill.get(self._offsets[node], count, np.uint32)

    def _add(self, above: int | None, length: int, offset: int) -> int:
        self._above.append(above)
        self.lengths.append(length)
        self._offsets.append(offset)
        return len(self.lengths) - 1
