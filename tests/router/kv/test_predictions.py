import math
import random
from collections import Counter

import numpy as np
import pytest

from render_serve.router.kv.predictions import (
    Predictions,
    PromptKeys,
    marked_tokens,
    marks_within,
)


class Plain:
    """An entry for every mark."""

    def __init__(self):
        self.running, self.recent = Counter(), {}

    def remember(self, marks, now):
        for at, mark in reversed(list(enumerate(marks))):
            self.recent.pop(mark, None)
            self.recent[mark] = now, marked_tokens(at + 1) - marked_tokens(at)

    def tokens(self):
        return sum(span for _, span in self.recent.values())

    def forget(self, before, max_marks, max_tokens):
        tokens = self.tokens()
        for mark, (time, span) in list(self.recent.items()):
            if time < before or len(self.recent) > max_marks or tokens > (max_tokens or math.inf):
                del self.recent[mark]
                tokens -= span

    def overlap(self, marks):
        held = [mark in self.recent or self.running[mark] > 0 for mark in marks]
        return marked_tokens([*held, False].index(False))


def runs(run):
    return sum(1 + runs(child) for child in run.children.values())


@pytest.mark.parametrize("seed", range(8))
def test_the_tree_agrees_with_an_entry_for_every_mark(seed):
    rng = random.Random(seed)
    tree, plain, prompts, running, hits = Predictions(), Plain(), [[]], [], 0

    def some_keys():
        old = rng.choice(prompts[-8:])[:2000]
        kept = rng.choice((len(old), len(old), rng.randint(0, len(old))))
        prompts.append(old[:kept] + [rng.randrange(3)] * rng.choice((0, 5, 16, 40, 300)))
        return PromptKeys(np.array(prompts[-1], np.uint32), None)

    for now in range(600):
        if (move := rng.random()) < 0.4:
            running.append(keys := some_keys())
            tree.hold(keys)
            plain.running.update(keys.marks)
        elif move < 0.85 and running:
            keys, computed = running.pop(rng.randrange(len(running))), rng.random() < 0.8
            tree.release(keys, now if computed else None)
            plain.running -= Counter(keys.marks)
            plain.remember(keys.marks if computed else [], now)
        else:
            limits = now - rng.choice((20, 200)), rng.choice((30, 500)), rng.choice((None, 1500))
            tree.forget(*limits)
            plain.forget(*limits)
        marks = some_keys().marks
        assert tree.overlap(marks) == plain.overlap(marks)
        assert len(tree) == len(plain.running.keys() | plain.recent.keys())
        assert tree.remembered_tokens == plain.tokens()
        if count := rng.randint(0, len(marks)):
            assert tree.running(marks, count) == plain.running[marks[count - 1]]
        hits += tree.overlap(marks) > 512
    assert hits > 20
    for keys in running:
        tree.release(keys)
    tree.forget(math.inf)
    assert runs(tree._root) == len(tree) == 0


def test_a_conversation_stays_one_run_as_it_grows():
    tree = Predictions()
    for turn in range(1, 50):
        tree.hold(keys := PromptKeys(np.arange(300 * turn, dtype=np.uint32), None))
        tree.release(keys, turn)
    assert (runs(tree._root), len(tree)) == (1, len(keys.marks))


def test_marks_within_undoes_marked_tokens():
    for tokens in range(1000):
        marks = marks_within(tokens)
        assert marked_tokens(marks) <= tokens < marked_tokens(marks + 1)
