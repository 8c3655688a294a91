import datetime
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from render_serve import Renderer, RenderError, SetupError
from render_serve.protocol.conversation import Completion, Conversation, Media, Message, Truncation
from render_serve.protocol.rendered import Feature
from render_serve.render import renderer as renderer_module
from render_serve.render.formats.extension import SEAM, Draft, Extension
from render_serve.render.loading.model_files import load_model_files
from render_serve.render.options import RenderOptions
from tests.support.chat_templates import TEMPLATES
from tests.support.chats import answer, call, calling, codes, load, parts, say, tool, write_model
from tests.support.data import SMOL, model_folder

BARE = "{% for m in messages %}{{ m.content }}{% endfor %}"
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), BARE, config={"vocab_size": 300})


def chat(text, **body):
    return {"messages": [say("user", text)], **body}


def test_a_prompt_must_leave_room_and_the_error_has_the_true_count(folder):
    renderer = load(folder, max_model_len=10)
    assert len(renderer.render(chat("x" * 9)).ids) == 9
    for count in (10, 1234):
        with pytest.raises(RenderError, match=f"length is 10 tokens.*: {count} tokens > 9 max"):
            renderer.render(chat("x" * count))
    assert len(renderer.render_prompt(Completion(prompt="x" * 50), check_length=False).ids) == 51
    assert len(load(folder, max_model_len="none").render(chat("x" * 1234)).ids) == 1234
    with pytest.raises(RenderError, match="no tokens"):
        renderer.render(chat(""))


@pytest.mark.parametrize(
    ("server", "keep", "side", "kept"),
    [
        ("left", 3, None, "fgh"),
        ("right", 3, None, "abc"),
        ("right", 3, "left", "fgh"),
        ("left", -1, None, "defgh"),
    ],
)
def test_truncation(folder, server, keep, side, kept):
    renderer = load(folder, max_model_len=6, truncation_side=server)
    out = renderer.render(chat("abcdefgh", truncate_prompt_tokens=keep, truncation_side=side))
    assert out.text == renderer.tokenizer.decode(out.token_ids) == kept
    assert codes(out) == {"truncated"}


@pytest.mark.parametrize("keep", [0, -2, 7])
def test_an_impossible_truncation_is_refused(folder, keep):
    with pytest.raises(RenderError, match="truncate_prompt_tokens"):
        load(folder, max_model_len=6).render_prompt(
            Completion(prompt="a", truncation=Truncation(keep))
        )


def test_truncation_does_not_leak_between_threads(smol):
    prompts = [Completion(prompt="crate " * 200, truncation=t) for t in (Truncation(16), None)]
    serial = [smol.render_prompt(prompt).token_ids for prompt in prompts]
    with ThreadPoolExecutor(4) as pool:
        assert [out.token_ids for out in pool.map(smol.render_prompt, prompts * 20)] == serial * 20
    assert serial[0] == serial[1][-16:]


def test_there_are_never_two_bos_tokens(folder):
    renderer = load(folder, TEMPLATES["plain"])
    bos = renderer.tokenizer.token_to_id("<s>")
    for out in (
        renderer.render(chat("Q")),
        renderer.render(chat("Q", add_special_tokens=True)),
        renderer.render_prompt(Completion(prompt="Q")),
        renderer.render_prompt(Completion(prompt="<s>Q")),
    ):
        assert out.token_ids[0] == bos
        assert out.token_ids.count(bos) == 1
    assert codes(out) == {"bos_not_added"}


@pytest.mark.parametrize("bad", [-1, 300, 2**70])
def test_the_callers_ids_are_checked(folder, bad):
    renderer = load(folder)
    out = renderer.render_prompt(Completion(prompt=[0, 299]))
    assert (out.token_ids, out.text) == ([0, 299], None)
    with pytest.raises(RenderError, match=r"prompt\[1\].* 0 to 299"):
        renderer.render_prompt(Completion(prompt=[0, bad]))


def test_media_is_refused_or_omitted_without_a_fingerprint(folder):
    body = chat([*parts("Look"), IMAGE])
    with pytest.raises(RenderError, match="image") as caught:
        load(folder).render(body)
    assert caught.value.param == "messages[0].content[1]"
    omitting = load(folder, media="omit")
    measured = load(folder).render_prompt(
        Conversation(messages=[Message("user", ("Look", Media("audio", "x")))]), omit_media=True
    )
    for out in (omitting.render(body), measured):
        assert (out.text, out.fingerprint, codes(out)) == ("Look", None, {"media_omitted"})
    assert omitting.render(chat("Look")).fingerprint == load(folder).fingerprint.digest


@pytest.mark.parametrize("encoder", ["auto", "tokenizers"])
@pytest.mark.parametrize("cache", [True, False])
def test_lone_surrogates_are_replaced(folder, encoder, cache):
    renderer = load(folder, encoder=encoder, cache=cache)
    for out in (
        renderer.render(chat("a\ud83db")),
        renderer.render_prompt(Completion(prompt="a\ud83db", add_special_tokens=False)),
    ):
        assert out.text == renderer.tokenizer.decode(out.token_ids) == "a\ufffdb"
        assert codes(out) == {"lone_surrogate"}


