"""Rollouts on every published template and every format in code, and tokens that do not fit."""

import functools
import json
import re

import numpy as np
import pytest

from render_serve import Renderer, RenderError
from render_serve.dialects.chat.reader import read_chat
from render_serve.protocol.rendered import KeptPrefix, Segment
from tests.support.call_samples import template_for
from tests.support.chats import codes, say, tool
from tests.support.data import shared
from tests.support.family_models import (
    CODE_FORMATS,
    SHARED_TEMPLATES,
    ends_of,
    family_folder,
    folder_with,
)
from tests.support.rollouts import DATE, TOOLS, Actor, roll_out, words

OURS = template_for("hermes").replace("<|eos|>", "</s>").replace("<|turn|>", "<|begin|>")
NAMES = ["ours", *SHARED_TEMPLATES, *CODE_FORMATS]
QUICK = ("ours", "trl-deepseekv3", "vllm-mistral3")
MISTRAL = ("Mistral-Small-3.2-24B-Instruct-2506", "mistralai-Mistral-Nemo-Instruct-2407")
MOVES_TOOLS = (*MISTRAL, "vllm-mistral3")  # To the last question.
# These write an earlier turn otherwise once another follows it.
REWRITES = (
    *MOVES_TOOLS,
    "CohereForAI-c4ai-command-r-plus-tool_use",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
    "trl-deepseekv3",
)


def cases(*vocabularies):
    return [
        pytest.param(
            name,
            vocabulary,
            marks=() if name in QUICK and vocabulary == "smol" else pytest.mark.slow,
        )
        for name in NAMES
        for vocabulary in vocabularies
        # A format in code needs its markers, and Harmony has its own vocabulary.
        if vocabulary == "smol"
        or not (name == "gpt_oss" or (name in CODE_FORMATS and vocabulary == "bare"))
    ]


@functools.lru_cache(maxsize=len(QUICK))
def actor_for(name, vocabulary):
    if name == "ours":
        source, folder = OURS, folder_with(OURS, vocabulary)
    else:
        folder = family_folder(name, vocabulary)
        source = CODE_FORMATS.get(name) or shared(f"templates/{name}.jinja").read_text()
    stops = [stop for stop in ends_of(source).stops if vocabulary != "bare" or stop in source]
    return Actor(Renderer.from_pretrained(folder, date=DATE, encoder="tokenizers"), stops)


def as_the_router_would(actor, turn):
    (chat,) = read_chat({"messages": turn.messages, **actor.fields}).prompts
    segments = [Segment(np.array(ids, np.uint32)) for ids in (turn.prompt, turn.sampled)]
    return actor.renderer.render_prompt(chat, prefix=KeptPrefix(segments, turn.count))


def check(actor, name, sample=None):
    for turn, out in roll_out(actor, sample):
        kept, plain = len(turn.prefix), actor.render(turn.messages)
        assert (out.token_ids[:kept], out.kept_tokens) == (turn.prefix, kept)
        new = actor.decode(out.token_ids)[len(actor.decode(turn.prefix)) :]
        # Mistral Nemo's template writes the system's text before each last question.
        assert [word for word in words(new) if word != "w1x"] == words(turn.new)
        assert name in REWRITES or "prefix_differs" not in codes(out)
        assert as_the_router_would(actor, turn).token_ids == out.token_ids
        if plain.token_ids[:kept] == turn.prefix:
            assert out.token_ids == plain.token_ids
        yield turn, new, plain


@pytest.mark.parametrize(
    ("name", "vocabulary"), cases("smol", "bare", "phi-3-mini", "phi-3-vision")
)
def test_a_rollout_goes_on_as_the_template_does(name, vocabulary):
    usual = actor_for(name, vocabulary)
    for thinking in (True, False):
        actor = Actor(usual.renderer, usual.stops, enable_thinking=thinking)
        for turn, new, plain in check(actor, name):
            whole = actor.decode(plain.token_ids)
            reply = turn.messages[turn.count - 1]
            order = words(reply["content"], reply.get("tool_calls"), turn.new)
            shown = [word for word in words(whole) if word in order]
            if shown != sorted(shown, key=order.index):
                continue  # The template moves a part of the reply past its end.
            before = whole.removesuffix(new).rstrip()
            assert len(before) < len(whole)
            # Nothing is lost between the two: what was left out ends as the reply does.
            said = actor.decode(turn.sampled)
            assert before.endswith(
                (said[-6:], said.removesuffix(turn.stop).rstrip()[-3:], "<|end|>")
            )

    def in_other_tokens(text, stop):
        respelled = re.sub(r'": (?=["{])', '":', text)
        pieces = re.split(r"(?<=w\d)", respelled) if "phi" not in vocabulary else [respelled]
        return [i for piece in [*pieces[:-1], pieces[-1] + stop] for i in usual.encode(piece)]

    list(check(usual, name, in_other_tokens))
    list(check(usual, name, lambda text, _: usual.encode(text)))  # Cut off by length.


def misfits(messages):
    """Each with the message that it changes, if the error can name one."""

    def place(word):
        return next(at for at, message in enumerate(messages) if word in words(message))

    def edited(word, old, new):
        at = place(word)
        changed = json.loads(json.dumps(messages[at]).replace(old, new))
        return [*messages[:at], changed, *messages[at + 1 :]], at

    def without(*some):
        places = sorted(map(place, some))
        return [m for at, m in enumerate(messages) if at not in places], places[0]

    def swapped(one, other):
        order = {place(one): place(other), place(other): place(one)}
        return [messages[order.get(at, at)] for at in range(len(messages))], place(one)

    yield [say("user", "Else?"), say("assistant", "No."), say("user", "Sure?")], None
    for word in ("w1x", "w2x", "w511x", "w42x", "w51x"):
        text = messages[place(word)]["content"]
        for other in ("Other.", text.split()[0], text.split()[-1], f"{text} More.", ""):
            yield edited(word, text, other)
    for some in ("w1x", "w51x", "w52x", "w61x", "w11x w511x", "w41x w42x", "w41x"):
        yield without(*some.split())
    if "w522x" in words(messages):
        yield without("w522x")
    yield edited("w42x", '"user"', '"assistant"')
    yield swapped("w2x", "w42x")
    yield [*messages[:2], say("user", "More."), *messages[2:]], 2
    yield edited("w41x", "Seven", "Nine")
    yield edited("w70x", "Done", "Failed")
    yield edited("w11x", "w11x", "bolt")
    yield edited("w11x", "stock", "reorder")
    for count in (2, place("w42x") + 1, len(messages) - 2):
        yield messages[:count], None


@pytest.mark.parametrize(("name", "vocabulary"), cases("smol"))
def test_tokens_of_other_messages_are_refused_with_the_place(name, vocabulary):
    actor = actor_for(name, vocabulary)
    *_, (turn, _) = roll_out(actor)
    for messages, changed in misfits(turn.messages):
        with pytest.raises(RenderError, match="does not fit the messages") as raised:
            actor.render(messages, prefix_token_ids=turn.prefix)
        assert raised.value.param == "prefix_token_ids"
        if changed is not None:
            (named,) = re.findall(r"messages\[(\d+)\]", raised.value.message)
            assert abs(int(named) - changed) <= 1, raised.value.message
    more = {"prefix_token_ids": turn.prefix, "tools": [*TOOLS, tool("discard")]}
    if name in MOVES_TOOLS:
        assert "discard" in actor.render(turn.messages, **more).text
    else:
        with pytest.raises(RenderError, match=r"tools\[2\]"):
            actor.render(turn.messages, **more)
