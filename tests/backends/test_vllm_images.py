"""SmolVLM on the real `vllm serve`, behind the router's own process, through the real SDKs."""

import base64
import contextlib
import io
import json
import random
import secrets

import httpx
import openai
import pytest
from PIL import Image

from render_serve import Renderer
from tests.backends.test_vllm_server import EVENTS, GREEDY, metric, routed
from tests.support.data import model_folder
from tests.support.dialects import CHAT, GENERATE
from tests.support.pictures import SMOLVLM, data_url, image_part, picture, user
from tests.support.processes import wait_until
from tests.support.stock_servers import vllm_serve, vllm_serve_with_nixl

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

# One tile for each picture, where the default makes up to 17.
UNSPLIT = ("--mm-processor-kwargs", json.dumps({"do_image_splitting": False}))
SCALE_OUT = ("--enable-scale-out", "--enable-prompt-tokens-details")
PATIENT = "--health-timeout=300"  # A probe runs the vision tower, here on one core.
COLOURS = {name: picture(name) for name in ("red", "blue")}
RED, BLUE = COLOURS.values()
QUESTION = "What color is this image? Answer with one word."


@pytest.fixture(scope="module")
def folder():
    return model_folder(SMOLVLM, weights=True)


@pytest.fixture(scope="module")
def renderer(folder):
    return Renderer.from_pretrained(folder, mm_processor_kwargs=json.loads(UNSPLIT[1]))


@pytest.fixture(scope="module")
def first_server():
    """Closing it kills that server."""
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture(scope="module")
def front(folder, first_server):
    events = ("--kv-events-config", json.dumps(EVENTS))
    url = first_server.enter_context(vllm_serve(folder, *SCALE_OUT, *UNSPLIT, *events))
    with routed(folder, url, flags=[*UNSPLIT, PATIENT, "--recheck-rate=1"]) as front:
        yield front


def by_chat(front, file, in_result):
    messages = [user(file, QUESTION)]
    if in_result:
        call = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}
        result = {"role": "tool", "tool_call_id": "c", "content": [image_part(file)]}
        calling = {"role": "assistant", "tool_calls": [call]}
        messages = [user("Look."), calling, result, user(QUESTION)]
    chunks = front.chat(messages=messages, max_tokens=8, stream=True)
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def by_responses(front, file, in_result):
    image = {"type": "input_image", "image_url": data_url(file), "detail": "auto"}
    question = {"type": "input_text", "text": QUESTION}
    items = [{"role": "user", "content": [image, question]}]
    if in_result:
        items = [
            {"role": "user", "content": "Look."},
            {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": [image]},
            {"role": "user", "content": [question]},
        ]
    return front.openai.responses.create(input=items, max_output_tokens=16, **GREEDY).output_text


def by_messages(front, file, in_result):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(file).decode()}
    image, question = {"type": "image", "source": source}, {"type": "text", "text": QUESTION}
    messages = [{"role": "user", "content": [image, question]}]
    if in_result:
        call = {"type": "tool_use", "id": "c", "name": "look", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "c", "content": [image]}
        messages = [
            {"role": "user", "content": "Look."},
            {"role": "assistant", "content": [call]},
            {"role": "user", "content": [result, question]},
        ]
    sampling = {"extra_body": {"temperature": 0}, "max_tokens": 8}
    return front.anthropic.messages.create(model="m", messages=messages, **sampling).content[0].text


def colours_in(text):
    return [name for name in COLOURS if name in text.lower()]


def mismatches(front):
    return metric(front.url, "render_serve_router_mismatches_total")


def test_images_pass_the_probes(front):
    (row,) = front.rows()
    assert (row["explanation"], row["features"]["images"]) == ("", True)
    assert "images" not in row["habits"]


@pytest.mark.parametrize("in_result", [False, True], ids=["from the user", "from a tool"])
@pytest.mark.parametrize("ask", [by_chat, by_responses, by_messages])
def test_red_and_blue_go_as_ids_and_get_their_own_answers(front, ask, in_result):
    for name, file in COLOURS.items():
        assert colours_in(ask(front, file, in_result)) == [name]
    assert not mismatches(front)


