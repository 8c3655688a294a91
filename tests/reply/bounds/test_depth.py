import random

from render_serve.reply.bounds.meter import deepest


def heaviest_path(weights, edges, path=()):
    """The plain reference: tries every path."""
    onward = edges[path[-1]] if path else edges
    return max(
        (weights[v] + heaviest_path(weights, edges, (*path, v)) for v in onward if v not in path),
        default=0,
    )


def random_graph(rng, cycles):
    names = rng.sample(range(8), rng.randint(1, 8))
    density = rng.random() / 2
    edges = {v: [w for w in names if (cycles or w > v) and rng.random() < density] for v in names}
    return {v: rng.randint(1, 9) for v in names}, edges


def test_no_path_is_heavier_than_the_bound():
    rng = random.Random(1)
    for _ in range(2000):
        weights, edges = random_graph(rng, cycles=True)
        assert heaviest_path(weights, edges) <= deepest(weights, edges) <= sum(weights.values())


def test_the_bound_is_exact_without_cycles():
    rng = random.Random(2)
    for _ in range(500):
        weights, edges = random_graph(rng, cycles=False)
        assert deepest(weights, edges) == heaviest_path(weights, edges)


def test_cycles_through_one_hub_do_not_add_up():
    edges = {0: range(1, 1000)} | dict.fromkeys(range(1, 1000), (0,))
    assert deepest(dict.fromkeys(edges, 1), edges) == 3


def test_a_long_ring_needs_no_stack():
    edges = {i: [(i + 1) % 5000] for i in range(5000)}
    assert deepest(dict.fromkeys(edges, 1), edges) == 5000
