"""The header, for chats that go through the pipeline to a worker that only accepts them."""

import copy
import datetime
import gc
import itertools
import json
import random
import tracemalloc
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from render_serve import Renderer
from render_serve.api.bodies import parse_received
from render_serve.api.server_options import ServerOptions
from render_serve.dialects.registry import find_dialect
from render_serve.pipeline.prepare import PrepareOptions, prepare, recall_for
from render_serve.pipeline.sequences import generation_for
from render_serve.router.breaks import watch
from render_serve.router.breaks.prints import BLOCK
from render_serve.router.kv.predictions import PromptKeys
from tests.support.chat_templates import TEMPLATES
from tests.support.chats import answer, call, calling, load, parts, say, tool, write_model
from tests.support.data import SMOL, model_folder, shared
from tests.support.pictures import SMOLVLM, image_part, picture
from tests.support.rollouts import OPENING, SCRIPT, TOOLS

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
RULES = "Answer in plain words, and say so when you do not know. " * 3
# As Qwen3's: reasoning is shown only after the user's last question.
FORGETTING = """{% set ns = namespace(last=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set ns.last = loop.index0 %}{% endif %}
{%- endfor %}{{ tools | tojson if tools }}
{%- for m in messages %}<|open|>{{ m.role }}
{% if m.reasoning_content and loop.index0 > ns.last %}<think>{{ m.reasoning_content }}</think>
{%- endif %}{{ m.content or '' }}{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor -%}
<|close|>{% endfor %}{% if add_generation_prompt %}<|open|>assistant
{% endif %}"""


class Front:
    def __init__(self, renderer):
        self.model, self.now = renderer.served_as("m"), 0.0
        self.breaks = watch.BreakWatch([], None, lambda: self.now)

    async def send(self, messages, path=CHAT, *, reply=None, date=None, seconds=1, **fields):
        """The header's place and cause. `lost` is left in `self.lost`."""
        self.now += seconds
        raw = json.dumps({"input" if path == RESPONSES else "messages": messages, **fields})
        body = await parse_received(raw.encode(), ServerOptions(), recall_for(self.model, path))
        prepared = prepare(
            self.model, path, body, PrepareOptions("generate", date=date, outlines=True)
        )
        prepared.keep()
        request = generation_for(find_dialect(path), prepared, {}).sequences[0][0]
        self.ids = request.token_ids.tolist()
        keys = PromptKeys(request.token_ids, None)
        watched = await self.breaks.watch(request, SimpleNamespace(keys=keys, worker=Worker))
        if reply is not None:
            ids = self.model.renderer.encoder.encode(reply).ids.tolist()
            watched.answered(ids, self.model.replies.token_bytes)
        if not watched.headers:
            return None
        place, lost, cause = watched.headers["x-render-cache-break"].split("; ")
        self.lost = int(lost.removeprefix("lost="))
        return place, cause.removeprefix("cause=")


class Worker:
    url = "http://worker"


@pytest.fixture
def front(smol):
    return Front(smol)


@pytest.fixture(scope="module")
def bytewise(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


def chat(turns, system=RULES, topic="w"):
    messages = [say("system", system)] if system else []
    for turn in range(turns):
        if turn:
            messages.append(say("assistant", f"There are {turn} of {topic}, all on the top shelf."))
        messages.append(say("user", f"How many of {topic} does store {turn} have in stock today?"))
    return messages


def edited(messages, at, text="Now: "):
    return [
        *messages[:at],
        {**messages[at], "content": text + messages[at]["content"]},
        *messages[at + 1 :],
    ]


def first_difference(one, other):
    return next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), None)


async def test_a_conversation_that_only_grows_has_no_header(front):
    assert [await front.send(chat(turns), tools=TOOLS) for turns in range(1, 6)] == [None] * 5


