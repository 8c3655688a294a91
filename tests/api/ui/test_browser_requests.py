"""What the inspector makes of a pasted request, held to the real route's answer."""

import json
import shlex

import httpx
import pytest
from playwright.sync_api import expect

from render_serve import Renderer
from tests.support.data import SMOL, model_folder
from tests.support.fake_workers import FakeOurs
from tests.support.inspector import MARKUP, chat, paste, routing, shown_ids
from tests.support.pictures import picture, user
from tests.support.scripted_engine import make_service, serving
from tests.support.stock_servers import in_background

pytestmark = pytest.mark.slow

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
HISTORY = chat(*(f"Turn {i}: {'word ' * 20}" for i in range(21)))["messages"]
ANTHROPIC = chat("Hi", system="Be brief.", max_tokens=9)
# Each is tried at a context of 200 tokens.
BODIES = [
    (RESPONSES, {"input": HISTORY, "truncation": "auto", "max_output_tokens": 4}),
    (RESPONSES, {"input": HISTORY}),
    (RESPONSES, {"input": "word " * 300, "truncation": "auto"}),
    (CHAT, {"messages": HISTORY}),
    (CHAT, {"messages": HISTORY, "truncate_prompt_tokens": 50, "max_tokens": 4}),
    (CHAT, chat("Hi", max_tokens=190)),
    (CHAT, chat("Hi", max_tokens=100_000)),
    (CHAT, chat("Hi", max_tokens=4, min_tokens=180)),
    (CHAT, chat("Hi", max_tokens=4, model=MARKUP)),
    (CHAT, chat("Hi", max_tokens=4, logit_bias={"999999": 1})),
    (CHAT, chat("Hi", max_tokens=4, response_format={"type": "json_object"})),
    (CHAT, {"messages": [user("See", picture())], "max_tokens": 4}),
    (MESSAGES, ANTHROPIC | {"max_tokens": 100_000}),
    (MESSAGES, ANTHROPIC | {"messages": HISTORY}),
    ("/v1/completions", {"prompt": "word " * 300}),
    ("/v1/completions", {"prompt": "word " * 190, "max_tokens": 50}),
]


def check_against(page, base, route, body, sent_ids):
    """Returns the route's status."""
    pane, answer = paste(page, body), httpx.post(base + route, json=body)
    reply = answer.json()[0] if isinstance(answer.json(), list) else answer.json()
    if answer.is_error:
        said = f"POST {route} refuses this request: {reply['error']['message']}"
        expect(pane.locator(".problem")).to_have_text(said)
        assert pane.locator(".unsent").is_visible() == bool(shown_ids(pane))
    else:
        expect(pane.locator(".problem")).to_be_hidden()
        warnings = [each["code"] + each["message"] for each in reply.get("warnings", ())]
        assert pane.locator(".warnings li").all_text_contents() == warnings
        assert shown_ids(pane) == sent_ids(reply)
    return answer.status_code


def test_the_render_service_shows_its_routes_answer(page):
    short = Renderer.from_pretrained(model_folder(SMOL), max_model_len=200)
    with serving(make_service(short)) as base:
        page.goto(base + "/ui/")
        statuses = {
            check_against(page, base, f"{route}/render", body, lambda reply: reply["token_ids"])
            for route, body in BODIES
        }
        assert statuses == {200, 400}
        pane = paste(page, {"messages": HISTORY})
        expect(pane.locator(".unsent")).to_contain_text("No model gets the tokens below")
        assert len(shown_ids(pane)) > 200


def test_a_body_past_the_size_limit_gets_the_routes_error(page, smol):
    with serving(make_service(smol, max_body_size=2000)) as base:
        page.goto(base + "/ui/")
        pane = paste(page, chat("word " * 1000))
        expect(pane.locator(".problem")).to_contain_text("--max-body-size")
        assert shown_ids(pane) == []


def test_a_router_shows_its_routes_answer_at_its_workers_context(page, smol):
    worker = FakeOurs(smol)
    worker.max_model_len = 200
    with in_background(worker) as address, routing(smol, address) as (base, _):
        page.goto(base + "/ui/")
        statuses = [
            check_against(page, base, route, body, lambda _: worker.token_requests[-1]["ids"])
            for route, body in BODIES
        ]
        assert set(statuses) == {200, 400, 404}
        assert len(worker.token_requests) == statuses.count(200)
        assert page.locator("main img, main script").count() == 0


