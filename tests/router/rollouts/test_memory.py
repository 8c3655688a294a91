"""A router's routes over a scripted engine, which spells its replies as no tokenizer would."""

import asyncio
import contextlib
import copy
import dataclasses
import datetime
import json
import random
from types import SimpleNamespace

import httpx
import pytest

from render_serve.api import offload
from render_serve.api import service as service_module
from render_serve.api.app import create_app
from render_serve.protocol.engine import TokenDelta
from render_serve.protocol.errors import Unavailable
from render_serve.render import renderer as renderer_module
from render_serve.router.rollouts import transcript
from render_serve.router.rollouts.memory import SampledTokens
from tests.support.agents import APIS, Agent
from tests.support.dialects import (
    CHAT,
    COMPLETIONS,
    FUNCTION,
    GENERATE,
    HI,
    IMAGE,
    MESSAGES,
    RESPONSES,
    RESPONSES_TOOL,
    TOOL,
    agent_renderer,
    says_call,
    sse,
)
from tests.support.fleet import metric
from tests.support.scripted_engine import ScriptedEngine, make_service, serving

MORE = {"role": "user", "content": "And then?"}
CALL = '<tool_call>\n{"name":"count",  "arguments":{"item":"nail","n":1.0}}\n</tool_call>'
THINKS = "<think>\nLet me see.\n</think>\n\n"


def spelled(engine, text):
    """One token for each character."""
    return [token for char in text for token in engine.encode(char)]


def other_renderer():
    return agent_renderer(
        encoder="tokenizers",  # It loads sooner.
        tool_call_parser="mistral",
        exclude_tools_when_tool_choice_none=True,
        trust_request_chat_template=True,
    )


def service_for(renderer, max_bytes=1 << 30):
    engine, rollouts = ScriptedEngine(renderer, chunk=16), []
    recorder = SimpleNamespace(record=rollouts.append)
    service = make_service(renderer, engine, role="router")
    service = dataclasses.replace(service, memory=SampledTokens(max_bytes), recorder=recorder)
    return service, engine, rollouts


class Front:
    def __init__(self, renderer=None, **options):
        self.service, self.engine, self.rollouts = service_for(
            renderer or agent_renderer(), **options
        )
        transport = httpx.ASGITransport(create_app(self.service))
        self.client = httpx.AsyncClient(transport=transport, base_url="http://router")

    async def post(self, path, body, *says, headers=None):
        self.engine.say(*(spelled(self.engine, s) if type(s) is str else s for s in says))
        self.last = await self.client.post(path, json=body, headers=headers)
        assert self.last.status_code == 200, self.last.text
        return sse(self.last.text) if body.get("stream") else self.last.json()

    async def chat(self, messages, says="Fine.", headers=None, **body):
        body = {"messages": messages, "tools": [TOOL], **body}
        return (await self.post(CHAT, body, says, headers=headers))["choices"][0]["message"]

    def sequence(self, at=-1):
        rollout = self.rollouts[at]
        return rollout.request.token_ids.tolist() + list(rollout.output.token_ids)

    def goes_on_from(self, at):
        """Whether the latest prompt is that sequence and more, as its headers say."""
        earlier, prompt = self.sequence(at), self.engine.requests[-1].token_ids.tolist()
        is_start = prompt[: len(earlier)] == earlier
        return is_start and self.last.headers["x-render-kept-tokens"] == str(len(earlier))

    @property
    def outcome(self):
        return self.last.headers["x-render-kept"]

    def rendered_as_usual(self, path=CHAT):
        body = json.loads(self.last.request.content)
        usual = self.engine.renderer.render_request(path, body)[0].token_ids
        is_usual = self.engine.requests[-1].token_ids.tolist() == usual
        return is_usual and self.last.headers["x-render-kept-tokens"] == "0"


@pytest.fixture
async def make_front():
    async with contextlib.AsyncExitStack() as stack:

        def make(*arguments, **options):
            front = Front(*arguments, **options)
            stack.push_async_callback(front.client.aclose)
            return front

        yield make


