import json
import random

import numpy as np

from render_serve.api import id_json
from render_serve.protocol.rendered import Rendered, RenderStats
from render_serve.render.options import RenderOptions
from tests.support.templates import DATE


def test_replies_are_the_same_whatever_is_reused(monkeypatch):
    rng, writer, ids = random.Random(0), id_json.ReplyWriter(RenderOptions()), []
    written, json_bytes = [], id_json.json_bytes
    monkeypatch.setattr(id_json, "json_bytes", lambda v: written.append(len(v)) or json_bytes(v))
    total = 0
    for turn in range(80):
        ids = ids[: len(ids) - rng.choice([0, 0, 64, 64, 500])]
        ids += rng.choices(range(200_000), k=rng.choice([0, 100, 3000]) if turn else 9000)
        array = np.array(ids, np.uint32)
        stats = RenderStats(cached_tokens=len(ids))
        rendered = Rendered(ids=array, text=None, fingerprint=None, date=DATE, stats=stats)
        reply = {"big": 2**70, "token_ids": array, "cache_salt": None}
        assert json.loads(writer.write(reply, rendered)) == {**reply, "token_ids": ids}
        total += len(ids)
    assert sum(written) < total / 2
