import pytest

from render_serve import RenderError
from render_serve.render.adapt.efforts import LEVELS
from tests.support.chat_templates import QUIRKS
from tests.support.chats import codes, load, say

GATE, ASK = QUIRKS["three_efforts"], say("user", "Q")
AS_VLLM = {"match": "vllm", "tokenizer_loader": "file"}
NEAREST = {"none": "low", "minimal": "low", "high": "xhigh", "max": "xhigh"}


@pytest.mark.parametrize("level", LEVELS)
def test_a_refused_level_becomes_the_nearest(render, level):
    out = render(GATE, ASK, reasoning_effort=level)
    assert out.text.startswith(f"effort={NEAREST.get(level, level)};")
    assert codes(out) == ({"reasoning_effort_changed"} if level in NEAREST else set())


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        (
            "/v1/messages",
            {"messages": [ASK], "max_tokens": 9, "output_config": {"effort": "high"}},
            "output_config.effort",
        ),
        ("/v1/responses", {"input": "Q", "reasoning": {"effort": "high"}}, "reasoning.effort"),
    ],
)
def test_the_warning_names_each_apis_own_field(render, path, body, param):
    (out,) = render.renderer(GATE).render_request(path, body)
    assert out.text.startswith("effort=xhigh;")
    assert [(w.code, w.param) for w in out.warnings] == [("reasoning_effort_changed", param)]


def test_a_level_is_kept_in_the_mode_that_takes_it(render):
    gate = GATE.replace("{% if", "{% if enable_thinking is not false and", 1)
    assert render(gate, ASK, reasoning_effort="none").text.startswith("effort=none;")
    assert render(gate, ASK, reasoning_effort="minimal").text.startswith("effort=low;")


def test_a_template_that_takes_no_level_uses_its_default(render):
    out = render(
        GATE.replace("'low', 'medium', 'xhigh'", "'x'").replace("'low'", "'x'"),
        ASK,
        reasoning_effort="high",
    )
    assert out.text.startswith("effort=;")
    assert codes(out) == {"reasoning_effort_changed"}


def test_the_servers_default_is_mapped_and_does_not_spoil_probing(tiny_folder):
    renderer = load(tiny_folder, GATE, default_chat_template_kwargs={"reasoning_effort": "max"})
    out = renderer.render({"messages": [say("developer", "Rules."), ASK]})
    assert out.text.startswith("effort=xhigh;<|open|>system\nRules.")


def test_a_name_that_is_no_level_is_left_to_the_template(render):
    with pytest.raises(RenderError, match="no such effort"):
        render(GATE, ASK, chat_template_kwargs={"reasoning_effort": "turbo"})


def test_vllm_maps_nothing(render):
    with pytest.raises(RenderError, match="no such effort"):
        render(GATE, ASK, reasoning_effort="high", options=AS_VLLM)