@pytest.fixture
def front(make_front):
    return make_front()


def result(message, text="7", at=0):
    return {"role": "tool", "tool_call_id": message["tool_calls"][at]["id"], "content": text}


@pytest.fixture(scope="module")
def served():
    service, engine, rollouts = service_for(agent_renderer())
    with serving(service) as url:
        yield url, engine, rollouts


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", APIS)
def test_a_tool_loop_through_an_sdk_is_one_sequence(served, api, stream):
    url, engine, rollouts = served
    rollouts.clear()
    replies = THINKS + "I will count. " + CALL + CALL, CALL, THINKS + "Seven.\n", "Bye."
    engine.say(*(spelled(engine, text) for text in replies))
    with Agent(api, url, [FUNCTION], stream=stream) as agent:
        assert agent.run("How many nails?", lambda *_: "7") == 3
        agent.run("Thanks.", None)
    sequence = []
    for rollout in rollouts:
        prompt = rollout.request.token_ids.tolist()
        assert prompt[: len(sequence)] == sequence
        sequence = prompt + list(rollout.output.token_ids)
    text = engine.renderer.tokenizer.decode(sequence)
    assert len(rollouts) == 4
    assert text.endswith(
        f"{CALL}<|im_end|>\n<|im_start|>tool\n7<|im_end|>\n<|im_start|>assistant\n{THINKS}Seven.\n"
        "<|im_end|>\n<|im_start|>user\nThanks.<|im_end|>\n<|im_start|>assistant\nBye.<|im_end|>"
    )


def with_arguments(arguments):
    return lambda body, said: said["tool_calls"][0]["function"].update(arguments=arguments)


def renumber(body, said):
    said["tool_calls"][0]["id"] = body["messages"][2]["tool_call_id"] = "call_0"


def drop_reasoning(body, said):
    del said["reasoning"], said["reasoning_content"]


def mark_cache(body, said):
    mark = {"cache_control": {"type": "ephemeral"}}
    body["messages"][0]["content"] = [{"type": "text", "text": "Hi", **mark}]
    body["tools"][0] |= mark


REWRITES = {
    "order and spacing": ("kept", with_arguments('{ "n": 1, "item": "n\\u0061il" }')),
    "parsed arguments": ("kept", with_arguments({"n": 1, "item": "nail"})),
    "call IDs": ("kept", renumber),
    "no reasoning": ("kept", drop_reasoning),
    "edges": ("kept", lambda body, said: said.update(content=" Yes.\n\n")),
    "parts": ("kept", lambda b, said: said.update(content=[{"type": "text", "text": "Yes."}])),
    "a client's fields": ("kept", lambda body, said: said.update(name="bot", seen=[1])),
    "cache marks": ("kept", mark_cache),
    "an unshown choice": ("kept", lambda body, said: body.update(tool_choice="none")),
    "text": ("edited", lambda body, said: said.update(content="No.")),
    "arguments": ("edited", with_arguments('{"item": "nail", "n": "1"}')),
    "true for 1": ("edited", with_arguments('{"item": "nail", "n": true}')),
    "reasoning": ("edited", lambda b, said: said.update(reasoning="Oh", reasoning_content="Oh")),
    "question": ("history_changed", lambda body, _: body["messages"][0].update(content="Hi ")),
    "tools": ("history_changed", lambda body, _: body["tools"][0]["function"].update(name="x")),
    "settings": ("history_changed", lambda body, _: body.update(chat_template_kwargs={"a": 1})),
    "tenant": ("unknown", lambda body, said: body.update(cache_salt="other")),
    "truncation": ("truncated", lambda body, said: body.update(truncate_prompt_tokens=4000)),
}


