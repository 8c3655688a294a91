import pytest

from render_serve import RenderError
from tests.support.chat_templates import QUIRKS
from tests.support.chats import call, calling, codes, load, parts, say
from tests.support.replies import write_model

ASK = say("user", "Q")


def prefill(render, template, last, **body):
    return render(template, ASK, last, continue_final_message=True, **body)


@pytest.mark.parametrize("text", ["It is", "It is ", "", "Q"])
def test_the_prompt_ends_with_the_prefill(render, text):
    out = prefill(render, "plain", say("assistant", text))
    assert out.text == f"<s><|open|>user\nQ<|close|><|open|>assistant\n{text}"
    assert out.warnings == ()


def test_parts(render):
    assert prefill(render, "parts", say("assistant", parts("a", "b"))).text.endswith(
        "assistant\nab"
    )


def test_trimming_is_reported(render):
    out = prefill(render, "alternating", say("assistant", "It is "))
    assert out.text.endswith("\nIt is")
    assert codes(out) == {"prefill_trimmed"}


def test_a_prefill_that_the_template_would_cut_is_kept_whole(render):
    out = prefill(render, "hoisting", say("assistant", "<think>8 and 5.</think>It is"))
    assert out.text == "<|speaker|>user:Q<|speaker|>assistant:<think>8 and 5.</think>It is"
    assert out.warnings == ()


@pytest.mark.parametrize(
    ("template", "last", "body"),
    [
        ("able", calling(call("{}"), content="T"), {}),
        ("able", say("assistant", None), {}),
        ("able", say("assistant", "T"), {"add_generation_prompt": True}),
        ("{{ messages[0].content }}", say("assistant", "T"), {}),
    ],
)
def test_what_cannot_be_continued_is_refused(render, template, last, body):
    with pytest.raises(RenderError, match="continue"):
        prefill(render, template, last, **body)


@pytest.mark.parametrize("content", ["", None, "\n"])
@pytest.mark.parametrize(
    ("template", "opener"),
    [
        ("able", "<think>"),
        (QUIRKS["inline_results"], "<plan>"),
        (QUIRKS["opens_thought"], "[THINK]"),
        ("plain", "<think>\n"),  # Only the vocabulary has the tags.
    ],
    ids=["shown", "shown before calls", "opened by the prompt", "opened by the model"],
)
def test_reasoning_alone_is_continued_inside_it(render, template, opener, content):
    out = prefill(render, template, say("assistant", content, reasoning="First the "))
    assert out.text.endswith(f"Q<|close|><|open|>assistant\n{opener}First the ")
    assert out.warnings == ()


def test_reasoning_that_has_no_place_is_dropped_and_a_reply_opened(tmp_path):
    renderer = load(write_model(tmp_path))
    last = say("assistant", None, reasoning="First")
    out = renderer.render({"messages": [ASK, last], "continue_final_message": True})
    assert out.text.endswith("Q<|eos|><|turn|>assistant\n")
    assert codes(out) == {"reasoning_dropped"}


THOUGHT = {"type": "thinking", "thinking": "First", "signature": ""}
ITEM = {
    "type": "reasoning",
    "summary": [],
    "content": [{"type": "reasoning_text", "text": "First"}],
}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/messages", {"messages": [ASK, say("assistant", [THOUGHT])], "max_tokens": 9}),
        ("/v1/responses", {"input": [ASK, ITEM]}),
    ],
)
def test_other_apis_continue_reasoning_unless_told_otherwise(render, path, body):
    renderer = render.renderer("able")
    assert renderer.render_request(path, body)[0].text.endswith("assistant\n<think>First")
    (fresh,) = renderer.render_request(path, body | {"add_generation_prompt": True})
    assert fresh.text.endswith("First</think><|close|><|open|>assistant\n")


def test_vllm_closes_the_reasoning(render):
    options = {"match": "vllm", "tokenizer_loader": "file"}
    out = prefill(render, "able", say("assistant", "", reasoning="First"), options=options)
    assert out.text.endswith("First</think>")