@pytest.mark.parametrize("clock", ["It is 12:0{}. " + RULES, RULES + "It is 12:0{}.", "{}"])
async def test_a_clock_is_named_on_every_later_turn(front, clock):
    assert await front.send(chat(1, clock.format(1))) is None
    for turns in range(2, 6):
        earlier = front.ids
        assert await front.send(chat(turns, clock.format(turns))) == ("messages[0]", "client")
        exact = len(earlier) - first_difference(earlier, front.ids)
        assert exact <= front.lost < exact + BLOCK


@pytest.mark.parametrize("system", [RULES, None])
async def test_whichever_message_changes_is_named(smol, system):
    for at in range(len(chat(4, system))):
        for change in (edited, longer):
            front = Front(smol)
            await front.send(chat(4, system))
            assert await front.send(change(chat(5, system), at)) == (f"messages[{at}]", "client")


def longer(messages, at):
    return [
        *messages[:at],
        say(messages[at]["role"], messages[at]["content"] + " So."),
        *messages[at + 1 :],
    ]


async def test_a_changed_first_question_is_known_by_the_reply(front):
    for reply in ("There are nine, on the top shelf.", "Nine é倉 of them. " * 60):
        await front.send([say("user", "At 12:00: how many?")], reply=reply + "\n")
        later = [say("user", "At 12:01: how many?"), say("assistant", reply), say("user", "Why?")]
        assert await front.send(later) == ("messages[0]", "client")


async def test_text_that_only_the_newest_question_has_is_named_after_a_greeting(front):
    await front.send([say("system", RULES), say("assistant", "Welcome!"), say("user", "Hi")])
    for topic in ("nails", "bolts"):
        system, *rest = chat(4, topic=topic)
        messages = [system, say("assistant", "Welcome!"), *rest]
        for at in (2, 4, 6):
            asked = edited(messages[: at + 1], at, "From the manual: see the shelves. ")
            found = await front.send(asked, reply=messages[at + 1]["content"])
            assert found == (None if at == 2 else (f"messages[{at - 2}]", "client"))


@pytest.mark.parametrize("question", ["Name colour {}.", "Name a colour."])
async def test_a_reply_that_repeats_the_first_is_compared_with_its_own_turn(front, question):
    messages, reply = [], "Red is a colour that I like."
    for turn in range(4):
        earlier = front.ids if turn else ()
        messages += [say("assistant", reply)] * bool(turn) + [say("user", question.format(turn))]
        await front.send([say("system", f"{turn}"), *messages], reply=reply)
        assert not turn or front.lost == len(earlier)


async def test_of_those_that_asked_the_same_the_one_that_got_the_reply_is_taken(front):
    for name in ("Ann", "Bob"):
        opening = [say("system", f"You help {name}."), say("user", "Hi")]
        await front.send(opening, tools=TOOLS, reply=f"Hello, {name}, what shall we do?")
    later = [say("system", "You help Ann."), opening[1]]
    later += say("assistant", "Hello, Ann, what shall we do?"), say("user", "Count")
    assert await front.send(later, tools=TOOLS[::-1]) == ("tools[0]", "client")


async def test_a_clock_in_every_question_is_named(front):
    for turns in range(2, 6):
        messages = chat(turns)
        for at in range(1, len(messages), 2):
            messages = edited(messages, at, f"{len(messages) - at} minutes ago: ")
        assert await front.send(messages) == (None if turns == 2 else ("messages[1]", "client"))


async def test_a_cleared_result_is_named_though_agents_number_their_calls_alike(front):
    def agent(name, steps):
        messages = [say("user", f"Count the {name}.")]
        for step in range(steps):
            result = f"{step} {name} are left." if step == steps - 1 else "Cleared."
            messages += calling(call(f'{{"{name}": 1}}', f"c{step}")), answer(result, f"c{step}")
        return messages

    found = [await front.send(agent(name, n), tools=TOOLS) for n in (1, 2) for name in "ab"]
    assert found == [None, None, ("messages[2]", "client"), ("messages[2]", "client")]


async def test_a_short_reply_may_be_anyones(front):
    await front.send([say("user", "Is it raining?")], reply="Yes.")
    other = [say("user", "Is it late?"), say("assistant", "Yes."), say("user", "Why?")]
    assert await front.send(other) is None


