"""Credit for prompts with images. test_engines.py shows the same with the engines' own events."""

import random

import pytest

from render_serve.backends.sglang_images import label
from tests.router.kv.one_worker import EMBED, One, image, keys
from tests.support.kv_events import CLEARED, handles, removed, stored

TOKENS = [*range(40), *[EMBED] * 30, *range(43)]  # Seven blocks and a token.
RED, BLUE = ([image(name, 40, 30)] for name in ("red", "blue"))


def padded(tokens, images, lowest=2**61):
    tokens = list(tokens)
    for each in images:
        pads = [lowest + int(each.file.digest[n : n + 7], 16) for n in range(4)]
        tokens[each.start : each.end] = [pads[n % 4] for n in range(each.end - each.start)]
    return tokens


def overlapping(images, size, first, length):
    for at in range(first * size, length - size + 1, size):
        yield at, [each for each in images if each.start < at + size and each.end > at]


def from_vllm(tokens, images, size=16, first=0, salt=None, adapter=None, name="uuid:render-serve:"):
    event = stored(padded(tokens, images), size, first, salt, adapter)
    event["token_ids"] = tokens[first * size :][: len(event["token_ids"])]
    event["extra_keys"] = [
        [
            *filter(None, [adapter]),
            *([name + each.file.digest, each.start - at] for each in shown),
            *filter(None, [not at and salt]),
        ]
        or None
        for at, shown in overlapping(images, size, first, len(tokens))
    ]
    return event


def from_sglang(tokens, images, size=16, first=0, salt=None, adapter=None):
    event = stored(padded(tokens, images), size, first, salt, adapter, cache_salt=salt)
    event["extra_keys"] = None
    event["mm_routing_spans"] = [
        [[(a := max(e.start, at)) - at, min(e.end, at + size) - a, label(e)] for e in shown]
        for at, shown in overlapping(images, size, first, len(tokens))
    ]
    return event


