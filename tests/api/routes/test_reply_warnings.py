"""What the parser reports in a last step reaches the caller and the metric, on every route."""

import pytest
from prometheus_client import REGISTRY

from render_serve.protocol.conversation import Notice
from render_serve.protocol.reply import ContentDelta
from render_serve.reply.sequence import SequenceReader
from tests.support.dialects import (
    ANTHROPIC_TOOL,
    CHAT,
    GENERATE,
    HI,
    MESSAGES,
    RESPONSES,
    RESPONSES_TOOL,
    SIMPLE,
    TOOL,
    codes,
    sse,
)

MENDED = Notice("tool_call_mended", "a closer was missing")
NOT_CLOSED = Notice("reasoning_not_closed", "the turn ended inside the reasoning")
TOOLS = {CHAT: TOOL, RESPONSES: RESPONSES_TOOL, MESSAGES: ANTHROPIC_TOOL}


@pytest.fixture
def reports(monkeypatch):
    """Makes every last step carry these warnings, after any further events."""

    def reports(*warnings, events=()):
        def read(self, delta, _read=SequenceReader.read, **options):
            step = _read(self, delta, **options)
            if step.finish_reason:
                step.events, step.warnings = [*step.events, *events], warnings
            return step

        monkeypatch.setattr(SequenceReader, "read", read)

    return reports


def counted(code):
    return REGISTRY.get_sample_value("render_serve_reply_warnings_total", {"code": code}) or 0


@pytest.mark.parametrize("path", SIMPLE)
def test_a_whole_reply_has_them_once(post, reports, path):
    reports(MENDED, MENDED)
    before = counted(MENDED.code)
    assert post(path, SIMPLE[path])["warnings"] == [MENDED.to_json()]
    assert counted(MENDED.code) == before + 1


@pytest.mark.parametrize("chunk", [1, 100])
@pytest.mark.parametrize("path", SIMPLE)
def test_a_stream_has_them_in_its_finishing_event(client, engine, reports, path, chunk):
    reports(MENDED)
    engine.chunk, before = chunk, counted(MENDED.code)
    events = sse(client.post(path, json=SIMPLE[path] | {"stream": True}).text)
    finishing = events.pop(-1 if path == RESPONSES else -2)
    assert codes(finishing.get("response", finishing)) == [MENDED.code]
    assert MENDED.code not in str(events)
    assert counted(MENDED.code) == before + 1


def test_each_choice_is_counted_and_the_warning_is_given_once(client, post, reports):
    reports(MENDED)
    body, before = {"messages": HI, "n": 3, "verbosity": "low"}, counted(MENDED.code)
    expected = ["verbosity_ignored", MENDED.code]
    assert codes(post(CHAT, body)) == expected
    chunks = sse(client.post(CHAT, json=body | {"stream": True}).text)[:-1]
    assert [code for chunk in chunks for code in codes(chunk)] == expected
    assert counted(MENDED.code) == before + 6


@pytest.mark.parametrize("path", TOOLS)
def test_the_parser_and_the_writer_report_a_broken_call_once(post, engine, reports, path):
    reports(Notice("malformed_tool_call", "in the parser's words"), MENDED)
    engine.say('<tool_call>\n{"name": "count", "arguments": {"item": ]]}\n</tool_call>')
    before = counted("malformed_tool_call")
    reply = post(path, SIMPLE[path] | {"tools": [TOOLS[path]]})
    assert sorted(codes(reply)) == ["malformed_tool_call", MENDED.code]
    assert counted("malformed_tool_call") == before + 1


@pytest.mark.parametrize("repeated", [True, False])
@pytest.mark.parametrize("path", TOOLS)
def test_reasoning_that_became_the_answer_is_not_given_twice(post, engine, reports, path, repeated):
    reports(NOT_CLOSED, events=[ContentDelta("As content")] * repeated)
    engine.say("<think>As reasoning")
    reply = str(post(path, SIMPLE[path]))
    assert ("As content" in reply, "As reasoning" in reply) == (repeated, not repeated)


def test_derender_and_the_token_route_have_them(post, engine, reports):
    reports(NOT_CLOSED, events=[ContentDelta("Hm")])
    ids, before = engine.encode("<think>Hm"), counted(NOT_CLOSED.code)
    request = {"chat_request": {"messages": HI}}
    whole = post(
        f"{CHAT}/derender", request | {"generate_response": {"choices": [{"token_ids": ids}]}}
    )
    assert whole["choices"][0]["message"] == {"role": "assistant", "content": "Hm"}
    assert codes(whole) == [NOT_CLOSED.code]
    state, found = None, []
    for choice in ({"token_ids": ids}, {"token_ids": [engine.eos], "finish_reason": "stop"}):
        body = {"stream": True, "generate_chunk": {"choices": [choice]}, "stream_state": state}
        reply = post(f"{CHAT}/derender", request | body)
        state = reply["stream_state"]
        found.append(codes(reply["chunk"]))
    assert found == [[], [NOT_CLOSED.code]]
    rendered = post(f"{CHAT}/render", {"messages": HI})
    assert codes(post(GENERATE, rendered | {"output_mode": "derender"})) == [NOT_CLOSED.code]
    assert counted(NOT_CLOSED.code) == before + 3
