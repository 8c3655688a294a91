"""The tuned encoder equals the plain one, which equals `tokenizers`."""

import functools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from render_serve.render.encoding.encoder import PlainEncoder
from render_serve.render.encoding.fast import admit
from render_serve.render.encoding.stages import Stages
from render_serve.render.encoding.tuned import TunedEncoder
from tests.support.tokenizer_builds import BUILDS, PROSE, build

FRAGMENTS = [
    *"abtT12 \n\t\r,.\"'_/<>[]é中文，。▁да😀ß\x04\x1c\x85\xa0\u0301\u3000\U00050000",
    *(" ", " ", "  ", "\n\n", "the", " the", "cat", " cat", "a b", "'s", "'LL", "1234", "<n>"),
]


@functools.cache
def encoders(name):
    fast = admit(stages := Stages(build(name)))
    # Tiny chunks put a cut at nearly every place that is claimed to be safe.
    return (
        PlainEncoder(build(name)),
        TunedEncoder(stages, 1 << 20, fast, chunk_chars=1),
        TunedEncoder(stages, 1 << 20, fast, chunk_chars=16_000),  # Texts go to fastokens whole.
        TunedEncoder(stages, 20_000, None, chunk_chars=5),
    )


def fragments(name):
    added = [token.content for token in build(name).get_added_tokens_decoder().values()]
    added = added[:8] + added[-4:]
    return [*FRAGMENTS, *added, *added, *(text[:-1] for text in added)]


def check(name, text, add, literal):
    plain, *tuned = encoders(name)
    expected = plain.encode(text, add_special_tokens=add, literal=literal).ids.tolist()
    if not literal:
        assert expected == build(name).encode(text, add_special_tokens=add).ids
    for encoder in tuned * 2:  # Cold, then warm.
        got = encoder.encode(text, add_special_tokens=add, literal=literal)
        assert got.ids.tolist() == expected, (text, literal)


@pytest.mark.parametrize("name", BUILDS)
def test_any_text(name):
    part = st.sampled_from(fragments(name)) | st.characters(codec="utf-8")

    @settings(max_examples=40)
    @given(st.lists(part, max_size=30).map("".join), st.booleans())
    def run(text, add):
        check(name, text, add, ())

    run()


@pytest.mark.parametrize("rounds", [80, pytest.param(5000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", BUILDS)
def test_dense_mixtures_with_and_without_literal_ranges(name, rounds):
    rng, parts = random.Random(0), fragments(name)
    for _ in range(rounds):
        text = "".join(rng.choices(rng.sample(parts, rng.choice([4, 12, 40])), k=rng.randrange(25)))
        edges = sorted(rng.sample(range(len(text) + 1), min(len(text), 4)))
        check(name, text, rng.random() < 0.5, ())
        check(name, text, False, list(zip(edges[::2], edges[1::2], strict=False)))


@pytest.mark.parametrize("name", BUILDS)
def test_prose(name):
    check(name, PROSE[50_000:54_000], True, ())


@pytest.mark.parametrize("name", BUILDS)
def test_a_range_that_touches_no_token_changes_nothing(name):
    rng, parts = random.Random(1), fragments(name)
    for _ in range(150):
        before, after = ("".join(rng.choices(parts, k=rng.randrange(8))) for _ in range(2))
        text, at = f"{before}%%%{after}", len(before) + 1
        got = encoders(name)[0].encode(text, add_special_tokens=True, literal=[(at, at + 1)])
        assert got.ids.tolist() == build(name).encode(text).ids, text


@pytest.mark.parametrize("name", BUILDS)
def test_a_text_that_grows_and_is_edited_near_its_end(name):
    rng, parts, text = random.Random(2), [*fragments(name), *["[[", "halt", "]]", "]"] * 5], ""
    for turn in range(120):
        kept = max(0, len(text) - rng.choice([0, 0, 1, 3, 9, 20])) if turn % 30 else 0
        text = text[:kept] + "".join(rng.choices(parts, k=rng.randrange(6)))
        check(name, text, turn % 2 == 0, ())


@pytest.mark.parametrize("name", ["smol", "granite", "llama3", "qwen", "tekken-normalized"])
def test_only_plain_added_tokens_are_left_to_fastokens(name):
    assert encoders(name)[1].fast.knows_tokens == (name != "tekken-normalized")
