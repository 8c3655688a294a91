"""A turn that reuses the one before it gives what it would give alone, for far less work."""

import datetime
import gc
import json
import sys
import tracemalloc

import httpx
import pytest

from render_serve.api.server_options import ServerOptions
from render_serve.api.service import Service
from render_serve.bench.render_workloads import Workloads
from render_serve.pipeline.body import LARGE_BYTES
from render_serve.pipeline.known_bodies import Recall
from render_serve.protocol.errors import LimitError
from render_serve.render import budget
from tests.support.chat_templates import QUIRKS, TEMPLATES
from tests.support.chats import SPECIAL, load, say, write_model
from tests.support.conversations import CHAT, PATHS, RESPONSES, Talk, outcome, serve
from tests.support.data import GRANITE, model_folder, shared
from tests.support.scripted_engine import serving

# It reads the date and a kwarg at each step, and shows reasoning only since the last question.
REWRITING = """
{%- set today, ns = strftime_now('%d %b'), namespace(last=-1) %}{{ tools | tojson }}
{%- for m in messages %}{% if m.role == 'user' %}{% set ns.last = loop.index0 %}{% endif %}
{%- endfor %}
{%- for m in messages %}<|open|>{{ m.role }} {{ today }}{{ mood }}
{% if loop.index0 > ns.last %}{{ m.reasoning_content }}{% endif %}{{ m.content }}
{%- for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor -%}
<|close|>{% endfor %}{% if add_generation_prompt %}<|open|>assistant{% endif %}"""
OWN = {**TEMPLATES, "rewriting": REWRITING}


