import json

import pytest

from render_serve import Renderer
from render_serve.protocol.errors import SetupError
from render_serve.render.formats.registry import find_extension
from tests.support.chats import say, tool
from tests.support.conversations import CHAT, serve
from tests.support.replies import write_model

PLUG_IN = """
from render_serve.protocol.conversation import Notice
from render_serve.render.formats.extension import Draft, Extension

class Plain(Extension):
    name = "plain"
    model_types = ("acme", "gpt_oss")
    builds_prompt = True

    def build(self, conversation, date):
        return Draft("".join(f"{m.role}: {m.content}<|eos|>" for m in conversation.messages))

class Warning(Plain):
    def build(self, conversation, date):
        odd = "messages[1] is odd"
        return Draft("a", [Notice("placed", odd, "messages[1]"), Notice("bare", odd)])

class InPlace(Plain):
    def serialize_tool(self, tool):
        tool["function"]["description"] += "!"
        return tool

    def build(self, conversation, date):
        return Draft("".join(t["function"]["description"] for t in conversation.tools) or ".")
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a distribution with one entry point on the path, as pip would."""

    def install(target):
        info = tmp_path / "acme_format-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme-format\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[render_serve.formats]\nacme = {target}\n")
        (tmp_path / "acme_format.py").write_text(PLUG_IN)
        monkeypatch.syspath_prepend(tmp_path)

    return install


def test_built_in_formats_are_chosen_by_model_type_or_name():
    assert find_extension("auto", {"model_type": "gpt_oss"}).name == "harmony"
    assert find_extension("auto", {"model_type": "llama"}).name == "none"
    assert find_extension("none", {"model_type": "gpt_oss"}).name == "none"
    assert find_extension("deepseek_v4", {}).name == "deepseek_v4"
    with pytest.raises(SetupError, match=r"harmony.*not 'guess'"):
        find_extension("guess", {})


def test_a_plug_in_builds_prompts_and_gets_escaping(install, tmp_path):
    install("acme_format:Plain")
    renderer = Renderer.from_pretrained(write_model(tmp_path / "model", None, model_type="acme"))
    rendered = renderer.render({"messages": [{"role": "user", "content": "<|eos|>"}]})
    assert rendered.token_ids == [*b"user: <|eos|>", 256]
    assert find_extension("auto", {"model_type": "gpt_oss"}).name == "plain"


def test_a_plug_ins_warning_names_no_item_that_the_caller_did_not_send(install, tmp_path):
    install("acme_format:Warning")
    renderer = Renderer.from_pretrained(write_model(tmp_path / "model", None, model_type="acme"))
    body = {"instructions": "Count.", "input": [{"role": "user", "content": "Hi"}]}
    (rendered,) = renderer.render_request("/v1/responses", body)
    assert [(w.message, w.param) for w in rendered.warnings] == [
        ("input[0] is odd", "input[0]"),
        ("messages[1] is odd", "input"),
    ]


def test_what_a_plug_in_changes_does_not_reach_the_next_turn(install, tmp_path):
    install("acme_format:InPlace")
    renderer = Renderer.from_pretrained(write_model(tmp_path / "model", None, model_type="acme"))
    for turns in (11, 13, 15):
        messages = [say(("user", "assistant")[i % 2], f"{i} " * 500) for i in range(turns)]
        raw = json.dumps({"messages": messages, "tools": [tool("f", "Go")]}).encode()
        assert serve(renderer, CHAT, raw).rendered[0].text == "Go!"


@pytest.mark.parametrize("target", ["acme_missing:Plain", "acme_format:Draft"])
def test_a_broken_plug_in_stops_start_up(install, target):
    install(target)
    with pytest.raises(SetupError, match=f"'acme' \\({target}\\)"):
        find_extension("auto", {})
