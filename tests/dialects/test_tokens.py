import dataclasses
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from render_serve.backends.client import WorkerFault
from render_serve.backends.ours import write_generate
from render_serve.backends.streams import ChunkDecoder
from render_serve.dialects.fields import encode_ids
from render_serve.dialects.logprobs import TokenNames
from render_serve.dialects.tokens.reader import read_generate
from render_serve.dialects.tokens.writer import GenerateWriter
from render_serve.dialects.writing import Reply
from render_serve.protocol.call import Call, ReplyOptions
from render_serve.protocol.engine import (
    Logprob,
    PositionLogprobs,
    SamplingParams,
    StructuredOutputs,
    TokenDelta,
    TokenRequest,
)
from render_serve.protocol.errors import RenderError
from render_serve.reply.sequence import SequenceReader

EVERY_FIELD = SamplingParams(
    max_tokens=16,
    min_tokens=2,
    temperature=0.0,
    top_p=0.5,
    top_k=7,
    min_p=0.1,
    presence_penalty=-1.0,
    frequency_penalty=1.0,
    repetition_penalty=1.1,
    seed=0,
    logit_bias={3: -5.0},
    ignore_eos=True,
    stop_token_ids=(4, 5),
    logprobs=0,
    prompt_logprobs=0,
    logprobs_mode="processed_logprobs",
    structured_outputs=StructuredOutputs(json={"maximum": 10**30}, after_token_ids=(8, 9)),
    resumed_tokens=1,
    own_syntax=StructuredOutputs(grammar='start: "a"', after_token_ids=(8,)),
)


def round_trip(sampling, packed=True):
    ids = np.array([1, 70_000, 2**31 - 1], np.uint32)
    sent = TokenRequest(
        request_id="r",
        token_ids=ids,
        sampling=sampling,
        fingerprint="f",
        cache_salt="s",
        priority=-3,
    )
    got = read_generate(json.loads(write_generate(sent, packed=packed))).request
    assert got.token_ids.tolist() == ids.tolist()
    assert (got.request_id, got.fingerprint, got.cache_salt, got.priority) == ("r", "f", "s", -3)
    return got.sampling


@pytest.mark.parametrize("packed", [True, False])
def test_every_sampling_field_survives(packed):
    for field in dataclasses.fields(SamplingParams):
        assert getattr(EVERY_FIELD, field.name) != getattr(SamplingParams(), field.name), field.name
    assert round_trip(EVERY_FIELD, packed) == EVERY_FIELD
    assert round_trip(SamplingParams(), packed) == SamplingParams()


@pytest.mark.parametrize(
    "kind",
    [{"json": {}}, {"json_object": True}, {"regex": ""}, {"choice": ("a",)}, {"grammar": "g"}],
)
def test_every_constraint_survives(kind):
    sampling = SamplingParams(structured_outputs=StructuredOutputs(**kind))
    assert round_trip(sampling) == sampling


def test_packed_ids_are_little_endian():
    assert encode_ids(np.array([1, 0x01020304], np.uint32)) == "AQAAAAQDAgE="


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"token_ids": None}, "token_ids"),
        ({"token_ids": []}, "token_ids"),
        ({"token_ids": [1, -1]}, "token_ids[1]"),
        ({"token_ids_b64": "AQAAAA=="}, "token_ids_b64"),
        ({"token_ids": None, "token_ids_b64": "AQAA"}, "token_ids_b64"),
        ({"token_ids": None, "token_ids_b64": "é!"}, "token_ids_b64"),
        ({"schema_version": 2}, "schema_version"),
        ({"features": {"mm_hashes": {}}}, "features.mm_placeholders"),
        ({"sampling_params": {"bad_words": ["a"]}}, "sampling_params.bad_words"),
        ({"sampling_params": {"min_tokens": 3, "max_tokens": 2}}, "sampling_params.min_tokens"),
        (
            {"sampling_params": {"structured_outputs": {"structural_tag": "{}"}}},
            "sampling_params.structured_outputs.structural_tag",
        ),
        (
            {"sampling_params": {"extra_args": {"resumed_tokens": 1}}},
            "sampling_params.extra_args.resumed_tokens",
        ),
        ({"output_mode": "derender", "stream": True}, "output_mode"),
    ],
)
def test_a_bad_field_is_refused_by_its_path(fields, param):
    with pytest.raises(RenderError) as caught:
        read_generate({"token_ids": [1], **fields})
    assert caught.value.param == param


BEST, SECOND, UNLIKELY = Logprob(7, -0.1, 1), Logprob(3, -2.5, 2), Logprob(9, -11.0, 40)
DELTAS = [
    TokenDelta(
        [3, 9],
        logprobs=[
            PositionLogprobs(SECOND, [BEST, SECOND]),
            PositionLogprobs(UNLIKELY, [BEST, SECOND]),
        ],
        cached_tokens=2,
        prompt_logprobs=[None, PositionLogprobs(UNLIKELY, [BEST]), PositionLogprobs(BEST, [BEST])],
    ),
    TokenDelta([7], "stop", 7, [PositionLogprobs(BEST, [BEST, SECOND])], cached_tokens=2),
]


@given(st.integers(1, 400))
def test_deltas_survive_the_stream_however_it_is_cut(size):
    call = Call(prompts=(), reply=ReplyOptions(include_usage=True))
    reply = Reply(id="r", model="m", created=0, call=call, names=TokenNames(bytes))
    reply.usage.prompt_tokens = 3
    writer = GenerateWriter(reply)
    sequence = SequenceReader(0, None, call.reply, reply.usage, stop_token_ids=[7])
    data = b"".join([writer.step(sequence.read(delta)) for delta in DELTAS]) + writer.close()
    decoder = ChunkDecoder(SamplingParams(logprobs=2, prompt_logprobs=1))
    pieces = [data[at : at + size] for at in range(0, len(data), size)]
    assert [delta for piece in pieces for delta in decoder.feed(piece)] == DELTAS
    assert decoder.done


def test_a_stream_that_ends_before_its_sequence_is_not_done():
    decoder = ChunkDecoder(SamplingParams())
    data = b': ping\r\n\r\ndata: {"choices":[{"token_ids":[4]}]}\r\n\r\ndata: [DONE]\r\n\r\n'
    assert decoder.feed(data) == [TokenDelta([4])]
    assert not decoder.done


@pytest.mark.parametrize(
    ("data", "kind"),
    [
        (b'{"error":{"message":"no","code":409}}', "stale"),
        (b'{"error":{"message":"no","code":500}}', "failed"),
        (b'{"error":{"message":"no","code":503}}', "failed"),
        (b'{"choices":[{"token_ids":"x"}]}', "broken"),
        (b"{broken", "broken"),
    ],
)
def test_error_events_and_damage_raise(data, kind):
    with pytest.raises(WorkerFault) as caught:
        ChunkDecoder(SamplingParams()).feed(b"data: " + data + b"\n\n")
    assert caught.value.kind == kind
