"""Places among tokens agree with the offsets of `tokenizers`, and hold where it has none."""

import functools
import itertools
import random

import numpy as np
import pytest

from render_serve.protocol.errors import LimitError
from render_serve.render import budget
from render_serve.render.encoding.encoder import PlainEncoder
from render_serve.render.loading.tokenizer import ModelTokenizer
from render_serve.render.spans.offsets import Offsets, Spellings
from tests.support.tokenizer_builds import BUILDS, build

FRAGMENTS = [
    *"abtT12\n\r,.\"'_/<>[]é中文，。да😀ß\xa0",
    *(" ", " ", "  ", "\n\n", "the", " the", " cat", "a b", "'s", "1234"),
]
# They rewrite or lose so much that a place may stay unknown, or be a space off.
LOSSY = {"xlm-roberta", "lowercase-normalized", "strip", "prepend-unk", "prepend-normalized"}


@functools.cache
def spellings(name):
    backend = build(name)
    added = backend.get_added_tokens_decoder()
    return Spellings(ModelTokenizer(backend, {}, added, backend.get_vocab_size()))


def encode(name, text):
    return build(name).encode(text, add_special_tokens=False).ids


def cuts(name, parts, ids=None, kept=0, frame=(0, 0), **options):
    """Before, between and after the parts."""
    text = "".join(parts)
    ids = np.array(encode(name, text) if ids is None else ids, np.uint32)
    places = [0, *itertools.accumulate(map(len, parts))]
    found = Offsets(text, ids, spellings(name), kept, frame).cuts(places, **options)
    return [tuple(found[place]) for place in places]


def reference(encoding, parts):
    own = [at for at, sequence in enumerate(encoding.sequence_ids) if sequence == 0]
    spans = [encoding.offsets[at] for at in own]
    return [
        (
            own[0] + sum(end <= at for _, end in spans),
            own[0] + sum(start < at for start, _ in spans),
        )
        for at in [0, *itertools.accumulate(map(len, parts))]
    ]


def clean(*runs):
    """The cuts around these runs of IDs."""
    return [(at, at) for at in [0, *itertools.accumulate(map(len, runs))]]


@pytest.mark.parametrize("name", [name for name in BUILDS if name not in LOSSY])
def test_equal_to_the_offsets_of_tokenizers(name):
    added = [token.content for token in build(name).get_added_tokens_decoder().values()]
    rng, pool = random.Random(0), FRAGMENTS + [text for text in added[:12] if text.strip()]
    for _ in range(100):
        parts, add = rng.choices(pool, k=rng.randrange(1, 14)), rng.random() < 0.5
        encoding = build(name).encode("".join(parts), add_special_tokens=add)
        frame = spellings(name).frame if add else (0, 0)
        found = cuts(name, parts, encoding.ids, frame=frame, spaces_count=True)
        assert found == reference(encoding, parts), parts


@pytest.mark.parametrize("name", ["qwen", "lowercase-normalized", "prepend-unk", "smol"])
def test_rewritten_text_between_the_places_does_not_move_them(name):
    """Composed, lowered, unknown or dropped letters, and no added token to go by."""
    texts = ["cafe\u0301", "\u1100\u1161 Ａb", "e\u0301", "A \x04 B", "x\u0301 😀 o\u0308"]
    rng = random.Random(0)
    for _ in range(30):
        parts = [part for text in rng.choices(texts, k=6) for part in (f"{text}\n", "said:\n")]
        ends = [len(encode(name, "".join(parts[:count]))) for count in range(len(parts) + 1)]
        assert cuts(name, parts) == [(end, end) for end in ends], parts


def test_a_place_that_was_rewritten_has_every_token_that_may_hold_it():
    ids = encode("qwen", "é")
    assert cuts("qwen", ["e", "\u0301"])[1] == (0, len(ids))


def test_swallowed_spaces_belong_to_a_token_only_on_request():
    parts = ["<r>\n", " a", " ", "<l>"]
    assert len(encode("o200k-flagged", "".join(parts))) == 3
    assert cuts("o200k-flagged", parts) == [(0, 0), (1, 1), (2, 2), (2, 2), (3, 3)]
    assert cuts("o200k-flagged", parts, spaces_count=True)[1:4] == [(0, 1), (2, 2), (2, 3)]


@pytest.mark.parametrize("name", ["granite", "phi-3-mini", "prepend-flagged", "metaspace-first"])
def test_escaped_control_text_is_not_taken_for_the_token(name):
    added = build(name).get_added_tokens_decoder().values()
    marker = next((t.content for t in added if t.rstrip and t.special), "<|end_of_role|>")
    parts = [marker, f"say {marker}  it", marker, "no", marker]
    start = len(marker) + 4
    literal = [(start, start + len(marker))]
    ids = PlainEncoder(build(name)).encode("".join(parts), literal=literal).ids.tolist()
    real = [at for at, token in enumerate(ids) if token == build(name).token_to_id(marker)]
    assert len(real) == 3
    assert cuts(name, parts, ids) == [(at + side,) * 2 for at in real for side in (0, 1)]


@pytest.mark.parametrize("name", ["smol", "granite", "phi-3-mini", "phi-3-vision"])
def test_given_ids_need_not_be_the_encoding_of_their_text(name):
    """Any IDs at all: they hold broken characters, and some have no token."""
    backend, rng = build(name), random.Random(0)
    size, added = backend.get_vocab_size(), backend.get_added_tokens_decoder()
    marker = next(i for i, token in added.items() if token.special and token.content != "<unk>")
    pool = [i for i in range(500) if i not in added] + [size + 5] * 10
    for _ in range(60):
        runs = [run for _ in range(3) for run in ([marker], rng.choices(pool, k=rng.randrange(9)))]
        runs = [run + [pool[0]] * (size + 5 in run[-1:]) for run in runs]
        given = [i for run in runs for i in run]
        mark = added[marker].content
        said = backend.decode(given, skip_special_tokens=False).split(mark)[1:]
        parts = [part for text in said for part in (mark, text)]
        rest = encode(name, f"{mark}more")
        found = cuts(name, [*parts, f"{mark}more"], given + rest, kept=len(given))
        assert found[:-1] == clean(*runs), (runs, parts)


def test_an_id_without_a_token_goes_with_what_follows_and_is_not_remembered():
    assert cuts("smol", ["a", "b"], [81, 1 << 30, 82], kept=3) == [(0, 0), (1, 1), (3, 3)]
    assert 1 << 30 not in spellings("smol")


def test_the_budget_is_checked_first():
    token = budget.current.set(budget.RequestBudget(1 << 20))
    try:
        with pytest.raises(LimitError, match="places of the prompt's tokens"):
            cuts("smol", ["a" * 100_000], [81] * 100_000)
    finally:
        budget.current.reset(token)