@pytest.mark.parametrize(
    ("write", "size"),
    [*((from_vllm, size) for size in (4, 16, 24)), *((from_sglang, size) for size in (1, 32))],
)
def test_it_agrees_with_a_plain_set_of_prefixes(write, size):
    rng, one, held, step, past = random.Random(size), One(), set(), max(size, 16), 0

    def some_prompt():
        tokens, images = [], []
        for _ in range(rng.randint(1, 5)):
            tokens += [1] * rng.choice((1, 1, 1, 12))
            images.append(image(rng.choice("aaab"), len(tokens), rng.choice((4, 4, 4, 21))))
            tokens += [EMBED] * (images[-1].end - len(tokens))
        return [*tokens, *[2] * 20], images, *rng.choice([(None, None)] * 4 + [("s", "a")])

    for _ in range(80):
        tokens, images, *owner = some_prompt()
        names = handles(padded(tokens, images), size, *owner)
        first = next((n for n, name in enumerate(names) if name not in held), len(names))
        for end in sorted((rng.randint(first, len(names)), len(names))):  # Prefill comes in chunks.
            event = write(tokens, images, size, first, *owner)
            for field in event.keys() & {"block_hashes", "extra_keys", "mm_routing_spans"}:
                event[field] = event[field] and event[field][: end - first]
            event["token_ids"], first = event["token_ids"][: (end - first) * size], end
            one.hear(event)
        held.update(names)
        tokens, images, salt, adapter = some_prompt()
        names = handles(padded(tokens, images), size, salt, adapter)
        ends = names[step // size - 1 :: step // size]
        expected = step * [*(end in held for end in ends), False].index(False)
        assert one.overlap(keys(tokens, salt, adapter=adapter, images=images)) == expected
        past += expected > images[0].start
    assert 15 < past < 70


@pytest.mark.parametrize(
    ("name", "overlap"),
    [
        *((tag + "render-serve:", 112) for tag in ("", "uuid:", "an adapter:uuid:")),
        *((tag, 32) for tag in ("", "uuid:", "content:", "uuid:not-render-serve:")),
    ],
)
def test_only_our_own_identifier_matches(name, overlap):
    one = One()
    one.hear(from_vllm(TOKENS, RED, name=name))
    assert [one.overlap(keys(TOKENS, images=i)) for i in (RED, BLUE, [])] == [overlap, 32, 32]


def test_a_drafters_pair_for_the_next_block_is_left_out():
    one, tokens, images = One(), TOKENS[8:], [image("red", 32, 30)]
    event = from_vllm(tokens, images)
    event["extra_keys"][1] = [["uuid:render-serve:" + images[0].file.digest, 16]]
    one.hear(event)
    assert one.overlap(keys(tokens, images=images)) == 96


@pytest.mark.parametrize("as_text", [False, True])
def test_predictions_tell_pictures_of_one_size_apart(as_text):
    one = One()
    one.serve(keys(TOKENS, as_text=as_text, images=RED))
    asked = [keys(TOKENS, as_text=as_text, images=images) for images in (RED, BLUE, [])]
    assert [one.overlap(each, after=5) for each in asked] == [112, 32, 32]


@pytest.mark.parametrize(
    "event",
    [
        from_sglang(TOKENS, RED, 1) | {"mm_routing_spans": None},
        from_sglang(TOKENS, RED) | {"mm_routing_spans": [[[0, 16, "0123abcd"]]] * 7},
        stored(padded(TOKENS, RED, lowest=1_000_000)),
        from_vllm(TOKENS, RED, name="content:"),
        from_vllm(TOKENS, RED) | {"extra_keys": None},
    ],
    ids=["default format", "another's label", "older SGLang", "hashed again", "older vLLM"],
)
def test_a_prompt_whose_image_the_events_do_not_name_is_predicted_and_text_is_not(event):
    one, text = One(following=True), list(range(200, 300))
    for prompt in (keys(TOKENS, images=RED), keys(text)):
        one.serve(prompt)
    one.hear(event, own := stored(text, event["block_size"]))
    asked = [keys(TOKENS, images=RED), keys(TOKENS, images=BLUE), keys(text)]
    assert [one.overlap(each, after=5) for each in asked] == [112, 32, 96]
    one.hear(removed(own["block_hashes"]))
    assert one.index.is_precise(one.cache)
    assert one.overlap(keys(text)) == 0
    assert one.overlap(keys(TOKENS, images=RED), after=100) == 32


@pytest.mark.parametrize("events_first", [False, True])
@pytest.mark.parametrize("write", [from_vllm, from_sglang])
def test_a_named_image_loses_its_credit_when_it_is_evicted(write, events_first):
    one, event = One(following=True), write(TOKENS, RED)
    one.hear(*[event] * events_first)
    one.serve(keys(TOKENS, images=RED))
    one.hear(*[event] * (not events_first))
    one.hear(removed(event["block_hashes"][3:]))
    assert one.overlap(keys(TOKENS, images=RED), after=5) == 48


@pytest.mark.parametrize("wait", [0, 5])
def test_an_emptied_cache_has_no_unnamed_image(wait):
    one = One(following=True)
    one.serve(keys(TOKENS, images=RED))
    assert one.overlap(keys(TOKENS, images=RED), after=wait) == 112
    one.hear(CLEARED)
    assert one.overlap(keys(TOKENS, images=RED), after=5) == 0


@pytest.mark.parametrize("span", [[-1, 4], [15, 2], [0, 0], [0, 2**63], ["0", 1], [0]])
def test_a_span_that_makes_no_sense_costs_only_its_own_prompt(span):
    one, event = One(), from_sglang(TOKENS, RED)
    event["mm_routing_spans"][3] = [[*span, label(RED[0])]]
    event["mm_routing_spans"] += [[[0, 1, label(RED[0])]], 7]
    one.hear(event)
    assert one.overlap(keys(TOKENS, images=RED)) == 48
