import json
import random

import numpy as np
import pytest

from render_serve.dialects.tokens import writer
from render_serve.protocol.rendered import Rendered
from render_serve.render import deadline
from tests.support.dialects import CHAT, read_call
from tests.support.templates import DATE


def test_replies_are_the_same_whatever_is_reused(smol, monkeypatch):
    rng, messages, total = random.Random(0), [], 0
    written, json_bytes = [], writer.json_bytes
    monkeypatch.setattr(writer, "json_bytes", lambda v: written.append(len(v)) or json_bytes(v))
    monkeypatch.setattr(writer, "_STEP_TOKENS", 1000)
    for turn in range(60):
        messages = messages[: len(messages) - rng.choice([0, 0, 0, 1])]
        words = rng.choices(
            ["one", "二", "3", "<|im_end|>"], [9, 9, 9, 0.1], k=300 if turn else 9000
        )
        messages += [{"role": "user", "content": " ".join(words)}] * (1 if turn else 2)
        rendered = smol.render_prompt(
            read_call(CHAT, {"messages": messages}).prompts[0], check_length=False
        )
        reply = {"big": 2**70, "token_ids": rendered.ids, "cache_salt": None}
        data = b"".join(writer.json_with_ids(reply, "token_ids", rendered.segments))
        assert json.loads(data) == {**reply, "token_ids": rendered.token_ids}
        total += len(rendered.ids)
    assert sum(written) < total / 4


@pytest.mark.parametrize("count", [65_537, 262_144])
def test_many_ids_are_written_in_steps_that_can_be_given_up(count, monkeypatch):
    rendered = Rendered(
        ids=np.arange(count, dtype=np.uint32), text=None, fingerprint=None, date=DATE
    )
    steps = []
    monkeypatch.setattr(deadline, "expect", steps.append)
    data = b"".join(writer.json_with_ids({"ids": rendered.ids, "a": []}, "ids", rendered.segments))
    assert json.loads(data) == {"ids": list(range(count)), "a": []}
    assert len(steps) == -(-count // 65_536)
