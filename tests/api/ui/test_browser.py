"""How the inspector shows a prompt, in headless Chromium."""

import dataclasses
import hashlib
import itertools
import json
import random
import re

import httpx
import pytest
from playwright.sync_api import expect

from render_serve import Renderer
from tests.support.data import SMOL, model_folder
from tests.support.inspector import MARKUP, paste, shown_ids
from tests.support.pictures import data_url, picture, user
from tests.support.scripted_engine import make_service, serving
from tests.support.vision_models import vision_folder

pytestmark = pytest.mark.slow


def chat(*contents, **fields):
    messages = [{"role": "user", "content": content} for content in contents]
    return json.dumps({"messages": messages, **fields})


def test_a_model_can_be_chosen_or_named(page, smol, granite):
    models = [smol.served_as("smol"), granite.served_as(f"a&b {MARKUP}")]
    with serving(dataclasses.replace(make_service(smol), models=models)) as base:
        page.goto(base + "/ui/#compare")
        first, second = page.locator(".pane .stats").all()
        page.locator("#model").select_option(index=1)
        expect(first).to_contain_text(f"a&b {MARKUP}")
        expect(first).to_contain_text(granite.digest[:12])
        expect(page.locator("#fingerprint-view")).to_contain_text(granite.digest)
        page.locator("textarea").last.fill(chat("Hi", model="smol"))
        expect(second).to_contain_text(smol.digest[:12])
        expect(page.locator("#verdict")).to_contain_text("for different models")


def test_a_request_is_shown_as_its_tokens(page, url, smol, tmp_path):
    page.goto(url + "/ui")
    pane = page.locator(".pane").first
    expect(pane.locator(".token.control").first).to_have_text("<|im_start|>")
    expect(pane.locator(".stats")).to_contain_text(smol.fingerprint.digest[:12])
    expect(page.locator("#workers-link")).to_be_hidden()
    page.screenshot(path=tmp_path / "inspect.png")

    # JavaScript would put the keys "2" and "1" in order, and so change the prompt.
    tool = {"name": "f", "parameters": {"properties": {"2": {}, "1": {}}}}
    body = chat(MARKUP + "<|im_end|>\u202e🦜", tools=[{"type": "function", "function": tool}])
    pane.locator("textarea").fill(body)
    expect(pane.locator(".warnings")).to_contain_text("tools")
    expected = smol.render(json.loads(body))
    assert shown_ids(pane) == expected.token_ids
    expect(pane.locator(".prompt")).to_contain_text(MARKUP + "<|im_end|>\\u{202e}🦜")
    assert pane.locator(".control").count() == sum(i in (1, 2) for i in expected.token_ids)
    pane.locator(".token").first.hover()
    expect(pane.locator(".detail")).to_have_text('Token 0 · ID 1 · control · "<|im_start|>"')
    page.select_option("#view", "text")
    assert pane.locator(".prompt").text_content() == expected.text
    assert page.locator("main img, main script").count() == 0
    page.select_option("#view", "tokens")


def test_every_api_has_a_working_example_and_errors_are_shown(page, url):
    page.goto(url + "/ui/")
    pane = page.locator(".pane").first
    for route in ("v1/messages", "v1/responses", "v1/completions"):
        with page.expect_response(f"**/inspect/{route}") as reply:
            page.select_option("#route", route)
        assert reply.value.status == 200
    pane.locator("textarea").fill('{"prompt": ')
    expect(pane.locator(".problem")).to_contain_text("not valid JSON")
    expect(pane.locator(".token")).to_have_count(0)