@pytest.mark.parametrize("rewrite", REWRITES)
async def test_a_message_is_known_by_what_it_means(front, rewrite):
    outcome, change = REWRITES[rewrite]
    said = await front.chat(HI, THINKS + "Yes." + CALL)
    body = copy.deepcopy({"messages": [*HI, said, result(said)], "tools": [TOOL]})
    change(body, body["messages"][1])
    before = metric("kept_prompts_total", outcome=outcome)
    await front.post(CHAT, body, "Fine.")
    assert front.outcome == outcome
    assert front.goes_on_from(0) if outcome == "kept" else front.rendered_as_usual()
    assert metric("kept_prompts_total", outcome=outcome) == before + 1


@pytest.mark.parametrize("odd", ["[" * 900 + "]" * 900, '"\\ud83d"', "1e400", "9" * 400], ids=len)
async def test_odd_values_are_answered_as_without_the_memory(front, odd):
    function = {"name": "count", "arguments": {"a": "ODD"}}
    call = {"role": "assistant", "tool_calls": [{"id": "1", "function": function}]}
    texts = call | {"tool_calls": [{"id": "1", "function": function | {"arguments": odd}}]}
    body = {"messages": [*HI, call, texts, MORE | {"x": "ODD"}], "tools": [TOOL | {"x": "ODD"}]}
    data = json.dumps(body).replace('"ODD"', odd)
    transport = httpx.ASGITransport(create_app(make_service(agent_renderer())))
    async with httpx.AsyncClient(transport=transport, base_url="http://plain") as plain:
        usual = await plain.post(CHAT + "/render", content=data)
    assert (await front.client.post(CHAT, content=data)).status_code == usual.status_code < 500


async def test_another_model_never_gets_the_tokens(front):
    front.service.models.append(agent_renderer().served_as("other"))
    await front.chat([*HI, await front.chat(HI), MORE], model="other")
    assert front.outcome == "unknown"
    assert front.rendered_as_usual()


async def test_a_choice_that_the_prompt_shows_is_a_change(make_front):
    front = make_front(other_renderer())
    await front.chat([*HI, await front.chat(HI), MORE], tool_choice="none")
    assert front.outcome == "history_changed"
    assert front.rendered_as_usual()


async def test_an_edit_keeps_the_turns_before_it_and_the_next_turn_goes_on_from_there(front):
    history = list(HI)
    for _ in range(3):
        history += [said := await front.chat(history, CALL), result(said)]
    history[4] = history[4] | {"content": "[cleared]"}
    said = await front.chat(history)
    assert front.outcome == "history_changed"
    assert front.goes_on_from(1)
    await front.chat([*history, said, MORE])
    assert front.outcome == "kept"
    assert front.goes_on_from(3)


async def test_results_count_by_the_call_that_they_answer(front):
    said = await front.chat(HI, says_call(item="a") + says_call(item="b"))
    answer = await front.chat([*HI, said, result(said, "1", 0), result(said, "2", 1)])
    await front.chat([*HI, said, result(said, "1", 1), result(said, "2", 0), answer, MORE])
    assert front.outcome == "history_changed"
    assert front.goes_on_from(0)


async def group(front, *replies, **body):
    body = {"messages": HI, "tools": [TOOL], "n": len(replies), **body}
    choices = (await front.post(CHAT, body, *replies))["choices"]
    front.rollouts.sort(key=lambda rollout: rollout.output.index)
    return [choice["message"] for choice in choices]


async def test_call_ids_tell_a_group_apart_in_every_later_turn(front):
    replies = [f"<think>\n{word}\n</think>{CALL}" for word in "abc"]
    said = await group(front, *replies, include_reasoning=False)
    histories = {}
    for at in (1, 2, 0):
        history = [*HI, said[at], result(said[at])]
        histories[len(front.rollouts) - 1] = [*history, await front.chat(history), MORE]
        assert front.outcome == "kept"
        assert front.goes_on_from(at)
    for at, history in histories.items():
        await front.chat(history)
        assert front.outcome == "kept"
        assert front.goes_on_from(at)


