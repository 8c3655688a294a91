"""Events that are cast from a mould, beside those that are written in full."""

import random
import re

import pytest

from render_serve.dialects import streams
from render_serve.dialects.logprobs import TokenNames
from render_serve.dialects.registry import DIALECTS
from render_serve.dialects.writing import Reply
from render_serve.protocol.reply import (
    ArgumentsDelta,
    CallStart,
    ContentDelta,
    ReasoningDelta,
    Step,
)
from tests.support.dialects import CHAT, COMPLETIONS, RESPONSES, SIMPLE, read_call
from tests.support.scripted_engine import fake_logprobs

TEXTS = ["a", " word", "", '"', "\\", "\n\n", "%b %d", "é🙂", "\x00", "\u2028"]
USAGE = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
CUSTOM = {"tools": [{"type": "custom", "name": "free"}]}
CASES = [
    *((path, {}) for path in SIMPLE),
    *((path, more) for path in (CHAT, COMPLETIONS) for more in ({"n": 3}, USAGE)),
    (CHAT, {"return_token_ids": True}),
    (RESPONSES, CUSTOM),
]


def steps_of(rng, choices):
    kinds, calls = [ContentDelta] * choices, [-1] * choices
    has_logprobs = rng.random() < 0.2
    for _ in range(60):
        index, events = rng.randrange(choices), []
        for _ in range(rng.choice([0, 1, 1, 1, 1, 2])):
            if rng.random() < 0.15:
                kinds[index] = rng.choice([ContentDelta, ReasoningDelta, ArgumentsDelta])
                if kinds[index] is ArgumentsDelta:
                    calls[index] += 1
                    events.append(CallStart(calls[index], rng.choice(["f", "free"])))
                    continue
            of_call = [calls[index]] * (kinds[index] is ArgumentsDelta)
            events.append(kinds[index](*of_call, rng.choice(TEXTS)))
        logprobs = [fake_logprobs(7, 1)] if has_logprobs and rng.random() < 0.5 else None
        yield Step(index, events, [rng.randrange(99)], logprobs)
    for index in range(choices):
        yield Step(index, [ContentDelta("end")], [2], finish_reason="stop")


def written(path, body, seed):
    call = read_call(path, body)
    names = TokenNames(lambda token: b"a")
    reply = Reply(id="%b", model="m", created=0, call=call, names=names, request=body)
    writer = DIALECTS[path].writer(reply)
    events = [writer.open()]
    for step in steps_of(random.Random(seed), call.n):
        reply.usage.completion_tokens += 1
        events.append(writer.step(step))
    return [re.sub(rb'(?<=["_])[0-9a-f]{24}"', b"", data) for data in (*events, writer.close())]


@pytest.mark.parametrize(("path", "more"), CASES)
def test_moulds_change_no_byte(path, more, monkeypatch):
    body = SIMPLE[path] | {"stream": True} | more
    cast = [written(path, body, seed) for seed in range(30)]
    monkeypatch.setattr(streams, "only_text", lambda step: None)
    assert cast == [written(path, body, seed) for seed in range(30)]
