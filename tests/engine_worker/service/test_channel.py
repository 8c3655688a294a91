import asyncio
import pickle
import random
import socket
from dataclasses import replace

import pytest

from render_serve.engine_worker.service.channel import Channel
from render_serve.engine_worker.service.messages import SharedParts, pack_outputs, unpack_outputs
from render_serve.protocol.engine import Logprob, PositionLogprobs, StructuredOutputs, TokenDelta
from render_serve.protocol.errors import Overloaded
from tests.support.engines import request


@pytest.fixture
async def ends():
    channels = [Channel(end) for end in socket.socketpair()]
    yield channels
    for channel in channels:
        channel.close()


async def test_a_sender_never_waits_and_a_late_reader_gets_everything_in_order(ends):
    (sender, reader), rng = ends, random.Random(0)
    messages = [rng.randbytes(rng.choice([0, 1, 7, 300, 700_000])) for _ in range(40)]
    sender.listen(None, lambda: None)
    await asyncio.to_thread(lambda: [sender.send(message) for message in messages])
    assert sender.backlog > 1 << 20
    received, ended = asyncio.Queue(), asyncio.Event()
    reader.listen(received.put_nowait, ended.set)
    assert [await received.get() for _ in messages] == messages
    assert sender.backlog == 0
    sender.close()
    await ended.wait()
    reader.send("to nobody")
    assert reader.backlog == 0


async def test_the_end_shows_at_start_up_too(ends):
    ends[0].put("last words")
    ends[0].close()
    ends[1].put("to nobody")
    assert ends[1].get() == "last words"
    with pytest.raises(EOFError):
        ends[1].get()


def test_outputs_arrive_as_they_were():
    scores = PositionLogprobs(Logprob(5, float("-inf"), 2), [Logprob(6, -0.1, 1)])
    deltas = [TokenDelta([1]), TokenDelta([5], "stop", 5, [scores], 0, [None, scores])]
    outputs = [*enumerate(deltas), (9, Overloaded("a lone \ud800", param="p"))]
    *got, (number, error) = unpack_outputs(pack_outputs(outputs))
    assert got == outputs[:2]
    assert got[1][1].prompt_logprobs[1].top[0].token_id == 6
    assert (number, error.status, error.message, error.param) == (9, 429, "a lone \ud800", "p")


def test_sequences_of_one_request_send_its_large_parts_once():
    shape, bias = StructuredOutputs(regex="a" * 50_000), dict.fromkeys(range(20_000), 1.0)
    first = request(range(20_000), structured_outputs=shape, logit_bias=bias, cache_salt="s")
    parts, held, sizes = SharedParts(), {}, []
    for number in range(3):
        one = replace(first, sampling=replace(first.sampling, seed=number))
        sizes.append(len(data := pickle.dumps(parts.admit(number, one))))
        whole = pickle.loads(data).whole(held)
        assert (whole.sampling, whole.cache_salt) == (one.sampling, "s")
        assert (whole.token_ids == one.token_ids).all()
    assert sizes[0] > 300_000 > 100 * max(sizes[1:])
    assert [set(parts.close(number).unused) for number in (0, 2, 1)] == [set(), set(), set(held)]
    assert parts.close(1) is None
    assert parts.admit(3, first).parts.keys() == held.keys()
