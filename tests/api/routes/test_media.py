"""One screenshot does not end a conversation with a model that reads only text."""

import json

import httpx
import pytest

from render_serve import Renderer, RenderError
from render_serve.protocol.rendered import Feature
from render_serve.render.adapt import media
from tests.support.dialects import CHAT, HI, IMAGE, MESSAGES, RESPONSES, TOOL, codes, sse
from tests.support.scripted_engine import ScriptedEngine, make_service, serving
from tests.support.toy_model import write_toy_model

PLACEHOLDER = "[image not shown: you can read only text]"
SEE = {"type": "text", "text": "See photo."}
CALL = {"id": "c", "type": "function", "function": {"name": "count", "arguments": "{}"}}
CALLED = [*HI, {"role": "assistant", "tool_calls": [CALL]}]
QUESTION = {"role": "user", "content": [SEE, IMAGE]}
RESULT = {"role": "tool", "tool_call_id": "c", "content": [SEE, IMAGE]}
USE = {"type": "tool_use", "id": "c", "name": "count", "input": {}}
BLOCK = {"type": "tool_result", "tool_use_id": "c", "content": [SEE, {"type": "image"}]}
ITEMS = [
    {"type": "function_call", "call_id": "c", "name": "count", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "c", "output": [SEE, {"type": "input_image"}]},
]
BLOCKS = [{"role": "assistant", "content": [USE]}, {"role": "user", "content": [BLOCK]}]
EARLIER = [QUESTION, {"role": "assistant", "content": "I cannot."}, *HI]
CASES = [
    (CHAT, {"messages": [*CALLED, RESULT]}, "messages[2].content[1]"),
    (RESPONSES, {"input": [*HI, *ITEMS]}, "input[2].output[1]"),
    (MESSAGES, {"messages": [*HI, *BLOCKS]}, "messages[2].content[0].content[1]"),
    (CHAT, {"messages": EARLIER}, "messages[0].content[1]"),
    (CHAT, {"messages": [QUESTION], "tools": [TOOL]}, "messages[0].content[1]"),
    (CHAT, {"messages": [*CALLED, RESULT | {"content": "ok"}, QUESTION]}, "messages[3].content[1]"),
]


@pytest.mark.parametrize(("path", "body", "param"), CASES)
def test_media_in_a_history_becomes_a_placeholder(client, post, engine, path, body, param):
    rendered = post(f"{path}/render", body | {"return_prompt_text": True})
    assert f"See photo.\n{PLACEHOLDER}" in rendered["prompt_text"]
    assert rendered["fingerprint"] == engine.renderer.fingerprint.digest
    (warning,) = (w for w in post(path, body)["warnings"] if w["code"] == "media_replaced")
    assert warning["param"] == param
    assert "media_replaced" in str(sse(client.post(path, json=body | {"stream": True}).text)[0])
    request = engine.requests[-1]
    assert request.token_ids.tolist() == rendered["token_ids"]
    # The router may send these IDs, and must not ask a stock engine to render the body.
    assert (request.origin.exact, request.origin.trimmed) == (True, True)


def test_a_count_includes_the_placeholder(post):
    body = CASES[2][1]
    count = post(f"{MESSAGES}/count_tokens", body)["input_tokens"]
    assert count == len(post(f"{MESSAGES}/render", body)["token_ids"])


def test_the_next_turn_does_not_look_at_the_old_media_again(post, monkeypatch):
    history = [*EARLIER, *[{"role": "assistant", "content": "Long. " * 500}, *HI] * 8]
    first = post(f"{CHAT}/render", {"messages": history})
    monkeypatch.setattr(media, "_as_text", None)
    second = post(f"{CHAT}/render", {"messages": [*history, *EARLIER[1:]]})
    assert second["token_ids"][: len(first["token_ids"])] == first["token_ids"]
    assert "media_replaced" in codes(second)


TEXT_ONLY = {"model_type": "llama", "revision": "1"}


@pytest.mark.parametrize(
    ("config", "mode", "messages", "warning"),
    [
        (TEXT_ONLY, "auto", EARLIER, "media_replaced"),
        (TEXT_ONLY, "auto", [QUESTION], None),
        (TEXT_ONLY, "placeholder", [QUESTION], "media_replaced"),
        (TEXT_ONLY, "reject", EARLIER, None),
        (TEXT_ONLY, "omit", EARLIER, "media_omitted"),
        ({"vision_config": {}}, "auto", EARLIER, None),
        ({"thinker_config": {}}, "auto", EARLIER, None),
        ({}, "auto", EARLIER, None),
        ({"vision_config": {}}, "placeholder", EARLIER, "media_replaced"),
    ],
)
def test_the_flag_and_the_model_decide(tmp_path, config, mode, messages, warning):
    (write_toy_model(tmp_path) / "config.json").write_text(json.dumps(config))
    renderer = Renderer.from_pretrained(tmp_path, encoder="tokenizers", media=mode)
    if warning is None:
        with pytest.raises(RenderError, match="holds image input"):
            renderer.render({"messages": messages})
        return
    rendered = renderer.render({"messages": messages})
    assert warning in [notice.code for notice in rendered.warnings]
    assert (rendered.fingerprint is None) == (mode == "omit")


def test_a_router_leaves_a_multimodal_models_media_to_its_engine(tmp_path):
    (write_toy_model(tmp_path) / "config.json").write_text('{"vision_config": {}}')
    renderer = Renderer.from_pretrained(tmp_path, encoder="tokenizers")
    engine, body = ScriptedEngine(renderer), {"messages": [*CALLED, RESULT]}
    with serving(make_service(renderer, engine, role="router")) as url:
        httpx.post(url + CHAT, json=body).raise_for_status()
    origin = engine.requests[0].origin
    assert Feature.MEDIA in origin.features
    assert (origin.exact, origin.relayable, json.loads(origin.body)) == (False, True, body)
