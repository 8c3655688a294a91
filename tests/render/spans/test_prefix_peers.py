"""Prompts that go on from sampled tokens equal those of `renderers`, but for `DEPARTURES`."""

import json
import re

import pytest

from render_serve import Renderer
from tests.support import tml
from tests.support.chats import say
from tests.support.family_models import family_folder
from tests.support.renderers_peer import FAMILIES, Pair
from tests.support.rollouts import SCRIPT, TOOLS, Actor, roll_out

pytestmark = pytest.mark.slow

# Each turns the package's new text into ours, which is what the model's template writes.
_THINK_SPACES = (r"\A</think>", "\n</think>\n\n")
_GLM_CUT = (r"\A(</think>)?<\|endoftext\|>", r"\1")
DEPARTURES = {
    "qwen3": [_THINK_SPACES],
    # Its template refuses a later system turn.
    "qwen3.5": [_THINK_SPACES, (r"<\|im_start\|>system", "<|im_start|>user")],
    "glm-4.5": [_GLM_CUT, (r"\A</think>", "</think>\n")],
    # The template is GLM-5.2's, which the package has no renderer for.
    "glm-5.1": [_GLM_CUT, (r"<\|assistant\|></think>", "<|assistant|><think></think>")],
    "nemotron-3": [(r"\A</think>", "\n</think>\n")],
    "minimax-m2": [_THINK_SPACES, (r"\]~b\]system", "]~b]user")],  # It would drop that turn.
    "deepseek-r1": [
        (r"(<｜tool▁outputs▁end｜>)<think>\n", r"\1"),
        (r"<｜tool▁outputs▁end｜>(<｜User｜>)", r"\1"),
        (r"<｜tool▁outputs▁begin｜>(?!.*w511x)", ""),  # The template writes it only once.
    ],
    "gemma4": [(r"(<tool_response\|>)<\|channel>thought\n\Z", r"\1")],
    "gpt-oss": [(r"<\|channel\|>analysis<\|message\|>\Z", "")],  # The model picks its channel.
    "inkling": [(r"\A<\|content_model_end_sampling\|>", r"<|end_message|>\g<0>")],
}
# The package has no bridge for DeepSeek V4's parallel results, nor for Gemma 4's other stop tokens
# or a question right after its result.
DECLINES = ("deepseek-v4", "gemma4")


def as_the_model_numbers_calls(script):
    text = json.dumps(script)
    for number, call_id in enumerate(dict.fromkeys(re.findall(r"call\d{5}", text))):
        text = text.replace(call_id, f"functions.stock:{number}")
    return json.loads(text)


def other_endings(actor, turn, stops):
    """The reply with each stop token, and cut off in its text, its reasoning and its call."""
    *before, reply = turn.messages[: turn.count]
    text = actor.decode(turn.sampled).removesuffix(turn.stop)
    for stop in sorted(set(actor.stops) & stops - {turn.stop}):
        yield text + stop, turn.messages, len(turn.new)
    cuts = {
        "w41x": {**reply, "content": "Seven w41x"},
        "w40x": say("assistant", "", reasoning="Add w40x"),
        "w11x": say("assistant", ""),
    }
    for word, parsed in cuts.items():
        if word in text:
            yield text.partition(word)[0] + word, [*before, parsed, say("user", "Go on.")], 1


def settings():
    return [
        pytest.param(name, thinking, real, id=f"{name}-{thinking}-{'makers' if real else 'smol'}")
        for name, family in FAMILIES.items()
        for real in (False, True)[: 1 + (family.vocabulary != "modern")]
        for thinking in (True, False)[: 1 + bool(family.switch)]
    ]


@pytest.mark.parametrize(("name", "thinking", "real"), settings())
def test_continuations_equal_the_packages(name, thinking, real):
    pair = Pair(name, thinking, real, thinking_retention="all")
    actor = Actor(pair.ours, [], **pair.settings)
    stops = {pair.decode([stop]) for stop in pair.theirs.get_stop_token_ids()}
    counts = {"equal": 0, "departed": 0, "declined": 0}

    def compare(prompt, sampled, messages, new):
        ours = actor.render(messages, prefix_token_ids=prompt + sampled).token_ids
        theirs = pair.their_bridge(prompt, sampled, messages, new, TOOLS)
        counts["equal" if ours == theirs else "departed" if theirs else "declined"] += 1
        if theirs and ours != theirs:
            kept = len(prompt) + len(sampled)
            assert ours[:kept] == theirs[:kept]
            text = pair.decode(theirs[kept:])
            for pattern, replacement in DEPARTURES.get(name, ()):
                text = re.sub(pattern, replacement, text)
            assert text != pair.decode(theirs[kept:]), pair.decode(ours[kept:])
            assert pair.decode(ours[kept:]) == text
            assert ours[kept:] == pair.encode(text)

    def in_other_tokens(text, stop):
        pieces = re.split(r"(?<=Se)|(?<=ite)|(?<=Loo)", text.replace('": "', '":"') + stop)
        return [token for piece in pieces for token in actor.encode(piece)]

    script = as_the_model_numbers_calls(SCRIPT) if "kimi" in name else SCRIPT
    for sample in (None, in_other_tokens):
        for turn, _ in roll_out(actor, sample, script):
            compare(turn.prompt, turn.sampled, turn.messages, len(turn.new))
            for text, messages, new in () if sample else other_endings(actor, turn, stops):
                compare(turn.prompt, actor.encode(text), messages, new)
    print(name, counts)  # With -s, for the docs.
    assert counts["equal"] + counts["departed"] >= 14
    assert not counts["declined"] or name in DECLINES


@pytest.mark.parametrize(
    ("theirs", "model", "header"),
    [
        ("Qwen3", "trl-qwen3", ""),
        ("Glm52", "GLM-5.2", ""),
        ("DeepSeekV4", "deepseek_v4", ""),
        ("Inkling", "inkling_mm_model", "<|message_model|>"),  # It leaves that to the model.
    ],
)
def test_continuations_read_as_those_of_tml_renderers(theirs, model, header):
    package = tml.package()
    theirs = getattr(package.renderers, theirs)()
    vocabulary, actor = theirs.tokenizer, Actor(Renderer.from_pretrained(family_folder(model)), [])
    special = {
        vocabulary.decode([i]): i
        for i in map(vocabulary.encode_special, vocabulary.special_tokens())
    }
    markers = re.compile(f"({'|'.join(map(re.escape, special))})")
    for turn, out in roll_out(actor):
        pieces = markers.split(actor.decode(turn.prefix))
        ids = [
            i
            for p in pieces
            for i in ([special[p]] if p in special else vocabulary.encode_ordinary(p))
        ]
        named = [m | {"name": "stock"} if m["role"] == "tool" else m for m in turn.new]
        _, new, _ = theirs.bridge_to_next_turn(
            [package.chat.TokenSpan(package.chat.EncodedTextTokenSpan(ids))],
            tml.messages_of({"messages": turn.messages[: turn.count], "tools": TOOLS}),
            tml.messages_of({"messages": named}),
        )
        assert (
            actor.decode(out.token_ids[len(turn.prefix) :])
            == vocabulary.decode(tml.ids_of([new])) + header
        )
