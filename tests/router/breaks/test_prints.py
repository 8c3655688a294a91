import random

import numpy as np
import pytest

from render_serve.router.breaks.prints import BLOCK, ENDING, compare


def first_difference(one, other):
    return next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), None)


def printed(ids, earlier=None):
    return compare(np.array(ids, np.uint32), (), earlier)


def fork_of(earlier, later):
    own, fork = printed(later, printed(earlier)[0])
    assert own == printed(later)[0]
    return fork


@pytest.mark.parametrize("seed", range(4))
def test_the_fork_holds_the_first_token_that_differs(seed):
    rng = random.Random(seed)
    for _ in range(1000):
        earlier = [rng.randrange(1 << rng.choice([1, 18])) for _ in range(rng.randrange(1, 90))]
        later = earlier + [rng.randrange(1 << 18) for _ in range(rng.randrange(40))]
        for _ in range(rng.choice([0, 1, 1, 2])):
            at = rng.randrange(len(earlier))
            later[at : at + rng.randrange(2)] = [rng.randrange(1 << 18)]
        at, fork = first_difference(earlier, later), fork_of(earlier, later)
        if at is None:
            assert fork is None
        else:
            assert fork.start <= at < fork.end <= fork.start + BLOCK
            assert (fork.start >= len(earlier) - ENDING) == (at >= len(earlier) - ENDING)


def test_a_shorter_prompt_forks_where_it_differs():
    earlier = list(range(200))
    assert fork_of(earlier, [*earlier[:70], 7, 7]) == (64, 72)
    assert fork_of(earlier, earlier[:64]) is None


def test_a_print_takes_a_quarter_of_a_byte_for_a_token():
    assert len(printed(range(40_007))[0].blocks) == 10_000


def test_ids_that_are_a_view_give_the_same_print():
    ids = np.arange(101, dtype=np.uint32)
    assert compare(ids[1:], (), None) == printed(range(1, 101))
