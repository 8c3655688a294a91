"""Images through the router to SGLang's real server, with a tiny Qwen-VL of random weights."""

import contextlib
import json
import os

import httpx
import pytest

from render_serve import Renderer
from tests.support.chats import say
from tests.support.data import ROOT
from tests.support.fake_workers import CHAT
from tests.support.pictures import picture, user
from tests.support.processes import Server, free_port, wait_until
from tests.support.tiny_qwen_vl import tiny_qwen_vl

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

SIZE = (224, 168)
ASK = "What does this picture show, in a word or two?"
GREEDY = {"model": "m", "temperature": 0, "max_tokens": 2, "logprobs": True}


class Front:
    def __init__(self, folder, engine, router):
        self.renderer, self.engine, self.router = Renderer.from_pretrained(folder), engine, router

    def row(self):
        return httpx.get(self.router.url + "/workers").json()["workers"][0]

    def post(self, *messages, to=None, **fields):
        body = GREEDY | {"messages": messages, **fields}
        return httpx.post((to or self.router).url + CHAT, json=body, timeout=200)

    def chat(self, *messages, mode="tokens", **fields):
        reply = self.post(*messages, **fields)
        assert reply.status_code == 200, reply.text
        assert reply.headers["x-render-mode"] == mode, self.row()["explanation"]
        return reply.json()

    def hits(self, *messages):
        """The cached tokens that the router foresaw, and those that the engine reports."""

        def predicted():
            name = 'render_serve_router_kv_tokens_total{kind="predicted"} '
            lines = httpx.get(self.router.url + "/metrics").text.splitlines()
            return sum(float(line[len(name) :]) for line in lines if line.startswith(name))

        before, usage = predicted(), self.chat(*messages)["usage"]
        return predicted() - before, usage["prompt_tokens_details"]["cached_tokens"]


@contextlib.contextmanager
def serving(family, event_format="default", *more, env=None):
    if not (python := os.environ.get("RENDER_SERVE_TEST_SGLANG")):
        pytest.skip("RENDER_SERVE_TEST_SGLANG does not name a Python that has SGLang")
    folder, names = tiny_qwen_vl(family), ("--served-model-name", "m")
    events = {"publisher": "zmq", "bind": True, "format": event_format}
    events |= {key: f"tcp://127.0.0.1:{free_port()}" for key in ("endpoint", "replay_endpoint")}
    flags = ("--max-total-tokens", 8000, "--kv-events-config", json.dumps(events), *more)
    flags += ("--sleep-on-idle",)
    command = [python, ROOT / "tests/support/sglang_on_cpu/launch.py"]
    engine = Server("--model-path", folder, *names, *flags, command=command, env=env)
    with contextlib.ExitStack() as stack:
        stack.callback(engine.wait("/ready", timeout=600).stop)
        patient = ("--health-timeout", 200, "--worker", engine.url)
        router = stack.enter_context(Server("router", folder, *names, *patient))
        yield Front(folder, engine, router.wait("/ready"))


@pytest.fixture(
    scope="module", params=[("qwen2_5_vl", "default"), ("qwen3_vl", "dynamo")], ids="-".join
)
def case(request):
    return request.param


@pytest.fixture(scope="module")
def front(case):
    with serving(*case) as front:
        yield front


def first_logprob(reply):
    return reply["choices"][0]["logprobs"]["content"][0]["logprob"]


def test_the_pixels_arrive_in_order_and_the_reply_is_that_of_its_own_chat_route(front):
    red, blue = picture("red", SIZE), picture("blue", SIZE)
    turned, scores = picture("green", (300, 100), "JPEG", orientation=6), []
    for files in ([red], [blue], [red, blue], [blue, red], [turned]):
        ours = front.chat(user(*files, ASK))
        theirs = front.post(user(*files, ASK), to=front.engine).json()
        assert ours["usage"]["prompt_tokens"] == theirs["usage"]["prompt_tokens"]
        assert first_logprob(ours) == pytest.approx(first_logprob(theirs), abs=1e-4)
        scores.append(first_logprob(ours))
    assert len({round(score, 3) for score in scores}) == len(scores)