def slow_but(names, *quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tiny"))


def is_reused(prepared, earlier):
    """Whether the two bodies share the objects of their history."""
    if isinstance(prepared, Exception) or isinstance(earlier, Exception | None):
        return False
    first, second = (
        p.body.json.get("messages") or p.body.json["input"] for p in (prepared, earlier)
    )
    return first[0] is second[0]


def compare(folder, template, seeds, steps=12, young=False, **options):
    """Returns the share of requests that found their previous turn."""
    ours = load(folder, template, date=None, **options)
    plain = load(folder, template, date=None, cache=False, **options)
    reused = []
    for seed in seeds:
        for path in PATHS:
            talk, earlier = Talk(seed, path, young), None
            for step in range(steps):
                raw, date = talk.step(), datetime.date(2030, 1, 1 + step // 8)
                got = serve(ours, path, raw, date)
                assert outcome(got) == outcome(serve(plain, path, raw, date)), (seed, path, step)
                reused.append(is_reused(got, earlier))
                earlier = got
    return sum(reused) / len(reused)


@pytest.mark.parametrize("name", slow_but(OWN, "able", "nine", "rewriting"))
def test_conversations_that_grow_fork_change_and_cross_midnight(folder, name):
    assert compare(folder, OWN[name], [f"{name}{i}" for i in range(2)]) > 0.25


@pytest.mark.parametrize("name", ["naming_ids", "ids_by_order", "inline_results"])
def test_conversations_whose_ids_or_endings_are_mended(folder, name):
    assert compare(folder, QUIRKS[name], [name]) > 0.25


def test_conversations_in_inklings_format(folder):
    assert compare(folder, None, ["inkling"], prompt_format="inkling") > 0.25


@pytest.mark.parametrize("name", slow_but(OWN, "able", "nine"))
def test_young_conversations_that_open_alike(folder, name):
    assert compare(folder, OWN[name], [f"{name}{i}" for i in range(3)], young=True) > 0.1


@pytest.mark.parametrize("system", ["Be brief.", "Be brief. " * 900])
def test_a_new_question_reuses_the_system_prompt_and_the_tools(system):
    renderer, loads = load(model_folder(GRANITE), max_model_len="none"), Workloads("m", 0)
    tools = loads.tools()
    chats = ([say("system", system), say("user", text * 99)] for text in ("One? ", "Two? "))
    first, second = (serve(renderer, CHAT, loads.body(c, tools)).rendered[0] for c in chats)
    assert second.segments[0] is first.segments[0]
    assert second.stats.cached_tokens > 0.9 * len(second.ids)


def test_a_shared_system_prompt_is_parsed_once(folder):
    renderer, system = load(folder, REWRITING), say("system", "Be brief. " * 900)
    bodies = (json.dumps({"messages": [system, say("user", text)]}) for text in ("A?", "B?"))
    assert is_reused(*(serve(renderer, CHAT, body.encode()) for body in bodies))


@pytest.mark.parametrize(
    "options",
    [
        {"match": "vllm"},
        {"control_tokens": "reject"},
        {"max_model_len": 9000},
        {"cache_size": 1 << 20},
    ],
)
@pytest.mark.parametrize("seeds", [[0], pytest.param(range(3), marks=pytest.mark.slow)])
def test_under_other_flags(folder, options, seeds):
    compare(folder, REWRITING, seeds, **options)


@pytest.mark.slow
@pytest.mark.parametrize("part", range(6))
def test_other_peoples_templates(folder, part):
    paths = sorted(shared("templates").glob("*.jinja"))[part::6]
    shares = [compare(folder, path.read_text(), [path.name, 0], steps=20) for path in paths]
    assert sum(shares) / len(shares) > 0.25
    for path in paths:
        compare(folder, path.read_text(), [path.name], young=True)


@pytest.mark.parametrize("filler", [0, LARGE_BYTES])
def test_a_server_answers_the_same_with_and_without_its_cache(folder, filler, monkeypatch):
    restore, restored = Recall.restore, []
    monkeypatch.setattr(Recall, "restore", lambda *a: restored.append(1) or restore(*a))

    def replies(**options):
        model = load(folder, REWRITING, **options).served_as("m")
        service = Service(role="renderer", options=ServerOptions(), models=[model])
        with serving(service) as url, httpx.Client(base_url=url) as client:
            for path in PATHS:
                talk = Talk(2, path)
                for _ in range(6):
                    reply = client.post(f"{path}/render", content=talk.step() + b" " * filler)
                    yield reply.status_code, reply.json() | {"request_id": None}

    assert list(replies()) == list(replies(cache=False))
    assert len(restored) > 6


def test_a_conversation_can_move_to_a_model_with_another_vocabulary(folder, tmp_path):
    other = write_model(tmp_path, special=SPECIAL[::-1])
    renderers = {"one": load(folder, REWRITING), "other": load(other, REWRITING)}
    models = [renderer.served_as(name) for name, renderer in renderers.items()]
    service = Service(role="renderer", options=ServerOptions(), models=models)
    with serving(service) as url, httpx.Client(base_url=url) as client:
        for turns, name in ((21, "one"), (23, "one"), (25, "other"), (27, "one")):
            raw = chat(turns, model=name)
            ids = client.post(f"{CHAT}/render", content=raw).json()["token_ids"]
            assert ids == renderers[name].render(json.loads(raw)).token_ids


def calls_made(work):
    count = 0

    def note(*_):
        nonlocal count
        count += 1

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize("workload", ["next", "agent", "messages", "responses"])
def test_the_work_does_not_grow_with_the_history(workload):
    renderer, counts = load(model_folder(GRANITE), max_model_len="none"), []
    for messages in (40, 800):
        loads = Workloads("m", 0, tool_calls=True, messages=messages)
        loads.text = lambda chars, _=None, text=loads.text: text(chars).replace("<", "")
        made = [
            calls_made(lambda r=request: serve(renderer, r.path.removesuffix("/render"), r.body))
            for request in loads.by_name()[workload](6)
        ]
        counts.append(max(made[3:]))
    assert counts[1] < 1.3 * counts[0]


def chat(turns, number=0, **more):
    messages = [say(("user", "assistant")[i % 2], f"{number} {i} é" * 200) for i in range(turns)]
    return json.dumps({"messages": messages, **more}).encode()


@pytest.mark.parametrize(
    "stranger", [{}, {"cache_salt": "b"}, {"cache_salt": "b", "metadata": {"cache_salt": "a"}}]
)
def test_salts_share_nothing(folder, stranger):
    renderer = load(folder, REWRITING)
    *_, known = (serve(renderer, CHAT, chat(turns, cache_salt="a")) for turns in (21, 23, 25))
    other = serve(renderer, CHAT, chat(27, **stranger))
    assert not is_reused(other, known)
    assert other.rendered[0].stats.cached_tokens < 20  # Of the probes at start-up.
    assert is_reused(serve(renderer, CHAT, chat(27, cache_salt="a")), known)


def test_a_fork_leaves_its_conversation_known(folder):
    renderer = load(folder, REWRITING)
    *_, known = (serve(renderer, CHAT, chat(turns)) for turns in (21, 23, 25))
    fork = json.loads(chat(15))
    fork["messages"] += [say("assistant", "Aside. " * 900), say("user", "So?")] * 4
    _, first, second = (serve(renderer, CHAT, json.dumps(fork).encode()) for _ in range(3))
    assert is_reused(second, first)
    assert is_reused(serve(renderer, CHAT, chat(27)), known)


def test_reused_work_takes_the_same_budget(folder, monkeypatch):
    ours, plain = load(folder, REWRITING), load(folder, REWRITING, cache=False)
    spent, spend = [], budget.spend
    monkeypatch.setattr(budget, "spend", lambda *a: (spend(*a), spent.append(budget.spent())))
    for path in PATHS:
        talk = Talk(1, path)
        for _ in range(10):
            raw, totals = talk.step(), []
            for renderer in (ours, plain):
                spent.clear()
                serve(renderer, path, raw)
                totals.append(spent[-1:])
            assert totals[0] == totals[1]
    raw = Talk(1, CHAT).step()
    for memory in range(50_000, 1_000_000, 25_000):
        serve(ours, CHAT, raw)
        got = serve(ours, CHAT, raw, memory=memory)
        assert outcome(got) == outcome(serve(ours, CHAT, raw, memory=memory, reuse=False))
        assert isinstance(got, LimitError) or memory > 100_000


def calling(turns, number, arguments):
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": arguments}}
    step = [say("assistant", f"{number}", tool_calls=[call]), say("tool", "1", tool_call_id="a")]
    return json.dumps({"messages": [say("user", f"{number}"), *step * turns]}).encode()


BODIES = {
    "text": chat,
    "emoji": lambda turns, number: chat(turns, number).replace(b'"}', b'\\ud83e\\uddf0"}'),
    "control text": lambda turns, number: chat(turns, number).replace(b'"}', b'<|close|>"}'),
    "dense arguments": lambda turns, n: calling(turns, n, json.dumps({f"{n}": [[]] * 60})),
    "tiny messages": lambda turns, number: calling(10 * turns, number, "{}"),
    "unread fields": lambda turns, number: chat(turns, number, user=[{}] * 1500),
}


def emptied(renderer):
    """Drops the known beginnings, and returns the traced memory that this frees."""
    gc.collect()
    before = tracemalloc.get_traced_memory()[0]
    renderer.beginnings._entries.clear()
    gc.collect()
    return before - tracemalloc.get_traced_memory()[0]


@pytest.mark.parametrize("name", slow_but(BODIES, "text", "emoji", "unread fields"))
def test_memory_stays_within_the_cache_size(folder, name):
    renderer, size = load(folder, REWRITING, cache_size=8 << 20), 8 << 20
    tracemalloc.start()
    try:
        for number in range(16):
            for turns in (21, 23, 25, 27):
                serve(renderer, CHAT, BODIES[name](turns, number))
        held = emptied(renderer)
    finally:
        tracemalloc.stop()
    assert size / 16 < held < size * 3 / 8


def long_keys(turns):
    return chat(turns).replace(b'"}', b'","%b\\ud83e\\uddf0":1}' % (b"k" * 20_000))


def repeated_description(turns):
    tools = [{"type": "function", "name": f"f{i}"} for i in range(100)]
    space = {"type": "namespace", "name": "s", "description": "Tools. " * 500, "tools": tools}
    return json.dumps({"input": json.loads(chat(turns))["messages"], "tools": [space]}).encode()


@pytest.mark.parametrize(("path", "body"), [(CHAT, long_keys), (RESPONSES, repeated_description)])
def test_text_that_is_no_value_of_the_body_is_counted(folder, path, body):
    """The template has no place for tools, so they are written into the first turn."""
    renderer = load(folder, "{% for m in messages %}<|open|>{{ m.content[:999] }}{% endfor %}")
    tracemalloc.start()
    try:
        for turns in (21, 23):
            serve(renderer, path, body(turns))
        held = emptied(renderer)
    finally:
        tracemalloc.stop()
    assert 1 << 20 < held < renderer.beginnings._used * 4 / 3


def test_more_conversations_than_fit_do_not_all_miss(folder):
    renderer, last, reused = load(folder, REWRITING, cache_size=16 << 20), {}, 0
    for turns in range(21, 41, 2):
        for number in range(12):
            prepared = serve(renderer, CHAT, chat(turns, number))
            reused += turns > 30 and is_reused(prepared, last[number])
            last[number] = prepared
    assert 5 < reused < 50


def test_prompts_that_never_return_do_not_keep_a_conversation_out(folder):
    renderer = load(folder, REWRITING, cache_size=16 << 20)
    for number in range(1, 30):
        serve(renderer, CHAT, chat(21, number))
    kept = [entry for entry in renderer.beginnings._entries.values() if entry.value is not None]
    assert len(kept) < len(renderer.beginnings._entries) / 2
    _, second, third = (serve(renderer, CHAT, chat(turns)) for turns in (21, 23, 25))
    assert is_reused(third, second)


def test_first_turns_are_kept_again_soon_after_a_flood(folder):
    renderer = load(folder, REWRITING, cache_size=32 << 20)
    for number in range(100, 140):
        serve(renderer, CHAT, chat(21, number))
    reused = []
    for number in range(4):
        first, second, _ = (serve(renderer, CHAT, chat(turns, number)) for turns in (21, 23, 25))
        reused.append(is_reused(second, first))
    assert reused[1:] == [True] * 3
