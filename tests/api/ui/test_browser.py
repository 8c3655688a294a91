"""The inspector in headless Chromium. Screenshots are left in each test's temporary folder."""

import contextlib
import dataclasses
import hashlib
import json
import os
import random
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from render_serve import Renderer
from tests.support.data import SMOL, model_folder
from tests.support.fake_vllm import FakeVllm
from tests.support.fake_workers import FakeOurs
from tests.support.pictures import data_url, picture, user
from tests.support.processes import Server, free_port
from tests.support.scripted_engine import make_service, serving
from tests.support.stock_servers import in_background
from tests.support.vision_models import vision_folder

pytestmark = pytest.mark.slow

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=2</script>'


def chat(*contents, **fields):
    messages = [{"role": "user", "content": content} for content in contents]
    return json.dumps({"messages": messages, **fields})


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        pytest.skip("chromium is not on PATH")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        # Chromium's sandbox refuses to start as root.
        yield playwright.chromium.launch(executable_path=program, chromium_sandbox=os.getuid() != 0)


@pytest.fixture
def page(browser, tmp_path):
    page = browser.new_page(viewport={"width": 1280, "height": 900})
    page.set_default_timeout(60_000)
    faults = []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: line.type == "error" and faults.append(line.text))
    yield page
    page.screenshot(path=tmp_path / "end.png")
    page.close()
    # A violation of the page's CSP would be among them. Some tests ask for a 400 or a 401.
    assert [fault for fault in faults if "status of 40" not in str(fault)] == []


@pytest.fixture(scope="module")
def url(smol):
    with serving(make_service(smol, served_model_name=(SMOL,))) as base:
        yield base


def shown_ids(pane):
    return pane.locator(".token").evaluate_all("all => all.map(box => +box.dataset.id)")


def test_a_model_can_be_chosen_or_named(page, smol, granite):
    models = [smol.served_as("smol"), granite.served_as(f"a&b {MARKUP}")]
    with serving(dataclasses.replace(make_service(smol), models=models)) as base:
        page.goto(base + "/ui/#compare")
        first, second = page.locator(".pane .stats").all()
        page.get_by_label("Model").select_option(index=1)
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


def test_the_key_is_asked_for(page, smol):
    with serving(make_service(smol, api_key="secret")) as base:
        page.goto(base + "/ui/#fingerprint")
        expect(page.locator("#problem")).to_contain_text("Enter this server's API key")
        for key, said in (("wrong", "is wrong"), ("secret", "")):
            page.fill("#key", key)
            page.press("#key", "Enter")
            expect(page.locator("#problem")).to_contain_text(said)
        expect(page.locator("#fingerprint-view")).to_contain_text(smol.fingerprint.digest)
        expect(page.locator("#problem")).to_be_hidden()


def test_a_phone_in_the_dark_needs_no_sideways_scrolling(page, url):
    page.set_viewport_size({"width": 390, "height": 800})
    page.emulate_media(color_scheme="dark")
    for tab, ready in (("fingerprint", "table"), ("compare", ".pane .parting")):
        page.goto(f"{url}/ui/#{tab}")
        expect(page.locator(ready).first).to_be_visible()
        assert page.evaluate("() => document.documentElement.scrollWidth") == 390


def test_a_router_shows_why_a_worker_does_not_match(page, smol, tmp_path):
    odd = Renderer.from_pretrained(model_folder(SMOL), default_chat_template_kwargs={"x": MARKUP})
    stock = Renderer.from_pretrained(model_folder(SMOL), control_tokens="parse")
    fakes = [FakeOurs(smol), FakeOurs(odd), FakeVllm(stock)]
    fakes[-1].misrender = lambda body: "documents" in body
    with contextlib.ExitStack() as stack:
        urls = [
            *(stack.enter_context(in_background(fake)) for fake in fakes),
            f"http://127.0.0.1:{free_port()}",
        ]
        flags = ["--served-model-name=m", *(f"--worker={address}" for address in urls)]
        router = stack.enter_context(Server("router", model_folder(SMOL), *flags))
        stack.callback(page.goto, "about:blank")  # Or the page polls a router that has stopped.
        page.goto(router.url + "/ui/")
        page.click("#workers-link")
        matched, mismatched, probed, absent = (page.locator(".card", has_text=u) for u in urls)
        expect(matched.locator(".badge")).to_have_text(["render-serve", "up", "matched"])
        expect(mismatched.locator("pre")).to_contain_text("drop --default-chat-template-kwargs")
        expect(mismatched.locator("pre")).to_contain_text("<img src=x onerror=")
        expect(probed.locator(".badge.bad")).to_have_text(["✗ documents"])
        expect(probed.locator(".badge", has_text="compatible")).to_be_visible()
        expect(probed).to_contain_text("control_text: it reads control-token text")
        expect(absent.locator(".badge.bad")).to_have_text("down")
        assert page.locator("main img").count() == 0
        page.screenshot(path=tmp_path / "workers.png", full_page=True)