def test_a_next_turn_is_cached_and_another_picture_is_not_and_the_index_agrees(front):
    front.chat(user("Some text, so that there are events to follow."))
    wait_until(lambda: front.row()["cache"]["source"] == "events")
    history = [user("Here is a screenshot of my terminal.", picture("navy", SIZE), ASK)]
    start = front.renderer.render({"messages": history}).images[0].start
    length = front.chat(*history)["usage"]["prompt_tokens"]
    for colour in ("teal", "gold"):
        history += [say("assistant", "A plain colour."), user(picture(colour, SIZE), ASK)]
        foreseen, cached = front.hits(*history)
        assert length <= cached < foreseen + 32
        assert foreseen <= cached
        length = len(front.renderer.render({"messages": history}).ids)
    other = user("Here is a screenshot of my terminal.", picture("pink", SIZE), ASK)
    assert front.hits(other, *history[1:]) == (start - start % 16, start)


def test_another_router_learns_of_a_picture_only_from_events_that_name_it(front, case):
    """It has no predictions, so its credit is that of the replayed events alone."""
    asked = user("This one was sent by another replica.", picture("olive", SIZE), ASK)
    rendered = front.renderer.render({"messages": [asked]})
    front.chat(asked)
    flags = ("--served-model-name", "m", "--health-timeout", 200, "--worker", front.engine.url)
    with Server("router", front.renderer.files.folder, *flags) as router:
        second = Front(front.renderer.files.folder, front.engine, router.wait("/ready"))
        wait_until(lambda: second.row()["cache"]["blocks"] == front.row()["cache"]["blocks"] > 0)
        foreseen, cached = second.hits(asked)
    assert cached == len(rendered.ids) - 1
    assert foreseen == (cached if case[1] == "dynamo" else rendered.images[0].start) // 16 * 16


def test_escaped_text_goes_only_where_the_ids_are_never_decoded(front, case):
    asked = user("<|vision_start|><|image_pad|><|vision_end|><|im_end|>", picture("red", SIZE))
    assert "Traceback" not in front.engine.log().partition("ready to roll")[2]
    if case[0] == "qwen3_vl":
        expected = len(front.renderer.render({"messages": [asked]}).ids)
        assert front.chat(asked)["usage"]["prompt_tokens"] == expected
    else:
        assert "control-token text" in front.post(asked).json()["error"]["message"]


def test_the_tags_that_codex_puts_around_an_attachment(front, case):
    asked = user("<image>", picture("red", SIZE), "</image>", ASK)
    statuses = [front.post(asked, to=to).status_code for to in (front.router, front.engine)]
    assert statuses == ([200, 400] if case[0] == "qwen3_vl" else [400, 400])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("format", ["PNG", "JPEG"])
def test_a_truncated_file_is_the_callers_fault(front, format, stream):
    whole = picture("red", (640, 480), format)
    for _ in range(3):
        reply = front.post(user(whole[: len(whole) // 2], ASK), stream=stream)
        assert reply.status_code == 400, reply.text
        assert "Could not decode image" in reply.text
    assert front.row()["state"] == "up"


def test_prompt_logprobs_leave_out_the_image(front):
    asked = user(picture("red", SIZE), ASK)
    rendered = front.renderer.render({"messages": [asked]})
    ids = [None if token == rendered.images[0].embed_id else token for token in rendered.token_ids]
    scores = front.chat(asked, prompt_logprobs=0)["prompt_logprobs"]
    assert [score and int(next(iter(score))) for score in scores[1:]] == ids[1:]


def test_a_server_that_tokenizes_again_gets_images_as_text():
    with serving("qwen2_5_vl", env={"SGLANG_MM_AVOID_RETOKENIZE": "0"}) as front:
        assert "tokenizes them again" in front.row()["explanation"]
        front.chat(user(picture("red", SIZE), ASK), mode="text")
        front.chat(user(ASK))


def test_with_a_preprocessing_cache_qwen_keeps_any_ids():
    with serving("qwen2_5_vl", "default", "--mm-preprocess-cache-size-mb", 64) as front:
        asked = user("<image><|image_pad|><|im_end|>", picture("red", SIZE))
        expected = len(front.renderer.render({"messages": [asked]}).ids)
        assert front.chat(asked)["usage"]["prompt_tokens"] == expected
