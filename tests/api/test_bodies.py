import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from render_serve.dialects.writing import json_bytes
from render_serve.pipeline.body import parse_body
from render_serve.protocol.errors import LimitError, RenderError

TEXT = '{"text": "caf\u00e9 \U0001f9f0"}'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_bodies_as_editors_save_them(encoding):
    body = parse_body(TEXT.encode(encoding), 8)
    assert (body.json, body.raw, body.warnings) == (json.loads(TEXT), TEXT.encode(), ())


@given(st.lists(st.sampled_from(["\ud83d", "\ude00", "\\", "ud83d", "a", "\U0001f600"])))
def test_only_lone_surrogates_are_replaced(pieces):
    raw = json.dumps({"text": "".join(pieces)})
    sent = json.loads(raw)["text"]
    expected = "".join("\ufffd" if "\ud800" <= char <= "\udfff" else char for char in sent)
    body = parse_body(raw.encode(), 8)
    assert body.json == json.loads(body.raw) == {"text": expected}
    assert bool(body.warnings) == (expected != sent)


def depth(value):
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(depth, value.values() if isinstance(value, dict) else value), default=0)


@given(
    st.recursive(
        st.none() | st.integers() | st.floats(0, 1) | st.just("[["),
        lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from("ab"), inner),
    )
)
def test_the_depth_check_agrees_with_a_plain_walk(value):
    body = {"key": value}
    assert parse_body(json.dumps(body).encode(), depth(body)).json == body
    with pytest.raises(LimitError, match="--max-json-depth"):
        parse_body(json.dumps(body).encode(), depth(body) - 1)


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (b"", "is empty"),
        (b"[1]", "must be a JSON object"),
        (b'{"a": 1,}', "trailing comma"),
        (b'{"a": "caf\xe9"}', "utf-8"),
        (b'{"a": 1e400}', "out of range"),
        pytest.param(b"[" * 100_000, "--max-json-depth", id="deep"),
    ],
)
def test_bad_bodies_name_the_cause(raw, cause):
    with pytest.raises(RenderError, match=cause):
        parse_body(raw, 8)


def test_huge_integers_survive_the_round_trip():
    value = parse_body(b'{"maximum": 18446744073709551617}', 8).json
    reply = json_bytes({**value, "ids": np.array([7], dtype=np.uint32)})
    assert reply == b'{"maximum":18446744073709551617,"ids":[7]}'