def test_a_second_turn_reuses_the_cache_and_another_picture_of_that_size_does_not(front):
    def cached(*messages):
        """As the router predicted it, as vLLM reports it, and the prompt's length."""
        before = front.kv_tokens("predicted")
        usage = front.chat(messages=[opening, *messages], max_tokens=1).usage
        predicted = front.kv_tokens("predicted") - before
        return predicted, usage.prompt_tokens_details.cached_tokens, usage.prompt_tokens

    opening = {"role": "system", "content": secrets.token_hex(4)}
    blocks = front.rows()[0]["cache"]["blocks"]
    *hits, length = cached(user(RED, QUESTION))
    assert hits == [0, 0]
    # It goes past the router, which can know of that picture only from vLLM's events.
    green = user(picture("green"), QUESTION)
    body = {"model": "m", "messages": [opening, green]}
    reply = httpx.post(front.url + CHAT + "/render", json=body).json()
    (digest,), (place,) = (reply["features"][k]["image"] for k in ("mm_hashes", "mm_placeholders"))
    ids, start = reply["token_ids"], place["offset"]
    part = {
        "type": "image_url",
        "url": data_url(picture("green")),
        "uuid": f"render-serve:{digest}",
    }
    direct = {
        "token_ids": [*ids[:start], ids[start + 2], *ids[start + place["length"] :]],
        "content_parts": [part],
        "sampling_params": {"max_tokens": 1},
    }
    httpx.post(front.worker + GENERATE, json=direct, timeout=300).raise_for_status()
    whole, before_image = length // 16 * 16, start // 16 * 16
    added = (2 * whole - before_image) // 16
    wait_until(lambda: front.rows()[0]["cache"]["blocks"] >= blocks + added)

    more = {"role": "assistant", "content": "Red."}, user("Are you sure?")
    assert cached(user(RED, QUESTION), *more)[:2] == (whole, whole)
    assert cached(green, *more)[:2] == (whole, whole)
    assert cached(user(BLUE, QUESTION), *more)[:2] == (before_image, before_image)


def test_vllms_own_prompt_and_scores_are_ours(front, renderer):
    turned = picture("blue", (48, 64), "JPEG", orientation=6)
    body = {"messages": [user("One:", RED, "\nTwo:\n", turned, QUESTION)], "max_tokens": 3}
    body |= GREEDY | {"return_token_ids": True, "prompt_logprobs": 0}
    theirs = httpx.post(front.worker + CHAT, json=body, timeout=300).json()
    ours = front.http.post(CHAT, json=body | {"n": 2}).json()
    assert theirs["prompt_token_ids"] == ours["prompt_token_ids"] == renderer.render(body).token_ids
    assert ours["usage"]["prompt_tokens"] == theirs["usage"]["prompt_tokens"]
    assert [c["token_ids"] for c in ours["choices"]] == [theirs["choices"][0]["token_ids"]] * 2

    def scores(reply):
        pairs = list(zip(reply["prompt_token_ids"], reply["prompt_logprobs"], strict=True))
        return [table[str(token)]["logprob"] for token, table in pairs[1:]]

    assert scores(ours) == pytest.approx(scores(theirs), abs=1e-3)


def test_a_rendered_prompt_is_generated_from_with_its_files(front, renderer):
    body = {"model": "m", "messages": [user(BLUE, QUESTION)]}
    rendered = httpx.post(front.url + CHAT + "/render", json=body).json()
    asked = {name: rendered[name] for name in ("token_ids", "features")}
    asked["content_parts"] = [{"type": "image_url", "url": data_url(BLUE)}]
    reply = front.http.post(GENERATE, json=asked | {"sampling_params": {"temperature": 0}})
    assert colours_in(renderer.tokenizer.decode(reply.json()["choices"][0]["token_ids"])) == [
        "blue"
    ]


def test_a_users_placeholder_stays_text(front, renderer):
    messages = [user("<image>", RED, "</image>", QUESTION)]  # As Codex writes it.
    reply = front.chat(messages=messages, max_tokens=8, extra_body={"return_token_ids": True})
    assert reply.prompt_token_ids.count(renderer.tokenizer.token_to_id("<image>")) == 64
    assert colours_in(reply.choices[0].message.content) == ["red"]
    assert not mismatches(front)


