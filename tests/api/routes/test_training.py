"""`prefix_token_ids`, `return_assistant_tokens_mask` and `return_token_ids` in every API."""

import itertools
import random

import numpy as np
import pytest

from render_serve import RenderError
from render_serve.dialects.fields import id_array, id_list
from tests.support.chats import say
from tests.support.dialects import (
    CHAT,
    COMPLETIONS,
    GENERATE,
    HI,
    MESSAGES,
    RESPONSES,
    SIMPLE,
    agent_renderer,
    codes,
    sse,
)

APIS = [CHAT, RESPONSES, MESSAGES]
MASK = {"return_assistant_tokens_mask": True}
ANSWERED = [*HI, say("assistant", "Hello there!")]
TALK = [*ANSWERED, say("user", "Bye")]
OPENER = "<|im_start|>assistant\n"


def body(path, messages, **more):
    return {"input" if path == RESPONSES else "messages": messages, **more}


def text(ids):
    return agent_renderer().tokenizer.decode(list(ids))


def learnt(ids, mask):
    assert {type(bit) for bit in mask} == {int}
    assert len(mask) == len(ids)
    return text(itertools.compress(ids, mask))


@pytest.fixture
def prefix(engine):
    """The first turn, with a reply in tokens that no encoder would choose."""
    reply = [token for char in "Hello there!" for token in engine.encode(char)]
    return [*agent_renderer().render({"messages": HI}).token_ids, *reply, engine.eos]


@pytest.mark.parametrize("path", APIS)
def test_every_route_starts_with_the_prefix(post, engine, prefix, path):
    request = body(path, TALK, prefix_token_ids=prefix)
    expected = prefix + engine.encode(f"\n<|im_start|>user\nBye<|im_end|>\n{OPENER}")
    reply = post(f"{path}/render", request)
    assert (reply["token_ids"], reply["render_info"]["kept_tokens"]) == (expected, len(prefix))
    post(path, request)
    assert engine.requests[0].token_ids.tolist() == expected
    if path == CHAT:
        assert post("/tokenize", request)["tokens"] == expected
    if path == MESSAGES:
        assert post(f"{path}/count_tokens", request)["input_tokens"] == len(expected)


@pytest.mark.parametrize("form", [list, tuple, np.array, np.uint32, lambda ids: [*np.array(ids)]])
@pytest.mark.parametrize("question", ["Bye", "half an emoji: \ud83d"])
def test_the_library_takes_what_trainers_hold(prefix, form, question):
    request = {"messages": [*ANSWERED, say("user", question)], "prefix_token_ids": form(prefix)}
    assert agent_renderer().render(request).token_ids[: len(prefix)] == prefix


def test_an_empty_prefix_is_none():
    for path, request in SIMPLE.items():
        empty = request | {"prefix_token_ids": [], "return_assistant_tokens_mask": False}
        assert agent_renderer().render_request(path, empty)[0].kept_tokens == 0


@pytest.mark.parametrize("path", [*(f"{path}/render" for path in APIS), *APIS, "/tokenize"])
def test_a_bad_id_is_named(post, path):
    for value, at in [("12", ""), ([5, True], "[1]"), ([5, 6, -1], "[2]"), ([[5]], "[0]")]:
        request = body(path.removesuffix("/render"), TALK, prefix_token_ids=value)
        assert post(path, request, 400)["error"]["message"].startswith(f"prefix_token_ids{at} ")


def test_the_quick_reading_of_ids_equals_the_plain_one():
    def outcome(read, value):
        try:
            return list(read(value, "ids"))
        except RenderError as error:
            return error.message

    rng = random.Random(0)
    odd = [True, False, None, -1, 2**31, 2**32, 2**70, 1.0, 1.5, float("nan"), "1", [1], {}]
    for _ in range(500):
        value = rng.choices([0, 1, 7, 2**31 - 1], k=rng.randrange(6))
        value += rng.sample(odd, rng.randrange(3))
        rng.shuffle(value)
        assert outcome(id_array, value) == outcome(id_list, value)


@pytest.mark.parametrize("field", [{"prefix_token_ids": [5]}, MASK])
@pytest.mark.parametrize(
    ("path", "request_"),
    [
        (COMPLETIONS, {"prompt": "a"}),
        (f"{COMPLETIONS}/render", {"prompt": "a"}),
        ("/tokenize", {"prompt": "a"}),
        (GENERATE, {"token_ids": [5]}),
        ("/_resource_governor/truncate", {"messages": TALK}),
    ],
)
def test_routes_that_cannot_honour_them_refuse_by_name(post, path, request_, field):
    assert [post(path, request_ | field, 400)["error"]["param"]] == [*field]


@pytest.mark.parametrize("match", [None, "vllm"])
def test_nothing_is_trimmed_under_the_callers_prefix(prefix, match):
    renderer = agent_renderer(**({"match": match} if match else {})).with_context(len(prefix))
    request = {"input": TALK, "truncation": "auto"}
    assert renderer.with_context(20).render_request(RESPONSES, request)[0].warnings
    with pytest.raises(RenderError, match="maximum context length"):
        renderer.render_request(RESPONSES, request | {"prefix_token_ids": prefix})


