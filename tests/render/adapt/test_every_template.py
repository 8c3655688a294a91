"""Promises that hold for any template: ours, and the real ones where they are at hand."""

import json

import pytest

from render_serve.render.adapt.efforts import LEVELS
from render_serve.render.escaping.control_text import MARK
from render_serve.reply.reply_format import ReplyFormat
from tests.support.chat_templates import TEMPLATES
from tests.support.chats import SPECIAL, agent_request, answer, call, calling, codes, load, say
from tests.support.data import GRANITE, SHARED, SMOL, model_folder, shared
from tests.support.references import (
    reference_tokenizer,
    transformers_text,
    unreported_losses,
    usual_requests,
)

ASK = say("user", "w1x")
REAL = sorted(path.name for path in SHARED.glob("templates/*.jinja")) or ["absent.jinja"]


@pytest.fixture(scope="module")
def reference(tiny_folder):
    return reference_tokenizer(tiny_folder)


@pytest.fixture(scope="module", params=[*TEMPLATES, *REAL])
def renderer(request, tiny_folder):
    name = request.param
    return load(tiny_folder, TEMPLATES.get(name) or shared(f"templates/{name}").read_text())


def test_equal_to_transformers_wherever_it_renders_the_whole(renderer, reference):
    compared = 0
    for name, request in usual_requests().items():
        source = renderer.templates["default"].source
        if "tool_call_begin" in source:  # Kimi's. It must be sent the IDs that it writes.
            own = json.dumps(request).replace("abcDEF123", "functions.stock:0")
            request = json.loads(own.replace("ghiJKL456", "functions.stock:1"))
        ours, theirs = renderer.render(request), transformers_text(reference, source, request)
        if theirs is not None:
            added = generation_prompt(renderer) if "turn_opened" in codes(ours) else ""
            assert ours.text == theirs + added, name
            compared += 1
    assert compared >= 2


def generation_prompt(renderer):
    request = {"messages": [ASK]}
    closed = renderer.render(request | {"add_generation_prompt": False}).text
    return renderer.render(request).text.removeprefix(closed)


def test_the_prompt_never_ends_in_a_closed_turn(renderer):
    def text(*messages, **fields):
        return renderer.render({"messages": [ASK, *messages], **fields}).text

    closer = text(say("assistant", "w2x"), add_generation_prompt=False).rpartition("w2x")[2]
    opener = generation_prompt(renderer) or text().rpartition("w1x")[2]
    for role in ("assistant", "system"):
        assert text(say(role, "w2x")).endswith(opener[-6:]), role
    # A model may go on from a result with no header.
    silent, spoken = (calling(call("{}"), content=said) for said in ("", "w2x"))
    for rest in ([silent], [silent, answer("w3x")], [spoken, answer("w3x")]):
        assert text(*rest).endswith(opener) or not text(*rest).endswith(closer), rest


def test_every_effort_is_taken(renderer):
    for level in LEVELS:
        assert "w1x" in renderer.render({"messages": [ASK], "reasoning_effort": level}).text


def test_reasoning_alone_is_continued_and_read_as_reasoning(renderer):
    begun = say("assistant", "", reasoning="First I recall the")
    out = renderer.render({"messages": [ASK, begun], "continue_final_message": True})
    assert out.text.endswith("First I recall the")
    assert out.text.count("First I") == 1
    assert ReplyFormat(renderer).reasoning_ended(out.ids) is False


def test_a_loss_is_reported_exactly_when_there_is_one(renderer):
    for seed in range(25):
        request = agent_request(seed)
        assert unreported_losses(request, renderer.render(request)) == {}, seed


def test_users_and_tools_cannot_add_a_control_token(renderer):
    """Text that only looks like control tokens must give the same ones, in the same order."""
    control = {renderer.tokenizer.token_to_id(token) for token in SPECIAL}
    disarm = str.maketrans("|sT", "!zt")
    hostile = (*SPECIAL, "<|clo", "se|>", "<<|close|>>")
    for seed in range(6):
        attack = renderer.render(agent_request(seed, hostile))
        harmless = renderer.render(agent_request(seed, [t.translate(disarm) for t in hostile]))
        assert [i for i in attack.token_ids if i in control] == [
            i for i in harmless.token_ids if i in control
        ]
        assert renderer.tokenizer.decode(attack.token_ids) == attack.text
        assert codes(attack) - {"control_text_escaped"} == codes(harmless)
        assert MARK[:12] not in attack.text + str(attack.warnings)


@pytest.mark.parametrize("name", [SMOL, GRANITE])
def test_real_models_give_transformers_text_and_the_tokenizer_files_ids(name):
    renderer, reference = load(model_folder(name)), reference_tokenizer(model_folder(name))
    requests = [*usual_requests().values(), {"messages": [say("user", "a\n\n3 'Test'")]}]
    texts = [transformers_text(reference, None, request) for request in requests]
    assert sum(text is not None for text in texts) >= 6
    for request, text in zip(requests, texts, strict=True):
        if text is not None:
            out = renderer.render(request)
            assert out.text == text
            assert out.token_ids == reference.encode(text, add_special_tokens=False)