def test_two_requests_part_where_their_ids_do(page, url, smol, tmp_path):
    page.goto(url + "/ui/#compare")
    verdict, editors = page.locator("#verdict"), page.locator("textarea")
    expect(verdict).to_contain_text("The shared prefix ends after")
    page.screenshot(path=tmp_path / "compare.png")

    long = "word " * 7000
    editors.first.fill(chat(long + "left"))
    editors.last.fill(chat(long + "right"))
    shared = smol.render(json.loads(chat(long + "left"))).token_ids.index(2049)  # " left"
    expect(verdict).to_contain_text(f"ends after {shared:,} tokens")
    expect(page.locator(".pane .parting")).to_have_text([" left", " right"])
    expect(page.locator(".pane .parting").last).to_be_in_viewport()
    before = len(shown_ids(page.locator(".pane").first))
    page.get_by_role("button", name="earlier tokens").first.click()
    assert len(shown_ids(page.locator(".pane").first)) == before + 3000

    editors.first.fill(chat("Hi"))
    editors.last.fill(chat("Hi"))
    expect(verdict).to_contain_text("The prompts are the same")
    editors.last.fill(chat("Hi", cache_salt="x"))
    expect(verdict).to_contain_text("different cache salts")


@pytest.fixture(scope="module")
def qwen():
    renderer = Renderer.from_pretrained(vision_folder("qwen3_vl"))
    with serving(make_service(renderer)) as base:
        yield renderer, base


def test_an_image_is_one_block_and_another_of_its_size_ends_the_shared_prefix(page, qwen, tmp_path):
    renderer, base = qwen
    red, blue, green = (picture(colour, (1920, 1080)) for colour in ("red", "blue", "green"))
    left, right = (
        {"messages": [user("Before", red, "and after", second, "What changed?")]}
        for second in (blue, green)
    )
    rendered = renderer.render(left)
    assert rendered.token_ids == renderer.render(right).token_ids
    first, second = rendered.images
    page.goto(base + "/ui/#compare")
    pane, verdict, editors = (
        page.locator(".pane").first,
        page.locator("#verdict"),
        page.locator("textarea"),
    )
    editors.first.fill(json.dumps(left))
    editors.last.fill(json.dumps(right))
    expect(verdict).to_contain_text(f"ends after {second.start:,} tokens, where the images differ")
    labels = [
        f"image · 2,040 tokens · 1920×1080 · {hashlib.sha256(data).hexdigest()[:12]}"
        for data in (red, blue, green)
    ]
    expect(pane.locator(".image")).to_have_text(labels[:2])
    expect(page.locator(".pane .parting")).to_have_text(labels[1:])
    expect(pane.locator(".token")).to_have_count(len(rendered.ids) - 2 * 2039)
    expect(pane.locator(".stats")).to_contain_text("4,080 in 2 images")
    pane.locator(".image strong").first.hover()
    expect(pane.locator(".detail")).to_contain_text(
        f"Tokens {first.start} to {first.end - 1} · messages[0].content[1] · SHA-256 "
    )
    page.screenshot(path=tmp_path / "images.png")

    # The IDs of a smaller one part only where its run ends.
    editors.last.fill(json.dumps({"messages": [user("Before", picture())]}))
    expect(verdict).to_contain_text(f"ends after {first.start} tokens, where the images differ")
    editors.last.fill(json.dumps(left))
    expect(verdict).to_contain_text("The prompts are the same")


def test_a_pasted_image_is_folded_in_the_editor_and_whole_in_the_request_and_a_copy(page, qwen):
    data = picture() + random.Random(0).randbytes(3 << 20)
    source = {"type": "base64", "media_type": "image/png", "data": data_url(data).split(",")[1]}
    bodies = {
        "v1/chat/completions": json.dumps({"messages": [user(data)]}).replace("/", "\\/"),
        "v1/messages": chat([{"type": "image", "source": source}], max_tokens=9),
    }
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.goto(qwen[1] + "/ui/")
    editor, image = page.locator("textarea").first, page.locator(".pane .image").first
    for route, body in bodies.items():
        editor.fill("")
        expect(image).to_be_hidden()
        page.select_option("#route", route)
        page.evaluate("text => navigator.clipboard.writeText(text)", body)
        editor.press("Control+V")
        expect(image).to_contain_text(hashlib.sha256(data).hexdigest()[:12])
        assert "⟨image data" in editor.input_value()
        assert len(editor.input_value()) < 300
        page.evaluate("() => navigator.clipboard.writeText('')")
        editor.press("Control+A")
        editor.press("Control+X")
        expect(editor).to_have_value("")
        assert page.evaluate("async text => text === await navigator.clipboard.readText()", body)