@pytest.mark.parametrize("path", APIS)
def test_a_last_answer_is_finished_and_opens_no_turn_unless_asked(post, path):
    def render(**more):
        reply = post(f"{path}/render", body(path, ANSWERED, **MASK, **more))
        (library,) = agent_renderer().render_request(path, body(path, ANSWERED, **MASK, **more))
        assert library.assistant_tokens_mask == reply["assistant_tokens_mask"]
        ids = reply["token_ids"]
        return text(ids).rpartition("!")[2], learnt(ids, reply["assistant_tokens_mask"])

    whole = "Hello there!<|im_end|>"
    assert render() == ("<|im_end|>\n", whole)
    opened = (f"<|im_end|>\n{OPENER}", whole)
    assert render(add_generation_prompt=True) == opened
    assert render(continue_final_message=True) == ("", "Hello there!")
    if path != MESSAGES:  # Where a last answer goes on unless the body itself objects.
        assert render(chat_template_kwargs={"add_generation_prompt": True}) == opened


def test_an_answer_that_a_limit_cut_gets_no_end_token(post):
    cut = [*HI, ANSWERED[1] | {"status": "incomplete"}]
    assert text(post(f"{RESPONSES}/render", {"input": cut, **MASK})["token_ids"]).endswith("!")


def test_spans_have_the_paths_of_the_callers_body(post):
    def spans(path, request, ids="token_ids"):
        reply = post(path, request | MASK)
        found = reply["message_spans"]
        return [(s["path"], s["role"], text(reply[ids][s["start"] : s["end"]])) for s in found]

    said = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello there!<|im_end|>")]

    def at(*paths):
        return [(path, *each) for path, each in zip(paths, said, strict=True)]

    chat = {"messages": [say(*said[0]), *ANSWERED]}
    expected = at("messages[0]", "messages[1]", "messages[2]")
    assert spans(f"{CHAT}/render", chat) == spans("/tokenize", chat, "tokens") == expected
    request = {"instructions": "Be brief.", "input": ANSWERED}
    assert spans(f"{RESPONSES}/render", request) == at("instructions", "input[0]", "input[1]")
    request = {"system": "Be brief.", "messages": ANSWERED}
    assert spans(f"{MESSAGES}/render", request) == at("system", "messages[0]", "messages[1]")
    (library,) = agent_renderer().render_request(MESSAGES, request | MASK)
    assert [span.path for span in library.message_spans] == ["system", "messages[0]", "messages[1]"]


def test_a_render_reply_with_both_posts_unchanged(post, engine, prefix):
    reply = post(f"{CHAT}/render", {"messages": TALK, "prefix_token_ids": prefix, **MASK})
    assert learnt(reply["token_ids"], reply["assistant_tokens_mask"]) == "Hello there!<|im_end|>"
    assert codes(post(GENERATE, reply)) == []
    assert engine.requests[0].token_ids.tolist() == reply["token_ids"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", APIS)
def test_a_route_that_generates_gives_the_prompts_mask_and_changes_no_token(
    client, engine, path, stream
):
    request = body(path, [*TALK, say("assistant", "Good")], stream=stream)
    client.post(path, json=request)
    response = client.post(path, json=request | MASK)
    reply = sse(response.text)[0] if stream else response.json()
    reply = reply.get("response") or reply.get("message") or reply
    plain, masked = (each.token_ids.tolist() for each in engine.requests)
    assert reply["prompt_token_ids"] == plain == masked
    assert learnt(plain, reply["assistant_tokens_mask"]).startswith("Hello there!<|im_end|>Good")
    assert len(reply["message_spans"]) == 4


def test_derender_sees_the_prompt_that_the_prefix_made(post, engine, prefix):
    request = {"messages": TALK, "prefix_token_ids": prefix, "return_token_ids": True, **MASK}
    rendered = post(f"{CHAT}/render", request)
    generated = {"choices": [{"token_ids": engine.encode("<think>Hm.</think>Bye.")}]}
    reply = post(f"{CHAT}/derender", {"chat_request": request, "generate_response": generated})
    assert reply["prompt_token_ids"] == rendered["token_ids"]
    assert reply["choices"][0]["message"]["content"] == "Bye."


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_ids_come_only_on_request(client, path):
    for stream in (False, True):
        assert "token_ids" not in client.post(path, json=SIMPLE[path] | {"stream": stream}).text


@pytest.mark.parametrize("stream", [False, True])
def test_an_empty_response_keeps_its_turn(client, post, engine, stream):
    engine.say("")
    response = client.post(
        RESPONSES, json={"input": HI, "stream": stream, "return_token_ids": True}
    )
    reply = sse(response.text)[-1]["response"] if stream else response.json()
    assert reply["token_ids"] == [engine.eos]
    ids = reply["prompt_token_ids"] + reply["token_ids"]
    again = {"input": [*HI, *reply["output"], say("user", "Bye")], "prefix_token_ids": ids}
    new = text(post(f"{RESPONSES}/render", again)["token_ids"][len(ids) :])
    assert new == f"\n<|im_start|>user\nBye<|im_end|>\n{OPENER}"