async def test_reasoning_tells_a_group_apart(front):
    said = await group(front, "<think>\na\n</think>Yes.", "Yes.", "<think>\nb\n</think>Yes.")
    for at in (1, 0, 2, 0, 1):
        await front.chat([*HI, said[at], MORE])
        assert front.outcome == ("ambiguous" if at == 1 else "kept")  # It may have lost its own.
        assert front.goes_on_from(at)


@pytest.mark.parametrize("is_shown", [False, True])
async def test_each_of_a_group_that_nothing_tells_apart_is_gone_on_from_once(front, is_shown):
    replies = "<think>\na\n</think>Yes.", "Yes.", "<think>\nb\n</think>Yes."
    said, used = await group(front, *replies, include_reasoning=is_shown), []
    for message in said:
        await front.chat([*HI, {"role": "assistant", "content": message["content"]}, MORE])
        assert front.outcome == "ambiguous"
        used += [at for at in range(3) if front.goes_on_from(at)]
    assert sorted(used) == [0, 1, 2]


async def test_a_group_that_is_rendered_at_once_is_still_shared_out(front, monkeypatch):
    replies = [f"<think>\n{word}\n</think>Yes." for word in "abc"]
    said = await group(front, *replies, include_reasoning=False)
    together, waits = asyncio.Barrier(3), iter(range(3))

    async def as_in_threads(work, is_slow):
        prepared = work()
        if next(waits, None) is not None:
            await together.wait()
        return prepared

    monkeypatch.setattr(service_module, "offload", as_in_threads)
    await asyncio.gather(*(front.chat([*HI, message, MORE]) for message in said))
    size = len(front.sequence(0))
    starts = [request.token_ids[:size].tolist() for request in front.engine.requests[3:]]
    assert sorted(starts) == sorted(map(front.sequence, range(3)))


async def test_a_request_that_fails_uses_up_none_of_a_group(front):
    replies = [f"<think>\n{word}\n</think>Yes." for word in "ab"]
    said = await group(front, *replies, include_reasoning=False)
    body = {"messages": [*HI, said[0], MORE], "tools": [TOOL]}
    front.engine.say(Unavailable("busy"))
    assert (await front.client.post(CHAT, json=body)).status_code == 503
    for _ in said:
        await front.post(CHAT, body, "Ok.")
    failed, retried, other = (request.token_ids.tolist() for request in front.engine.requests[2:])
    assert failed == retried != other


@pytest.mark.parametrize(
    "other", [{"name": "bob"}, {"tool_plan": "Count."}, {"content": "A\n"}, {"reasoning": "Hint"}]
)
async def test_a_message_that_the_client_wrote_must_come_back_as_it_was(front, other):
    example = {"role": "assistant", "content": "A"}
    said = await front.chat([*HI, example | other, MORE])
    await front.chat([*HI, example | other, MORE, said, MORE])
    assert front.goes_on_from(0)
    await front.chat([*HI, example, MORE, said, MORE])
    assert front.outcome == "history_changed"
    assert front.rendered_as_usual()


@pytest.mark.parametrize(
    "ending", [{"continue_final_message": True}, {"add_generation_prompt": False}]
)
async def test_text_that_was_sampled_outside_an_assistants_turn_is_no_reply(front, ending):
    before = metric("kept_replies_total", outcome="no_turn")
    await front.chat([*HI, await front.chat(HI, **ending), MORE])
    assert front.rendered_as_usual()
    assert metric("kept_replies_total", outcome="no_turn") == before + 1


async def test_a_template_that_shows_no_reply_gets_the_usual_prompt(make_front):
    only_last = "{{ messages[-1].content }}{% if add_generation_prompt %} Answer:{% endif %}"
    front, fields = make_front(other_renderer()), {"tools": None, "chat_template": only_last}
    await front.chat([*HI, await front.chat(HI, **fields), MORE], **fields)
    assert front.outcome == "refused"
    assert front.rendered_as_usual()