async def test_tools_in_another_order_are_named(front):
    tools = [tool(f"tool{n}") for n in range(6)]
    await front.send(chat(1), tools=tools)
    swapped = [*tools[:3], tools[4], tools[3], tools[5]]
    assert await front.send(chat(2), tools=swapped) == ("tools[3]", "client")
    assert await front.send(chat(3), tools=tools) == ("tools[3]", "client")
    assert await front.send(chat(4), tools=tools) is None
    assert await front.send(chat(5), tools=tools[:5]) == ("tools[5]", "client")
    assert await front.send(chat(6), tools=tools) == ("tools[5]", "client")


async def test_keys_of_a_tool_in_another_order_are_named(bytewise):
    front, turned = Front(load(bytewise, TEMPLATES["able"])), copy.deepcopy(TOOLS)
    turned[1]["function"] = dict(reversed(turned[1]["function"].items()))
    await front.send(chat(1), tools=TOOLS)
    assert await front.send(chat(2), tools=turned) == ("tools[1]", "client")


async def test_of_several_changes_the_first_in_the_prompt_is_named(bytewise):
    front = Front(load(bytewise, TEMPLATES["able"]))  # It writes the tools first.
    await front.send(chat(2), tools=TOOLS)
    assert await front.send(edited(chat(3), 0), tools=TOOLS[::-1]) == ("tools[0]", "client")


async def test_a_setting_is_named(bytewise):
    front = Front(load(bytewise, TEMPLATES["able"]))
    await front.send(chat(1), reasoning_effort="low")
    assert await front.send(chat(2), reasoning_effort="high") == ("reasoning_effort", "client")


async def test_a_new_day_in_the_template_is_named(bytewise):
    front = Front(load(bytewise, "{{ strftime_now('%d') }}" + TEMPLATES["plain"], date=None))
    await front.send(chat(1), date=datetime.date(2031, 1, 1))
    assert await front.send(chat(2), date=datetime.date(2031, 1, 2)) == ("date", "template")


async def test_history_that_slides_or_is_summarised_is_named(front):
    await front.send(chat(5))
    assert await front.send([chat(6)[0], *chat(6)[3:]]) == ("messages[1]", "client")
    summary = [chat(7)[0], say("user", "So far: five stores."), *chat(7)[-4:]]
    assert await front.send(summary) == ("messages[1]", "client")
    assert front.lost < len(front.ids)


async def test_a_reminder_that_moves_to_the_end_is_named(front):
    reminder = say("user", "Remember to keep your list of tasks up to date.")
    await front.send([*chat(2), reminder])
    assert await front.send([*chat(3), reminder]) == ("messages[4]", "client")


LOOP = [
    *chat(1),
    calling(call("{}", "c1"), reasoning="I had better look that up before I answer."),
    answer("There are nine in the first store.", "c1"),
    calling(call('{"store": 2}', "c2"), reasoning="And now the second of the stores."),
    answer("There are three in the second store.", "c2"),
]
NEXT = [say("assistant", "Twelve."), say("user", "Why?")]


async def test_a_template_that_rewrites_history_is_named(bytewise):
    front = Front(load(bytewise, FORGETTING))
    assert [await front.send(LOOP[:count]) for count in (2, 4, 6)] == [None] * 3
    assert await front.send([*LOOP, *NEXT]) == ("messages[2]", "template")


@pytest.mark.parametrize(
    ("later", "fields"),
    [
        (edited(LOOP, 5), {}),
        ([{**LOOP[0], "name": "unshown"}, *LOOP[1:]], {}),
        ([*LOOP[:2], {**LOOP[2], "cache_control": {"type": "ephemeral"}}, *LOOP[3:]], {}),
        ([LOOP[0], say("user", parts(LOOP[1]["content"])), *LOOP[2:]], {}),
        (LOOP, {"chat_template_kwargs": {"unread": 1}}),
    ],
)
async def test_the_client_is_not_blamed_for_a_change_that_is_later_or_unseen(
    bytewise, later, fields
):
    front = Front(load(bytewise, FORGETTING))
    await front.send(LOOP)
    assert await front.send([*later, *NEXT], **fields) == ("messages[2]", "template")


