"""How deep a compiler can recurse through definitions that refer to each other."""

from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


def deepest(weights: Mapping[T, int], edges: Mapping[T, Collection[T]]) -> int:
    """No path without a repeated vertex weighs more. Exact if there are no cycles.

    A compiler enters each definition once, but in an order of its own, so any such path may be
    its stack. Finding the heaviest is NP-hard. This bound takes linear time.
    """
    depths: dict[T, int] = {}
    for members, heads in _components(edges):
        # Every cycle has a head, so a path is made of runs without cycles: one from where it
        # comes in, and at most one from each head.
        runs: dict[T, int] = {}
        for vertex in members:
            onward = (runs.get(other, 0) for other in edges[vertex] if other not in heads)
            runs[vertex] = weights[vertex] + max(onward, default=0)
        first = max((runs[vertex] for vertex in members if vertex not in heads), default=0)
        inside = min(first + sum(runs[h] for h in heads), sum(weights[v] for v in members))
        beyond = max((depths.get(other, 0) for v in members for other in edges[v]), default=0)
        depths.update(dict.fromkeys(members, inside + beyond))
    return max(depths.values(), default=0)


def _components(edges: Mapping[T, Collection[T]]) -> Iterator[tuple[list[T], set[T]]]:
    """Tarjan's strongly connected components, each after those that it leads to.

    Members come in the order in which the search left them. Heads are those it came back to.
    """
    order: dict[T, int] = {}
    low: dict[T, int] = {}  # Of the vertices that have no component yet.
    left: list[T] = []
    heads: set[T] = set()
    path: dict[T, tuple[Iterator[T], int]] = {}  # With the length of `left` on entering.

    def enter(vertex: T) -> None:
        order[vertex] = low[vertex] = len(order)
        path[vertex] = iter(edges[vertex]), len(left)

    for root in edges:
        if root not in order:
            enter(root)
        while path:
            vertex = next(reversed(path))
            for other in path[vertex][0]:
                if other not in order:
                    enter(other)
                    break
                if other in path and other != vertex:
                    heads.add(other)
            else:
                _, (_, start) = path.popitem()
                left.append(vertex)
                low[vertex] = min(low.get(v, len(order)) for v in (vertex, *edges[vertex]))
                if low[vertex] == order[vertex]:
                    members, left[start:] = left[start:], []
                    for member in members:
                        del low[member]
                    yield members, heads.intersection(members)