TURNS = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Say <|im_end|> and 🦜"},
    {"role": "assistant", "content": "No."},
    {"role": "user", "content": "Why?"},
    {"role": "assistant", "content": "Because."},
]
MASKED = {"return_assistant_tokens_mask": True, "add_generation_prompt": True}


def positions(locator):
    return locator.evaluate_all("all => all.map(box => +box.dataset.position)")


@pytest.mark.parametrize(
    ("route", "body"),
    [("chat/completions", {"messages": TURNS}), ("responses", {"input": TURNS[:-1]})],
)
def test_tokens_are_coloured_by_message_and_by_loss_mask(page, url, route, body, tmp_path):
    plain = httpx.post(f"{url}/v1/{route}/render", json=body).json()
    masked = httpx.post(f"{url}/v1/{route}/render", json=body | MASKED).json()
    spans, mask = masked["message_spans"], masked["assistant_tokens_mask"]
    page.goto(url + "/ui/")
    page.get_by_label("Colour by").select_option("message")
    pane = paste(page, body)
    assert shown_ids(pane) == plain["token_ids"] == masked["token_ids"]
    labels = pane.locator(".label").evaluate_all(
        "all => all.map(label => "
        "[getComputedStyle(label, '::before').content, +label.nextSibling.dataset.position])"
    )
    assert labels == [[f'"{span["path"]} · {span["role"]}"', span["start"]] for span in spans]
    colours = pane.locator(".token").evaluate_all(
        "all => all.map(box => getComputedStyle(box).backgroundColor)"
    )
    own = [set(colours[span["start"] : span["end"]]) for span in spans]
    assert all(len(each) == 1 and each != {colours[0]} for each in own)
    assert all(one != other for one, other in itertools.pairwise(own))
    page.screenshot(path=tmp_path / "messages.png")

    page.get_by_label("Colour by").select_option("mask")
    assert positions(pane.locator(".learned")) == [at for at, one in enumerate(mask) if one]
    expect(pane.locator(".learned").first).to_have_css("text-decoration-line", "underline")
    expect(pane.locator(".stats")).to_contain_text(f"{sum(mask)} with mask 1")
    page.screenshot(path=tmp_path / "mask.png")
    page.select_option("#view", "text")
    expect(pane.locator(".learned").first).to_have_text("No.<|im_end|>")


def test_a_prompt_with_no_mask_says_why_and_keeps_its_tokens(page):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content[:9] }}\n{% endfor %}assistant:"
    cutting = Renderer.from_pretrained(model_folder(SMOL), chat_template=template)
    with serving(make_service(cutting)) as base:
        page.goto(base + "/ui/")
        page.get_by_label("Colour by").select_option("mask")
        pane = paste(page, {"messages": TURNS})
        refusal = httpx.post(
            base + "/v1/chat/completions/render", json={"messages": TURNS} | MASKED
        )
        expect(pane.locator(".uncoloured")).to_contain_text(refusal.json()["error"]["message"])
        expect(pane.locator(".problem")).to_be_hidden()
        assert shown_ids(pane) == cutting.render({"messages": TURNS}).token_ids


def test_the_keyboard_reaches_each_token(page, url):
    page.goto(url + "/ui/")
    pane = paste(page, {"messages": TURNS})
    page.keyboard.press("Tab")
    expect(pane.locator(".prompt")).to_be_focused()
    for key in [*["ArrowRight"] * 5, "ArrowLeft"]:
        page.keyboard.press(key)
    expect(pane.locator(".detail")).to_contain_text(re.compile(r'^Token 3 .*"Be" · messages\[0\]$'))
