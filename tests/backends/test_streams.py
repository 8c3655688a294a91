"""The short ways to write a prompt and to read an event, beside the plain ones."""

import json
import random

import numpy as np
import pytest

from render_serve.backends.backend import dumps, dumps_with_prompt
from render_serve.backends.client import WorkerFault
from render_serve.backends.streams import ChunkDecoder, EventDecoder
from render_serve.protocol.engine import SamplingParams
from render_serve.protocol.rendered import Segment
from tests.support.fleet import ids_request

USUAL = b'data: {"id":"a","choices":[{"token_ids":[%b],"finish_reason":null}]}\n\n'
UNUSUAL = [
    USUAL.replace(b"null", b'"stop"'),
    USUAL.replace(b"\n", b"\r\n"),
    USUAL.replace(b'"id":"a"', b'"usage":{"prompt_tokens_details":{"cached_tokens":3}}'),
    USUAL + b'data: {"usage":{"prompt_tokens_details":{"cached_tokens":4}}}\n\n',
    USUAL + b"data: [DONE]\n\n",
    USUAL + USUAL % b"5",
    USUAL + USUAL[:20],
    USUAL[20:],
    b'data: {"other":{"token_ids":[%b]},"choices":[{"token_ids":[5]}]}\n\n',
    b'data: {"other":{"token_ids":[%b]},"choices":[{"token_\\u0069ds":[5]}]}\n\n',
]
ODD_IDS = [b"", b"0", b"05", b"-1", b"5,6", b"1.0", b" 5", b"4294967295", b"4294967296"]


def fed(feed, pieces):
    results = []
    try:
        results.extend(map(feed, pieces))
    except WorkerFault as fault:
        results.append(fault.kind)
    return results


def test_skimming_events_gives_what_parsing_them_does():
    rng, skimmed = random.Random(0), 0
    for _ in range(1500):
        pieces = []
        for form in rng.choices([USUAL, *UNUSUAL], [6] + [1] * len(UNUSUAL), k=4):
            for _ in range(rng.randint(1, 3)):
                ids = ODD_IDS if rng.random() < 0.1 else [b"5", b"17", b"151643"]
                pieces.append(form % rng.choice(ids))
        quick, plain = ChunkDecoder(SamplingParams()), ChunkDecoder(SamplingParams())
        expected = fed(lambda data, plain=plain: EventDecoder.feed(plain, data), pieces)
        assert fed(quick.feed, pieces) == expected, pieces
        assert quick.done == plain.done
        skimmed += quick._mould is not None
    assert skimmed > 100


@pytest.mark.parametrize("seed", range(20))
def test_a_prompt_written_from_its_segments_is_the_same_prompt(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.choice([0, 1, 300, 3000], rng.integers(1, 8))
    *segments, output = (
        Segment(rng.integers(0, 1 << 32, n, np.uint32)) for n in [*sizes, seed % 3]
    )
    ids = np.concatenate([segment.ids for segment in (*segments, output)])
    request = ids_request(ids, segments=segments)
    body = {"model": "m", "prompt": request.token_ids, "stop": ["]}"]}
    for _ in range(2):
        assert json.loads(dumps_with_prompt(body, request)) == json.loads(dumps(body))