async def test_a_client_that_drops_reasoning_or_rewrites_a_call_is_named(bytewise):
    for message in ({**LOOP[4], "reasoning": None}, {**LOOP[4], "tool_calls": [call("{}", "c2")]}):
        front = Front(load(bytewise, TEMPLATES["able"]))
        await front.send(LOOP)
        assert await front.send([*LOOP[:4], message, LOOP[5], *NEXT]) == ("messages[4]", "client")


@pytest.fixture
def renders(monkeypatch):
    """How many second renders were asked for. On a slow machine one may start twice."""
    spy = AsyncMock(wraps=watch.offload)
    monkeypatch.setattr(watch, "offload", spy)
    return lambda: spy.await_count


async def test_a_header_that_history_writes_otherwise_takes_no_second_render(bytewise, renders):
    front = Front(load(bytewise, TEMPLATES["hoisting"]))
    await front.send(chat(2))
    assert await front.send(chat(3)) == ("messages[4]", "template")
    assert (front.lost <= 8, renders()) == (True, 0)


async def test_a_message_that_is_put_before_the_reply_is_the_clients(bytewise):
    front = Front(load(bytewise, "{% for m in messages %}{{ m.role[0] + m.content }}{% endfor %}a"))
    await front.send(chat(2))
    assert await front.send([*chat(2), say("user", "Well?"), *NEXT]) == ("messages[4]", "client")


async def test_a_long_second_render_is_made_only_while_the_worker_has_much_to_do(front, renders):
    front.model = Renderer.from_pretrained(model_folder(SMOL), max_model_len=99_999).served_as("m")
    await front.send(chat(1000))
    assert await front.send(edited(chat(1001), 1998)) == ("messages[1998]", "client")
    assert renders() == 0
    assert await front.send(edited(chat(1002), 3)) == ("messages[3]", "client")
    assert renders() == 1


async def test_a_clock_takes_one_second_render_for_a_conversation(front, renders):
    found = [await front.send(chat(turns, f"{turns}. {RULES}")) for turns in range(1, 6)]
    assert (found[1:], renders()) == ([("messages[0]", "client")] * 4, 1)


async def test_second_renders_are_rationed_and_the_client_is_still_named(front, renders):
    await front.send(chat(2))
    await front.send(chat(3))
    assert renders() == 0
    front.breaks._paid_until = front.now + 10
    assert await front.send(edited(chat(4), 3), seconds=0) == ("messages[3]", "client")
    assert renders() == 0
    assert await front.send(chat(5)) == ("messages[3]", "client")
    assert renders() == 1


async def test_a_template_that_hides_its_messages_still_gives_the_header(bytewise):
    hiding = "{% for m in messages %}{{ m.content | length }} {{ m.content }}\n{% endfor %}"
    front = Front(load(bytewise, "{{ messages | length }}" + hiding))
    await front.send(chat(1))
    assert await front.send(chat(2)) == ("messages", "template")
    assert await front.send(edited(chat(3), 1)) == ("messages[1]", "client")


async def test_places_are_the_callers_own(front):
    history = chat(3, None)
    await front.send(history[:1], RESPONSES, instructions="At noon.")
    assert (await front.send(history[:3], RESPONSES, instructions="At one."))[0] == "instructions"
    assert (await front.send(edited(history, 1), RESPONSES, instructions="At one."))[
        0
    ] == "input[1]"
    history, limit = chat(3, None, "other"), {"max_tokens": 1}
    await front.send(history[:1], MESSAGES, system="At noon.", **limit)
    assert (await front.send(history[:3], MESSAGES, system="At one.", **limit))[0] == "system"
    later = edited(history, 2)
    assert (await front.send(later, MESSAGES, system="At one.", **limit))[0] == "messages[2]"


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (RESPONSES, {"truncation": "auto"}),
        (CHAT, {"truncate_prompt_tokens": 150, "truncation_side": "left"}),
    ],
)
async def test_a_cut_to_fit_is_named(path, fields):
    front = Front(Renderer.from_pretrained(model_folder(SMOL), max_model_len=200))
    await front.send(chat(2), path, **fields)
    assert await front.send(chat(5), path, **fields) == (next(iter(fields)), "client")