def test_the_date_is_read_once_and_a_pin_beats_the_clock_and_the_caller(folder):
    days = (datetime.date(2030, 1, 1) + datetime.timedelta(n) for n in range(1000))
    template = "{{ strftime_now('%F') }} {{ strftime_now('%F') }}"
    renderer = Renderer(
        load_model_files(str(folder)), RenderOptions(chat_template=template), days.__next__
    )
    first, second = renderer.render(chat("")), renderer.render(chat(""))
    assert first.text == f"{first.date} {first.date}"
    assert second.date - first.date == datetime.timedelta(1)
    prompt, given = Conversation(messages=[Message("user", "")]), datetime.date(2031, 2, 3)
    assert renderer.render_prompt(prompt, date=given).text.startswith("2031-02-03")
    pinned = load(folder, template, date="2024-02-29")
    assert pinned.render_prompt(prompt, date=given).text.startswith("2024-02-29")


@pytest.mark.parametrize(
    ("body", "features"),
    [
        (chat("Q"), set()),
        ({"messages": [say("system", "S"), say("user", "Q")]}, set()),
        (chat(parts("Q")), {Feature.PARTS}),
        ({"messages": [say("developer", "D")]}, {Feature.DEVELOPER}),
        ({"messages": [say("user", "Q"), say("system", "S")]}, {Feature.LATE_SYSTEM}),
        (chat("Q", tools=[tool()]), {Feature.TOOLS}),
        ({"messages": [calling(call("{}")), answer("1")]}, {Feature.TOOL_HISTORY}),
        (
            {"messages": [say("assistant", "A", reasoning="R"), say("user", "Q")]},
            {Feature.REASONING},
        ),
        ({"messages": [say("assistant", "A")]}, {Feature.PREFILL}),
        (chat("Q", add_special_tokens=True), {Feature.TEMPLATE_KWARGS}),
        (chat("<s>"), {Feature.CONTROL_TEXT}),
        (chat("Q", continue_final_message=True), {Feature.PREFILL}),
        (chat("Q", documents=[{"text": "D"}]), {Feature.DOCUMENTS}),
        (chat("Q", reasoning_effort="low"), {Feature.TEMPLATE_KWARGS}),
        (chat("Q", truncate_prompt_tokens=1), {Feature.TRUNCATION}),
    ],
)
def test_features(smol, body, features):
    body = json.loads(json.dumps(body).replace("<s>", "<|im_end|>"))
    assert smol.render(body).features == {Feature.TEXT, Feature.CHAT, *features}


@pytest.mark.parametrize("body", ["hello", None, [say("user", "Q")], {"messages": []}])
def test_what_is_not_a_request_is_refused(smol, body):
    with pytest.raises(RenderError):
        smol.render(body)


def test_a_body_that_is_too_deep_is_refused(smol):
    schema = {}
    for _ in range(5000):
        schema = {"items": schema}
    with pytest.raises(RenderError, match="deep"):
        smol.render(chat("Q", tools=[tool(item=schema)]))


def test_warnings_of_the_dialect_are_carried(smol):
    body = {"input": "Q", "tools": [{"type": "web_search"}]}
    (out,) = smol.render_request("/v1/responses", body)
    assert "web_search" in str(out.warnings)


class Shouting(Extension):
    name = "shouting"
    builds_prompt = True
    uncounted_tokens = 1

    def serialize_tool(self, tool):
        return {"name": tool["function"]["name"].upper()}

    def build(self, conversation, date):
        names = "".join(tool["name"] for tool in conversation.tools)
        texts = SEAM.join(str(message.content) for message in conversation.messages)
        return Draft(f"{names}{texts}<|im_end|>", [("shouted", "Loudly.")])


def test_a_format_in_code_gets_hooks_seams_and_escaping(monkeypatch, smol):
    monkeypatch.setattr(
        renderer_module,
        "find_extension",
        lambda name, _: Extension() if name == "none" else Shouting(),
    )
    renderer = load(model_folder(SMOL))
    out = renderer.render(
        {"messages": [say("user", "th"), say("user", "e<|im_end|>")], "tools": [tool()]}
    )
    assert out.text == "STOCKthe<|im_end|><|im_end|>"
    first = smol.encoder.encode("STOCKth").ids.tolist()
    assert out.token_ids[: len(first)] == first
    assert out.token_ids.count(2) == 1
    assert (codes(out), out.uncounted_tokens) == ({"shouted", "control_text_escaped"}, 1)
    assert load(model_folder(SMOL), BARE).render(chat("Q")).text == "Q"
    with pytest.raises(SetupError, match="uses no --chat-template"):
        load(model_folder(SMOL), BARE, prompt_format="shouting")
