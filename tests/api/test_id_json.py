import asyncio
import json
import random

import numpy as np
import pytest

from render_serve.api import id_json
from render_serve.protocol.rendered import Rendered, RenderStats
from render_serve.render.options import RenderOptions
from tests.support.templates import DATE


async def test_replies_are_the_same_whatever_is_reused(monkeypatch):
    rng, writer, ids = random.Random(0), id_json.ReplyWriter(RenderOptions()), []
    written, json_bytes = [], id_json.json_bytes
    monkeypatch.setattr(id_json, "json_bytes", lambda v: written.append(len(v)) or json_bytes(v))
    monkeypatch.setattr(id_json, "_STEP_TOKENS", 1000)
    total = 0
    for turn in range(80):
        ids = ids[: len(ids) - rng.choice([0, 0, 64, 64, 500])]
        ids += rng.choices(range(200_000), k=rng.choice([0, 100, 3000]) if turn else 9000)
        array = np.array(ids, np.uint32)
        if turn % 2:  # As the encoder gives them, and as truncation leaves them.
            extra = b"1234" * (turn % 3)
            array = np.frombuffer(array.tobytes() + extra, np.uint32, len(ids))
        stats = RenderStats(cached_tokens=len(ids))
        rendered = Rendered(ids=array, text=None, fingerprint=None, date=DATE, stats=stats)
        reply = {"big": 2**70, "token_ids": array, "cache_salt": None}
        assert json.loads(await writer.write(reply, rendered)) == {**reply, "token_ids": ids}
        total += len(ids)
    assert sum(written) < total / 2


@pytest.mark.parametrize(("count", "turns"), [(0, 0), (65_536, 0), (65_537, 1), (262_144, 3)])
async def test_other_requests_get_turns_while_many_ids_are_written(count, turns):
    taken = 0

    async def other():
        nonlocal taken
        while True:
            taken += 1
            await asyncio.sleep(0)

    task = asyncio.create_task(other())
    data = await id_json.json_with_ids({"ids": np.arange(count, dtype=np.uint32), "a": []}, "ids")
    task.cancel()
    assert json.loads(data) == {"ids": list(range(count)), "a": []}
    assert taken == turns
