"""What the router learns from a reply that it only passes on."""

import json

import pytest

from render_serve.api import timeline
from render_serve.router.forwarding.relayed import RelayReader
from tests.support.dialects import CHAT, SIMPLE
from tests.support.fake_workers import event
from tests.support.scripted_engine import ScriptedEngine, make_service
from tests.support.telemetry import AccessLog, client_of

FACTS = ("prompt_tokens", "cached_tokens", "output_tokens", "finish")


def new_record():
    """It lasts as long as the test's task."""
    timeline.request_timeline.set(record := timeline.Timeline())
    return record


@pytest.fixture
def gaps(monkeypatch):
    counts = []
    monkeypatch.setattr(timeline, "_observe_gap", lambda seconds, count: counts.append(count))
    return counts


async def reply_of(smol, path, **fields):
    """Our own worker's reply, and its own line in the log."""
    engine = ScriptedEngine(smol, "One two three four")
    engine.cached_tokens = 1
    with AccessLog() as log:
        client = client_of(make_service(smol, engine, access_log=True))
        reply = await client.post(path, json=SIMPLE[path] | fields)
    return reply.raise_for_status().content, log.last(*FACTS)


@pytest.mark.parametrize("limit", [3, 20])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", SIMPLE)
async def test_the_facts_are_the_workers_own(smol, gaps, path, stream, limit):
    fields = {"stream": stream, "max_output_tokens" if "responses" in path else "max_tokens": limit}
    if stream and "completions" in path:
        fields["stream_options"] = {"include_usage": True}
    data, facts = await reply_of(smol, path, **fields)
    reader, before = RelayReader(record := new_record()), len(gaps)
    if not stream:
        reader.read_whole(data)
    for start in range(0, len(data) if stream else 0, 7):
        reader.feed(data[start : start + 7])
        assert not record.first_token or b"One" in data[: start + 7]
    assert tuple(map(record.summary().get, FACTS)) == facts
    assert bool(record.first_token) == stream
    assert gaps[before:] == [1] * (min(limit, 4) - 1) * stream


async def test_counts_that_the_worker_does_not_give_are_left_out(smol):
    chat, _ = await reply_of(smol, CHAT, stream=True)
    usage = {"input_tokens": 9, "cache_read_input_tokens": 0, "output_tokens": 0}
    cut = event({"type": "message_start", "message": {"usage": usage}})
    for data, facts in ((chat, (None, None, None, "stop")), (cut, (9, None, None, None))):
        RelayReader(record := new_record()).feed(data)
        assert tuple(map(record.summary().get, FACTS)) == facts


async def test_each_choice_has_its_own_gaps(gaps):
    reader = RelayReader(new_record())
    for indexes in ([0], [1], [0, 1, 1]):
        choices = ({"index": index, "delta": {"reasoning": "a"}} for index in indexes)
        reader.feed(b"".join(event({"choices": [choice]}) for choice in choices))
    assert sorted(gaps) == [1, 2]


@pytest.mark.parametrize(
    "odd",
    [
        {"choices": "SECRET"},
        {"choices": [{"delta": 3, "finish_reason": ["SECRET"]}], "usage": ["SECRET"]},
        {"choices": [{"finish_reason": "SECRET"}], "usage": {"prompt_tokens": "SECRET"}},
        {"type": "message_start", "message": "SECRET"},
        {"type": "message_delta", "delta": [], "usage": {"input_tokens_details": 1}},
        {"type": "response.completed", "response": None},
        {"type": ["SECRET"], "status": {}},
        ["SECRET"],
    ],
)
async def test_an_odd_reply_neither_fails_nor_reaches_the_log(odd):
    RelayReader(record := new_record()).feed(event(odd))
    RelayReader(record).read_whole(json.dumps(odd).encode())
    assert "SECRET" not in str(record.summary())
