"""What the inspector says of the server: its key, models, workers and whether it is there."""

import contextlib
import dataclasses
import json
import re
import signal

import httpx
import pytest
from playwright.sync_api import expect

from render_serve import Renderer
from tests.support.data import GRANITE, SMOL, model_folder
from tests.support.fake_vllm import FakeVllm
from tests.support.fake_workers import FakeOurs
from tests.support.inspector import MARKUP, chat, paste, routing, shown_ids
from tests.support.processes import Server, free_port, wait_until
from tests.support.scripted_engine import make_service, serving
from tests.support.stock_servers import in_background

pytestmark = pytest.mark.slow


class WithAdapter(FakeVllm):
    def status(self):
        status = super().status()
        card = {"id": MARKUP, "parent": self.model, "root": "/adapter", "owned_by": "vllm"}
        status["/v1/models"]["data"].append(card)
        return status


def test_the_bare_address_asks_for_the_key(page, smol, tmp_path):
    with serving(make_service(smol, api_key="secret")) as base:
        page.goto(base)
        expect(page.locator("#problem")).to_contain_text("Enter this server's API key")
        expect(page.get_by_label("API key")).to_be_focused()
        page.screenshot(path=tmp_path / "locked.png")
        for key, said in (("“secret”", "plain ASCII"), ("wrong", "is wrong"), (" secret ", "")):
            page.keyboard.type(key + "\n")
            expect(page.locator("#problem")).to_contain_text(said)
        expect(page.locator(".pane .token").first).to_be_visible()
        expect(page.locator("#problem")).to_be_hidden()
        page.get_by_role("link", name="Fingerprint").click()
        expect(page.locator("#fingerprint-view")).to_contain_text(smol.fingerprint.digest)
        assert "secret" not in page.url


def test_a_changed_key_is_asked_for_and_the_old_one_is_not_tried_again(page, smol):
    with Server(model_folder(SMOL), "--api-key=old") as server:
        page.goto(server.url)
        expect(page.get_by_label("API key")).to_be_focused()
        page.keyboard.type("old\n")
        pane = paste(page, chat("Before"))
    with Server(model_folder(SMOL), "--api-key=new", port=server.port) as server:
        expect(page.locator("#problem")).to_have_text("The API key is wrong.")
        with page.expect_request("**/v1/models") as asked:
            page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
            page.keyboard.type("new\n")
        assert asked.value.headers["authorization"] == "Bearer new"
        expect(pane.locator(".prompt")).to_be_visible()
        assert shown_ids(pane) == smol.render(chat("Before")).token_ids


def test_a_late_answer_is_dropped_and_a_choice_of_model_renders_once(page, smol, granite):
    models = [smol.served_as("s"), granite.served_as("g")]
    with serving(dataclasses.replace(make_service(smol), models=models)) as base:
        page.goto(base + "/ui/")
        pane, held = paste(page, chat("Hi")), []
        page.route("**/inspect/**", lambda route: held.append(route), times=1)
        with page.expect_request("**/inspect/**"):
            pane.locator("textarea").fill(json.dumps(chat("Early")))
        paste(page, chat("Late"))
        held[0].continue_()
        renders = []
        page.on("request", lambda sent: sent.method == "POST" and renders.append(sent))
        page.locator("#model").select_option("g")
        expect(page.locator("#fingerprint-view")).to_contain_text(granite.digest)
        expect(pane.locator(".stats")).to_contain_text(granite.digest[:12])
        assert shown_ids(pane) == granite.render(chat("Late")).token_ids
        assert len(renders) == 2  # One for each pane.