async def test_another_routers_reply_never_gets_a_siblings_tokens(make_front):
    one, other = make_front(), make_front()
    said = await one.chat(HI, THINKS + CALL, include_reasoning=False)
    await other.chat(HI, CALL)
    history = [*HI, said, result(said)]
    history += [await other.chat(history), MORE]
    assert other.outcome == "unknown"
    assert other.rendered_as_usual()
    await other.chat(history)
    assert other.outcome == "kept"
    assert other.goes_on_from(1)
    await one.chat(history)
    assert one.outcome == "unknown"
    assert one.goes_on_from(0)


async def test_call_ids_that_the_model_wrote_must_come_back(make_front):
    front = make_front(other_renderer())
    said = await front.chat(HI, '[TOOL_CALLS]count[CALL_ID]abcDEF123[ARGS]{"item": "a"}')
    assert said["tool_calls"][0]["id"] == "abcDEF123"
    await front.chat([*HI, said, result(said)])
    assert front.goes_on_from(0)
    said["tool_calls"][0]["id"] = "other"
    await front.chat([*HI, said, result(said)])
    assert front.outcome == "edited"


@pytest.mark.parametrize("ending", ["", "</a>"])
async def test_a_reply_that_a_stop_string_ended_is_kept_with_it(front, ending):
    said = await front.chat(HI, "<a>5</a> and on", stop=["</a>"])
    await front.chat([*HI, said | {"content": said["content"] + ending}, MORE])
    assert front.goes_on_from(0)
    text = front.engine.renderer.tokenizer.decode(front.sequence())
    assert "<a>5</a><|im_end|>\n<|im_start|>user\nAnd then?" in text


async def test_a_reply_that_a_limit_cut_can_be_answered_or_continued(front):
    said = await front.chat(HI, "One two", max_tokens=5)
    await front.chat([*HI, said, MORE])
    assert front.goes_on_from(0)
    rest = await front.chat([*HI, said], "wo.", continue_final_message=True)
    assert front.engine.requests[-1].token_ids.tolist() == front.sequence(0)
    for form in ([said, rest], [said | {"content": "One two."}]):
        await front.chat([*HI, *form, MORE])
        assert front.goes_on_from(2)


async def test_a_prefill_is_never_taken_for_a_reply_that_had_ended(front):
    said = await front.chat(HI, "Well")
    await front.chat([*HI, said], ", yes.", continue_final_message=True)
    assert front.outcome == "first_turn"
    assert front.rendered_as_usual()
    await front.chat([*HI, said | {"content": "Well, yes."}, MORE])
    assert front.goes_on_from(1)


async def test_tokens_that_hold_a_hidden_second_call_are_not_kept(front):
    before = metric("kept_replies_total", outcome="hidden_call")
    said = await front.chat(HI, CALL + CALL, parallel_tool_calls=False)
    await front.chat([*HI, said, result(said)])
    assert front.rendered_as_usual()
    assert metric("kept_replies_total", outcome="hidden_call") == before + 1


async def test_a_malformed_call_is_known_as_the_text_that_it_came_back_as(front):
    broken = '<tool_call>\n{"name": "count", "arguments": {"item": "a'
    body = {"messages": HI, "tools": [{"name": "count", "input_schema": {}}]}
    reply = await front.post(MESSAGES, body | {"max_tokens": len(broken)}, broken + '"}}')
    assert reply["content"][0]["text"].startswith("count(")
    body["messages"] = [*HI, {"role": "assistant", "content": reply["content"]}, MORE]
    await front.post(MESSAGES, body, "Oh.")
    assert front.goes_on_from(0)