async def test_another_picture_of_the_same_size_is_named():
    front = Front(Renderer.from_pretrained(model_folder(SMOLVLM)))

    def looking(colour, turns):
        return [*chat(2, None)[:2], say("user", [image_part(picture(colour))]), *NEXT * turns]

    await front.send(looking("red", 0))
    assert await front.send(looking("red", 1)) is None
    assert await front.send(looking("blue", 2)) == ("messages[2]", "client")


async def test_salts_and_adapters_are_never_compared(front):
    await front.send(chat(2), cache_salt="a")
    for salt in ("b", None):
        assert await front.send(edited(chat(3), 0), cache_salt=salt) is None
    base = front.model
    front.model = type(base)(("acme",), base.manifest, base.renderer, base.replies, parent="m")
    assert await front.send(edited(chat(3), 0), cache_salt="a") is None
    front.model = base
    assert await front.send(edited(chat(3), 0), cache_salt="a") == ("messages[0]", "client")


async def test_new_conversations_that_resemble_others_have_no_header(front):
    examples = chat(3)[:-1]
    for messages in (
        [say("system", "You help Ann."), say("user", "Hi")],
        [say("system", "You help Bob."), say("user", "Hi")],
        [say("system", "You help Ann."), say("user", "Hi"), *NEXT],
        [say("system", "You help Bob."), say("user", "Hi"), *NEXT],
        [*examples, say("user", "One question")],
        [*examples, say("user", "Another")],
        [*examples, say("user", "A third, whose first turn went to another router"), *NEXT],
        [*chat(3, topic="nails"), say("assistant", "No."), say("user", "Go on")],
        [*chat(3, topic="bolts"), say("assistant", "No."), say("user", "Go on"), *NEXT],
    ):
        assert await front.send(messages) is None, messages


@pytest.mark.parametrize("shuffles", [False, True])
async def test_questions_after_examples_with_few_labels_have_no_header(front, shuffles):
    labels = ["This review is a friendly one.", "This review is an angry one."]
    examples = [[say("user", f"Review {n}"), say("assistant", labels[n == 1])] for n in range(5)]
    rng = random.Random(0)
    for n in range(12):
        shown = rng.sample(examples, 5) if shuffles else examples
        messages = [*itertools.chain(*shown), say("user", f"New review {n}")]
        assert await front.send(messages, reply=rng.choice(labels)) is None


@pytest.mark.parametrize(
    "said",
    [
        ["Hi", "Hello! How can I help you?", "Question {}", "Answer {}", "Why?"],
        ["Task {}", "token token token token", "Go on", "token token token token", "Go on"],
        ["One task", "Plan {}", "OK", "Step {}", "OK"],
    ],
)
async def test_words_that_many_share_do_not_stand_in_for_another_routers_turn(front, said):
    def first(count, n):
        roles = itertools.cycle(["user", "assistant"])
        return [say(next(roles), text.format(n)) for text in said[:count]]

    for n in range(2):
        await front.send(first(1, n))
        await front.send(first(3, n))
    assert [await front.send(first(5, n)) for n in range(2, 6)] == [None] * 4


async def test_retries_and_branches_are_compared_with_their_common_turn(front):
    await front.send(chat(2))
    assert await front.send(chat(3)) is None
    assert await front.send([*chat(2), *NEXT]) is None
    for _ in range(2):
        assert await front.send(edited(chat(3), 0)) == ("messages[0]", "client")


async def test_turns_that_went_to_another_router_are_passed_over(front):
    await front.send(chat(2))
    assert await front.send(chat(4)) is None
    assert await front.send(edited(chat(7), 0)) == ("messages[0]", "client")


