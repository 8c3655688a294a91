import pytest

from render_serve import RenderError
from tests.support.chats import call, calling, codes, parts, say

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