async def test_custom_tools_and_namespaces_are_known_as_responses_reshapes_them(front):
    space = {"type": "namespace", "name": "shop", "description": "", "tools": [RESPONSES_TOOL]}
    body = {"input": HI, "tools": [{"type": "custom", "name": "patch"}, space]}
    calls = says_call("patch", text="x") + "\nSo\n" + says_call("shop__count", item="a")
    output = (await front.post(RESPONSES, body, "First\n" + calls))["output"]
    assert "custom_tool_call" in [item["type"] for item in output]
    assert output[-1]["namespace"] == "shop"
    results = [
        {"type": item["type"] + "_output", "call_id": item["call_id"], "output": "1"}
        for item in output
        if "call_id" in item
    ]
    await front.post(RESPONSES, body | {"input": [*HI, *output, *results]}, "Done.")
    assert front.goes_on_from(0)


@pytest.mark.parametrize("truncation", ["disabled", "auto"])
async def test_kept_tokens_that_overflow_give_way_to_the_usual_prompt(make_front, truncation):
    front = make_front(agent_renderer().with_context(300))
    body = {"input": HI, "truncation": truncation}
    output = (await front.post(RESPONSES, body, "Hello " * 45))["output"]
    body["input"] = [*HI, *output, {"role": "user", "content": "word " * 40}]
    await front.post(RESPONSES, body, "Ok.")
    assert front.outcome == "too_long"
    assert front.rendered_as_usual(RESPONSES)


async def test_kept_tokens_leave_room_for_min_tokens(make_front):
    front = make_front(agent_renderer().with_context(300))
    said = await front.chat(HI, "Hello " * 40, tools=None)
    await front.chat([*HI, said, MORE], tools=None, min_tokens=100)
    assert front.outcome == "too_long"


async def test_a_trimmed_prompt_is_not_kept(make_front):
    front = make_front(agent_renderer().with_context(300))
    history = [{"role": "user", "content": "word " * 290}, {"role": "assistant", "content": "A"}]
    await front.post(RESPONSES, {"input": [*history, MORE], "truncation": "auto"}, "Ok.")
    assert front.service.memory.describe()["turns"] == 0


async def test_an_image_that_got_a_placeholder_breaks_no_sequence(make_front):
    front, history = make_front(other_renderer()), [{"role": "user", "content": [IMAGE]}]
    await front.chat([*history, await front.chat(history), MORE])
    assert front.goes_on_from(0)


async def test_midnight_breaks_no_sequence_but_a_stated_date_does(front, monkeypatch):
    said = await front.chat(HI)
    tomorrow = renderer_module.utc_today() + datetime.timedelta(1)
    monkeypatch.setattr(front.service.models[0].renderer, "_today", lambda: tomorrow)
    await front.chat([*HI, said, MORE])
    assert front.goes_on_from(0)
    await front.chat([*HI, said, MORE], headers={"x-render-date": "2020-01-01"})
    assert front.outcome == "history_changed"


async def test_render_and_count_routes_agree_with_generation(front):
    body = {"messages": [*HI, await front.chat(HI, tools=None), MORE]}
    rendered = await front.post(CHAT + "/render", body | {"return_prompt_text": True})
    inspected = await front.post("/inspect" + CHAT, body)
    tokens = await front.post("/tokenize", body)
    count = await front.post(MESSAGES + "/count_tokens", body)
    await front.post(CHAT, body, "Ok.")
    sent = front.engine.requests[-1].token_ids.tolist()
    assert front.goes_on_from(0)
    assert rendered["token_ids"] == tokens["tokens"] == sent
    assert count["input_tokens"] == len(sent)
    text = front.engine.renderer.tokenizer.decode(sent)
    assert rendered["prompt_text"] == inspected["text"] == text


async def test_freeing_the_cache_names_the_kept_tokens(front):
    history = [*HI, await front.chat(HI), MORE]
    await front.chat(history)
    body = {"messages": history, "messages_to_retain": history[:2], "tools": [TOOL]}
    assert (await front.client.post("/_resource_governor/truncate", json=body)).status_code == 200
    ((ids, keep, _),) = front.engine.truncations
    assert ids == front.engine.requests[-1].token_ids.tolist()
    assert len(front.sequence(0)) <= keep < len(ids)