async def test_a_reply_that_is_continued_is_no_later_turn(front):
    await front.send(chat(1))
    begun = [*chat(1), say("assistant", "There are")]
    assert await front.send(begun, continue_final_message=True) is None
    assert await front.send(chat(2)) is None


async def test_interleaved_agents_get_only_their_own_breaks(smol):
    """Their bodies are long enough to be parsed and hashed from the previous turn on."""
    front, rng = Front(smol), random.Random(0)
    agents = [[say("system", RULES * 50), say("user", f"Task {n % 4}")] for n in range(8)]
    for messages in agents:
        await front.send(messages, tools=TOOLS)
    for step in range(120):
        messages, expected = rng.choice(agents), None
        if len(messages) > 6 and rng.random() < 0.3:
            at = rng.choice([at for at, m in enumerate(messages) if m["content"]])
            messages[:], expected = edited(messages, at), (f"messages[{at}]", "client")
        messages += calling(call("{}", f"c{step}")), answer("OK", f"c{step}")
        assert await front.send(messages, tools=TOOLS) == expected


async def test_common_words_are_forgotten_with_their_turns(smol, monkeypatch):
    monkeypatch.setattr(watch, "MAX_BYTES", 10_000)
    front = Front(smol)
    for n in range(40):
        await front.send([say("user", f"Task {n}"), say("user", f"Twice {n // 2}")])
    assert 0 < len(front.breaks._conversations._common) < 5


async def test_memory_is_bounded_and_holds_no_text(smol, monkeypatch):
    monkeypatch.setattr(watch, "MAX_BYTES", 100_000)
    front = Front(smol)
    tracemalloc.start()
    try:
        for n in range(300):
            await front.send(chat(1, topic=f"secret{n}"), reply=f"I will not tell secret {n}.")
            await front.send(chat(2, topic=f"secret{n}"))
        assert await front.send(edited(chat(3, topic="secret299"), 0)) is not None
        assert await front.send(edited(chat(3, topic="secret0"), 0)) is None
        found = level = [front.breaks._conversations]
        while level := [x for x in gc.get_referents(*level) if not isinstance(x, type)]:
            level = [x for x in level if not any(x is seen for seen in found[:4])]
            found = found + level
        assert not [x for x in found if isinstance(x, str | bytes) and "secret" in str(x)]
        del found
        gc.collect()
        held = tracemalloc.get_traced_memory()[0]
        front.breaks = None
        gc.collect()
        assert 50_000 < held - tracemalloc.get_traced_memory()[0] < 100_000
    finally:
        tracemalloc.stop()


@pytest.mark.slow
@pytest.mark.parametrize("part", range(4))
async def test_published_templates_agree_with_a_comparison_of_the_tokens(part):
    for path in sorted(shared("templates").glob("*.jinja"))[part::4]:
        renderer = Renderer.from_pretrained(model_folder(SMOL), chat_template=path.read_text())
        front, messages = Front(renderer), list(OPENING)
        await front.send(messages, tools=TOOLS)
        for reply, following in SCRIPT:
            earlier, before, messages = front.ids, messages, [*messages, reply, *following]
            found, own = await front.send(messages, tools=TOOLS), front.ids
            fork = first_difference(earlier, own)
            assert (found and found[1]) == (None if fork is None else "template"), path.name
            if fork is not None:
                assert 0 <= front.lost - (min(len(earlier), len(own)) - fork) < BLOCK, path.name
            for at in (at for at, message in enumerate(before) if message["content"]):
                other = Front(renderer)
                await other.send(before, tools=TOOLS, reply=reply["content"])
                changed = await other.send(edited(messages, at), tools=TOOLS)
                shown = first_difference(own, other.ids)
                if len(before) == 2 and at == 1:  # Its only question: the reply is too short.
                    continue
                if shown is not None and shown < (len(earlier) if fork is None else fork):
                    assert changed == (f"messages[{at}]", "client"), (path.name, len(before), at)
                elif fork is not None and (shown is None or shown > fork + 2 * BLOCK):
                    assert changed == found, (path.name, len(before), at)