def test_a_frozen_server_shows_as_lost_and_a_restarted_one_as_it_now_is(
    page, smol, granite, tmp_path
):
    problem, body = page.locator("#problem"), chat("Hi")
    names = ["--served-model-name=old", "--served-model-name=older"]
    with Server(model_folder(SMOL), *names) as server:
        page.goto(server.url + "/ui/")
        page.locator("#model").select_option("older")
        pane = paste(page, body)
        expect(pane.get_by_text("out of date")).to_be_hidden()
        server.process.send_signal(signal.SIGSTOP)
        expect(problem).to_contain_text("Lost contact with the server. It did not answer in 4")
        expect(pane.get_by_text("out of date")).to_be_visible()
        page.screenshot(path=tmp_path / "frozen.png")
        body = chat("Typed meanwhile")
        pane.locator("textarea").fill(
            '{"messages": [{"role": "user", "content": "Typed meanwhile"}]}'
        )
        server.process.send_signal(signal.SIGCONT)
        expect(pane.locator(".prompt")).to_contain_text("Typed meanwhile")
        expect(problem).to_be_hidden()
        expect(pane.get_by_text("out of date")).to_be_hidden()
    expect(problem).to_contain_text("It cannot be reached")

    (template := tmp_path / "new.jinja").write_text("New: {{ messages[-1].content }}")
    flags = [
        f"--chat-template={template}",
        f"--add-model={model_folder(GRANITE)},served-model-name=g",
    ]
    with Server(model_folder(SMOL), "--served-model-name=new", *flags, port=server.port):
        expect(pane.locator(".prompt")).to_contain_text("New: Typed meanwhile")
        expect(problem).to_be_hidden()
        expect(page.locator("#model option")).to_have_text(["new", "g"])
        digest = httpx.get(server.url + "/server_info").json()["render_fingerprint"]["digest"]
        expect(page.locator("#fingerprint-view")).to_contain_text(digest)
        page.locator("#model").select_option("g")
        expect(pane.locator(".stats")).to_contain_text(granite.digest[:12])
        assert shown_ids(pane) == granite.render(body).token_ids


def test_the_menu_has_models_aliases_and_adapters(page, smol, granite):
    added = [granite.served_as("g")]
    with (
        in_background(WithAdapter(smol)) as address,
        routing(smol, address, names=("m", "alias"), added=added) as (base, _),
    ):
        page.goto(base + "/ui/#compare")
        listed = [card["id"] for card in httpx.get(base + "/v1/models").json()["data"]]
        assert listed == ["m", "alias", "g", MARKUP]
        expect(page.locator("#model option")).to_have_text(listed)
        expect(page.locator("optgroup[label='Adapters of m'] option")).to_have_text([MARKUP])
        paste(page, chat("Hi"), 0)
        paste(page, chat("Hi", model="m"), 1)
        for name, said in ((MARKUP, "are for different models"), ("alias", "are the same")):
            page.locator("#model").select_option(name)
            expect(page.locator("#verdict")).to_contain_text(said)


@pytest.fixture(scope="module")
def fleet_url(smol, parsing):
    """Yields the router's URL, and its workers' by what is special about them."""
    other = Renderer.from_pretrained(model_folder(SMOL), default_chat_template_kwargs={"x": MARKUP})
    fakes = {
        "matched": FakeOurs(smol),
        "twin": FakeOurs(smol),
        "tuned": FakeOurs(smol, weights="tuned"),
        "mismatched": FakeOurs(other),
        "stranger": FakeOurs(smol, model="another"),
        "partly": FakeVllm(parsing),
        "prefill": FakeVllm(parsing),
    }
    fakes["partly"].misrender = lambda body: "documents" in body
    fakes["prefill"].has_connector = True
    with contextlib.ExitStack() as stack:
        urls = {name: stack.enter_context(in_background(fake)) for name, fake in fakes.items()}
        urls["absent"] = f"http://127.0.0.1:{free_port()}"
        flags = [url + ",role=prefill" * (name == "prefill") for name, url in urls.items()]
        yield stack.enter_context(routing(smol, *flags))[0], urls


def card_of(page, url):
    return page.locator(".card", has=page.get_by_role("heading", name=url, exact=True))


def test_a_card_leads_with_what_the_worker_is_sent_and_why(page, fleet_url):
    base, urls = fleet_url
    page.goto(base + "/ui/")
    page.click("#workers-link")
    cards = {name: card_of(page, url) for name, url in urls.items()}
    for name, lead in {
        "matched": "Gets token IDs. It has the router's render fingerprint.",
        "mismatched": "Gets text. It has another render fingerprint. It is used only when no",
        "stranger": "Gets nothing. It serves another model.",
        "partly": "Gets token IDs, with exceptions.",
        "prefill": "Gets nothing. It has role=prefill, and no worker that can decode for it is up.",
        "absent": "Gets nothing. It is down: cannot connect",
    }.items():
        expect(cards[name].locator(".card-body > *").first).to_contain_text(lead)
    expect(cards["tuned"]).to_contain_text("Its weights differ from those of most workers")
    expect(cards["matched"]).not_to_contain_text("weights")
    expect(cards["matched"].locator(".badge")).to_have_text(["render-serve", "up", "matched"])
    expect(cards["mismatched"].locator("pre")).to_contain_text(
        "drop --default-chat-template-kwargs"
    )
    expect(cards["mismatched"].locator("pre")).to_contain_text("<img src=x onerror=")
    expect(cards["partly"].locator(".exception")).to_have_text(
        [re.compile("^Gets text for documents")]
    )
    expect(cards["partly"].locator(".badge.bad")).to_have_text(["✗ documents"])
    expect(cards["partly"].locator(".badge", has_text="compatible")).to_be_visible()
    expect(cards["partly"]).to_contain_text("control_text: it reads control-token text")
    expect(cards["absent"].locator(".badge.bad")).to_have_text("down")
    assert page.locator("main img").count() == 0