async def test_a_mask_marks_the_kept_tokens_that_were_sampled(front):
    body = {"messages": [*HI, await front.chat(HI, THINKS + "Yes.", tools=None), MORE]}
    reply = await front.post(CHAT + "/render", body | {"return_assistant_tokens_mask": True})
    pairs = zip(reply["token_ids"], reply["assistant_tokens_mask"], strict=True)
    assert [token for token, marked in pairs if marked] == front.rollouts[0].output.token_ids


async def test_the_callers_own_prefix_wins(front):
    said = await front.chat(HI, "Hello there")
    own = front.engine.requests[0].token_ids.tolist() + front.engine.encode("Hello there<|im_end|>")
    await front.chat([*HI, said, MORE], prefix_token_ids=own)
    assert front.engine.requests[-1].token_ids.tolist()[: len(own)] == own
    assert "x-render-kept" not in front.last.headers


@pytest.mark.parametrize("stream", [False, True])
async def test_every_finished_sequence_of_every_route_is_announced(front, stream):
    ids, eos = [50, 51, 52], front.engine.eos
    sampling = {"n": 2, "logprobs": 1}
    for path, body in (
        (COMPLETIONS, {"prompt": "A", **sampling}),
        (GENERATE, {"token_ids": [5], "sampling_params": sampling}),
    ):
        front.rollouts.clear()
        await front.post(path, body | {"stream": stream}, ids, ids)
        assert sorted(rollout.output.index for rollout in front.rollouts) == [0, 1]
        for rollout in front.rollouts:
            assert rollout.output.token_ids == [*ids, eos]
            assert [each.chosen.token_id for each in rollout.output.logprobs] == [*ids, eos]
    front.rollouts.clear()
    await front.post(GENERATE, {"token_ids": [5], "stream": stream}, [7, TokenDelta([], "abort")])
    assert not front.rollouts


async def test_a_long_conversation_costs_only_its_new_messages(front, monkeypatch):
    """And gives the IDs that a router gives which hashes every request anew."""
    rng, history, sizes, hashed = random.Random(0), [], [], []
    meaning = transcript._meaning
    for limit in ("INLINE_SECONDS", "_QUICK_SECONDS"):  # Work that outlasts one is done twice.
        monkeypatch.setattr(offload, limit, 1e6)
    monkeypatch.setattr(transcript, "_meaning", lambda m: hashed.append(m) or meaning(m))
    forgetful = copy.copy(agent_renderer())
    forgetful.beginnings = None
    plain = dataclasses.replace(make_service(forgetful), memory=front.service.memory)
    transport = httpx.ASGITransport(create_app(plain))
    async with httpx.AsyncClient(transport=transport, base_url="http://plain") as reference:
        for turn in range(30):
            words = " ".join(str(rng.randrange(100)) for _ in range(50))
            history.append({"role": "user", "content": words + " " * 1000})
            body = {"messages": history, "tools": [TOOL]}
            expected = (await reference.post(CHAT + "/render", json=body)).json()["token_ids"]
            hashed.clear()
            history.append(await front.chat(history, f"Seen {turn}."))
            assert front.engine.requests[-1].token_ids.tolist() == expected
            assert turn == 0 or front.goes_on_from(turn - 1)
            sizes.append(front.service.memory.tree.bytes)
    assert len(hashed) <= 4
    assert sizes[29] - sizes[19] < 1.1 * (sizes[11] - sizes[1])


async def test_the_conversation_that_rested_longest_is_forgotten(make_front):
    front, histories = make_front(max_bytes=20_000), []
    for number in range(8):
        history = [{"role": "user", "content": f"Question {number}"}]
        histories.append([*history, await front.chat(history, f"Answer {number}"), MORE])
        assert front.service.memory.tree.bytes <= 20_000
    await front.chat(histories[-1])
    assert front.goes_on_from(7)
    await front.chat(histories[0])
    assert front.outcome == "unknown"
    assert front.rendered_as_usual()
