"""Replies and agent requests that are modelled on public bug reports, with published templates."""

import json
import re

import pytest

from render_serve.dialects.fields import DEFAULT_RULES
from render_serve.dialects.writing import json_bytes, write_error
from render_serve.pipeline.body import parse_body
from render_serve.pipeline.derender import Derender
from render_serve.pipeline.prepare import PrepareOptions, prepare
from render_serve.pipeline.renderer import Renderer
from render_serve.protocol.errors import RenderError
from tests.support.data import SHARED, shared
from tests.support.replies import write_model

_FILE = SHARED / "replies/cases.jsonl"
CASES = [*map(json.loads, _FILE.read_text().splitlines())] if _FILE.exists() else []
ADDED = re.compile(r"</?(?:seed:)?(?:think|tool_call|arg_key|arg_value)>")


def served(case, folder):
    name = case["template"]
    place = "replies" if (SHARED / "replies" / name).exists() else "templates"
    template = shared(f"{place}/{name}").read_text()
    write_model(folder, template, added=sorted(set(ADDED.findall(template))))
    return Renderer.from_pretrained(folder, encoder="tokenizers", **case.get("options", {}))


def derendered(model, request, ids):
    choice = {"index": 0, "token_ids": ids, "finish_reason": "stop"}
    body = {"chat_request": request, "generate_response": {"choices": [choice]}}
    message = Derender(model, body, DEFAULT_RULES, chat=True).run()[0]["choices"][0]["message"]
    return [message]


def derendered_stream(model, request, ids):
    body, deltas = {"chat_request": request, "stream": True}, []
    for at, token in enumerate(ids, 1):
        choice = {"token_ids": [token], "finish_reason": "stop" if at == len(ids) else None}
        body["generate_chunk"] = {"choices": [choice]}
        reply, _ = Derender(model, body, DEFAULT_RULES, chat=True).run()
        body["stream_state"] = reply["stream_state"]
        deltas += [choice["delta"] for choice in reply["chunk"]["choices"]]
    return deltas


def joined(deltas):
    calls = []
    for function in (call["function"] for delta in deltas for call in delta.get("tool_calls", ())):
        if function.get("name"):
            calls.append([function["name"], ""])
        calls[-1][1] += function.get("arguments", "")
    texts = {
        key: "".join(delta.get(key) or "" for delta in deltas).strip()
        for key in ("content", "reasoning")
    }
    return texts | {"calls": [[name, json.loads(text)] for name, text in calls]}


def cases(route):
    found = [pytest.param(case, id=case["id"]) for case in CASES if case["route"].endswith(route)]
    absent = pytest.param(None, marks=pytest.mark.skip(reason=f"{_FILE} is absent"))
    return pytest.mark.parametrize("case", found or [absent])


@cases("/derender")
def test_a_reply_is_read_as_it_was_meant(case, tmp_path):
    renderer, expected = served(case, tmp_path), dict(case["expected"])
    ids = renderer.tokenizer.backend.encode(case["output"] + "<|eos|>").ids
    model = renderer.served_as()
    reply = joined(derendered(model, case["body"], ids))
    assert joined(derendered_stream(model, case["body"], ids)) == reply
    del expected["words"]
    assert not any(text in reply["content"] for text in expected.pop("content_lacks", ()))
    assert {key: reply[key] for key in expected} == expected


@cases("/render")
def test_a_request_keeps_the_conversation_going(case, tmp_path):
    model, expected = served(case, tmp_path).served_as(), case["expected"]
    path, body = case["route"].removesuffix("/render"), parse_body(json_bytes(case["body"]), 64)
    if "status" in expected:
        with pytest.raises(RenderError) as refusal:
            prepare(model, path, body, PrepareOptions())
        assert refusal.value.status == expected["status"]
        assert all(text in str(write_error(refusal.value)) for text in expected["reply_has"])
        return
    prompt = prepare(model, path, body, PrepareOptions()).rendered[0].text
    assert all(text in prompt for text in expected.get("prompt_has", ()))
    assert not any(text in prompt for text in expected.get("prompt_lacks", ()))
    assert prompt.endswith(expected.get("prompt_ends", ""))
    assert not prompt.endswith(expected.get("prompt_never_ends", "\0"))