@pytest.mark.parametrize("stream", [False, True])
def test_a_truncated_file_is_a_400_that_costs_the_worker_nothing(front, stream):
    file = io.BytesIO()
    Image.frombytes("L", (256, 256), random.Random(0).randbytes(1 << 16)).save(file, "JPEG")
    with pytest.raises(openai.BadRequestError, match="truncated"):
        front.chat(messages=[user(file.getvalue()[:9000], QUESTION)], stream=stream)
    assert not metric(front.url, "render_serve_router_retries_total")
    assert front.rows()[0]["state"] == "up"


def test_live_requests_with_images_were_checked_again_and_agreed(front):
    by_chat(front, RED, in_result=True)
    name = "render_serve_router_rechecks_total"
    wait_until(lambda: metric(front.url, name))
    assert metric(front.url, name) == metric(front.url, name + '{result="agreed"}')


def test_a_router_with_other_settings_sends_images_as_text_and_the_rest_as_ids(front, folder):
    with routed(folder, front.worker, flags=[PATIENT]) as other:
        assert other.rows()[0]["explanation"].startswith("images (probe two-images)")
        other.chat(messages=[user("Hello.")], max_tokens=1)
        other.mode = "text"
        assert colours_in(by_chat(other, BLUE, in_result=False)) == ["blue"]
        assert other.headers["x-render-reason"] == "probe_failed: images"
        with pytest.raises(openai.InternalServerError, match="control tokens"):
            other.chat(messages=[user("<image>", RED)])


def test_with_default_settings_a_picture_is_split_and_rotated_as_we_do(folder):
    with (
        vllm_serve(folder, "--enable-scale-out") as url,
        routed(folder, url, flags=[PATIENT]) as front,
    ):
        assert front.rows()[0]["explanation"] == ""
        strip = picture("blue", (400, 60), "JPEG", orientation=6)
        reply = front.chat(messages=[user(strip, QUESTION)], max_tokens=8)
        assert reply.usage.prompt_tokens > 5 * 64
        assert colours_in(reply.choices[0].message.content) == ["blue"]
        assert not mismatches(front)


def test_without_scale_out_only_images_go_as_text(folder):
    with vllm_serve(folder, *UNSPLIT) as url, routed(folder, url, flags=UNSPLIT) as front:
        (row,) = front.rows()
        assert [name for name, passed in row["features"].items() if not passed] == ["images"]
        assert "--enable-scale-out" in row["explanation"]
        front.chat(messages=[user("What does <image> mean?")], max_tokens=1)
        front.mode = "text"
        assert colours_in(by_chat(front, RED, in_result=False)) == ["red"]
        assert front.headers["x-render-reason"] == "capability: images"


def test_a_decode_worker_pulls_the_blocks_of_a_picture(folder):
    flags = [*UNSPLIT, PATIENT, "--split-min-tokens=32", "--worker-timeout=20000"]
    with (
        vllm_serve_with_nixl(folder, "kv_producer", *SCALE_OUT, *UNSPLIT) as prefill,
        vllm_serve_with_nixl(folder, "kv_consumer", *SCALE_OUT, *UNSPLIT) as decode,
        routed(folder, f"{prefill},role=prefill", f"{decode},role=decode", flags=flags) as front,
    ):
        for name, file in COLOURS.items():
            assert colours_in(by_chat(front, file, in_result=False)) == [name]
        assert metric(front.url, 'render_serve_router_splits_total{outcome="transferred"}') == 2


def test_a_stream_outlives_its_worker_and_a_limit_of_one_image_is_found(
    front, first_server, folder
):
    body = {"messages": [user(RED, "Describe this.")], "extra_body": {"ignore_eos": True}}
    body["max_tokens"] = 80
    expected = front.chat(**body).choices[0].message.content
    with vllm_serve(folder, *SCALE_OUT, *UNSPLIT, "--limit-mm-per-prompt", '{"image": 1}') as url:
        with routed(folder, url, flags=[*UNSPLIT, PATIENT]) as limited:
            assert "At most 1 image" in limited.rows()[0]["explanation"]
            limited.chat(messages=[user("Hello.")], max_tokens=1)
        # With the same limit, the router has no need of two.
        flags = [*UNSPLIT, PATIENT, "--limit-mm-per-prompt=1"]
        with routed(folder, front.worker, url, flags=flags) as both:
            wait_until(lambda: both.rows()[0]["cache"]["blocks"])
            chunks = iter(both.chat(**body, stream=True))
            assert both.headers["x-render-worker"] == front.worker
            first_server.close()
            assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
            assert metric(both.url, "render_serve_router_failovers_total") == 1