def test_a_router_says_when_no_worker_would_get_these_tokens(page, smol, odd):
    body = chat("Hi", max_tokens=4)
    with in_background(FakeOurs(odd)) as address:
        with routing(smol, address) as (base, _):
            page.goto(base + "/ui/")
            assert httpx.post(base + CHAT, json=body).headers["x-render-mode"] == "text"
            said = paste(page, body).locator(".unsent")
            expect(said).to_contain_text("as text, not these tokens")
            expect(said).to_contain_text("has another render fingerprint")
        with routing(smol, address, on_mismatch="refuse") as (base, _):
            page.goto(base + "/ui/")
            assert check_against(page, base, CHAT, body, None) == 503


def test_the_api_is_recognised_and_a_wrong_choice_is_pointed_out(page, url):
    page.goto(url + "/ui/")
    for route, body, name in [
        (MESSAGES, ANTHROPIC, "Anthropic messages, by its fields."),
        (RESPONSES, {"instructions": "Be brief.", "input": "Hi"}, "Responses, by its fields."),
        ("/v1/completions", {"prompt": "Hi"}, "Completions, by its fields."),
        (
            CHAT,
            chat("Hi"),
            "Chat completions, by its fields. It would also suit Anthropic messages.",
        ),
    ]:
        assert check_against(page, url, f"{route}/render", body, lambda r: r["token_ids"]) == 200
        expect(page.locator(".api").first).to_have_text(f"Read as {name}")
    note = page.locator(".api").first
    page.select_option("#route", "v1/messages")
    expect(note).to_have_text("Read as Anthropic messages, as chosen.")
    paste(page, {"input": "Hi"})
    expect(note).to_contain_text("It looks like a body for Responses.")
    page.select_option("#route", "v1/chat/completions")
    paste(page, ANTHROPIC)
    expect(note).to_contain_text("It looks like a body for Anthropic messages.")
    paste(page, {"contents": []})
    expect(note).to_contain_text("it looks like none of these APIs")


def test_a_body_is_found_in_what_people_paste(page, url, smol):
    body = chat(f'It\'s $5, "True",] \\ “é” {MARKUP}\n', stream=False)
    text = json.dumps(body, indent=1, ensure_ascii=False)
    start = f"curl http://host{CHAT} \\\r\n  -H 'Authorization: Bearer k' \\\n "
    ansi = (
        text.replace("\\", "\\\\").replace("'", "\\'").replace("\n", "\\n").replace("é", "\\u00e9")
    )
    double = "".join(f"\\{c}" if c in '\\"$' else c for c in text)
    page.goto(url + "/ui/")
    for pasted in [
        "\ufeff" + text.replace("\n", "\r\n"),
        f"{start} -d {shlex.quote(text)}",
        f"$ {start} --data-raw $'{ansi}' --compressed",
        f'{start} --json "{double}" | jq',
        f"{start} -d @- <<'EOF'\n{text}\nEOF\n",
    ]:
        assert shown_ids(paste(page, pasted)) == smol.render(body).token_ids, pasted
    pane = paste(page, f"curl host{MESSAGES} -d {shlex.quote(text)}")
    expect(pane.locator(".api")).to_have_text("Read as Anthropic messages, by the command's URL.")


def test_what_is_not_json_is_named(page, url):
    page.goto(url + "/ui/")
    for pasted, cause in [
        (
            '{"prompt": "a,] None\'s",\n "n": 1,\n}',
            "Line 2, column 8 of the body has a trailing comma",
        ),
        ('{"prompt": "a", "echo": True}', "column 25 of the body has Python's True"),
        ('{"prompt": "a", "temperature": NaN}', "NaN or Infinity"),
        (str(chat("Hi")), "a single quote, as Python prints"),
        ("{“prompt”: “a”}", "a curly quote"),
        ('{"prompt":\u00a0"a"}', "an invisible character"),
        ('{"prompt": "a" // b\n}', "a comment"),
        ('```json\n{"prompt": "a"}\n```', "a Markdown fence"),
        ('{prompt: "a"}', "a key without quotes"),
        ('{"prompt": "a\nb"}', "a line break"),
        ('{"prompt": "a', "never closed"),
        ('{"prompt": "a"}\n{"prompt": "b"}', "one request at a time"),
        ("curl host -d @body.json", "reads its body from a file"),
        ('curl host -d \'{"prompt": "it\'s"}\'', "is never closed"),
        ("curl host", "has no body"),
        ("", "is empty"),
    ]:
        pane = paste(page, pasted)
        expect(pane.locator(".problem")).to_contain_text(cause)
        assert shown_ids(pane) == []