def test_a_mismatched_worker_is_no_last_resort_once_it_is_alone(page, smol, odd):
    with contextlib.ExitStack() as alive, in_background(FakeOurs(odd)) as address:
        matched = alive.enter_context(in_background(FakeOurs(smol)))
        with routing(smol, matched, address) as (base, _):
            page.goto(base + "/ui/#workers")
            sent = card_of(page, address).locator(".sent")
            expect(sent).to_contain_text("It is used only when")
            alive.close()
            expect(sent).to_contain_text("No worker takes token IDs for its model now.")


def test_a_worker_that_goes_down_no_longer_looks_matched(page, smol):
    with contextlib.ExitStack() as alive:
        address = alive.enter_context(in_background(FakeOurs(smol)))
        with routing(smol, address) as (base, _):
            page.goto(base + "/ui/#workers")
            card = card_of(page, address)
            expect(card.locator(".sent")).to_contain_text("Gets token IDs.")
            alive.close()
            expect(card.locator(".sent")).to_contain_text("Gets nothing. It is down")
            expect(card.locator(".badge")).to_have_text(["render-serve", "down"])
            page.get_by_role("link", name="Inspect").click()
            expect(page.locator(".pane .problem").first).to_contain_text("no worker")


# Whatever sticks out of the window, or of a box that cannot be scrolled to it.
CUT_OFF = """() => [...document.querySelectorAll("body *")].filter((node) => {
  const box = node.getBoundingClientRect();
  if (!node.checkVisibility() || !box.width) return false;
  if (box.left < 0 || box.right > innerWidth + 1) return true;
  if (node.parentElement.closest(".prompt")) return false;
  const card = node.closest(".card")?.getBoundingClientRect();
  const isSqueezed = node.matches(".prompt") && box.height < Math.min(node.scrollHeight, 150);
  return isSqueezed || (card && (box.bottom > card.bottom + 1 || box.right > card.right + 1));
}).map((node) => node.outerHTML.slice(0, 80))"""


# The second is a window of 1280 by 720 at 200% zoom.
@pytest.mark.parametrize(("width", "height", "scheme"), [(320, 568, "dark"), (640, 360, "light")])
def test_nothing_is_cut_off_in_a_small_window(page, fleet_url, width, height, scheme, tmp_path):
    page.set_viewport_size({"width": width, "height": height})
    page.emulate_media(color_scheme=scheme)
    page.goto(fleet_url[0] + "/ui/#compare")
    for side, word in enumerate(("left", "right")):
        text = f"<|im_end|> {'word ' * 300} {word} {'=' * 300}"
        paste(page, chat(text, model="x" * 99, tools=[{"function": {"name": "f"}}]), side)
    for tab in ("Inspect", "Compare", "Fingerprint", "Workers"):
        link = page.get_by_role("link", name=tab)
        link.click()
        expect(link).to_have_attribute("aria-current", "page")
        page.locator("details").evaluate_all("all => all.forEach(each => each.open = true)")
        page.screenshot(path=tmp_path / f"{tab}.png", full_page=True)
        assert page.evaluate(CUT_OFF) == []
        assert page.evaluate("() => document.documentElement.scrollWidth") == width
    page.get_by_role("link", name="Compare").click()
    page.get_by_role("button", name="Go to the difference").click()
    expect(page.locator(".pane .parting").last).to_be_in_viewport()


def test_an_open_page_leaves_its_renders_in_the_access_log_and_not_its_polls(page):
    with Server(model_folder(SMOL), "--access-log") as server:
        page.goto(server.url + "/ui/")
        paste(page, chat("Hi"))
        httpx.post(server.url + "/tokenize", json=chat("Hi"), headers={"x-render-poll": "1"})
        log = wait_until(lambda: "/tokenize" in (text := server.log()) and text)
    assert "/inspect/auto" in log
    assert "/server_info" not in log
    assert "/v1/models" not in log
