"""A stand-in for a model that writes its replies as its template shows them. It does not use the
code that finds replies in a prompt, which it is there to test."""

import difflib
import functools
import json
import re
from typing import NamedTuple

from render_serve import Renderer
from tests.support.chats import answer, call, calling, say, tool

DATE = "2026-01-15"
TOOLS = [tool("stock"), tool("reorder", "Orders more.")]
OWN_WORDS = re.compile(r"w\d+x")  # Each text here holds one that no other does.
_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]|\[e~\[")
_PIECES = re.compile(rf"{_TAG.pattern}|\w+|.", re.DOTALL)
_ASK = say("user", "A question")


def words(*things):
    return OWN_WORDS.findall(json.dumps(things))


def calls(*numbers, name="stock"):
    """Their IDs suit Kimi's templates only after they are rewritten, as clients' IDs do."""
    return [call(json.dumps({"item": f"w{n}x é"}), f"call{n:05}", name) for n in numbers]


def result(number):
    return answer(f"Found w{number + 500}x.", f"call{number:05}")


OPENING = [say("system", "Be brief, w1x."), say("user", "How many w2x?")]
# Each is a reply, and the messages that follow it.
SCRIPT = [
    (calling(*calls(11), reasoning="Look up w10x."), [result(11)]),
    (calling(*calls(21, 22), reasoning="And w20x."), [result(21), result(22)]),
    (calling(*calls(31), content="Next w30x."), [result(31)]),
    (say("assistant", "Seven w41x.", reasoning="Add w40x."), [say("user", "Why w42x?")]),
    (say("assistant", "As w50x."), [say("system", "Now w51x."), say("user", "And w52x?")]),
    (calling(*calls(60)), [result(60), say("user", "Stop w61x.")]),
    (say("assistant", "Done w70x."), [say("user", "Thanks w71x.")]),
]


class Actor:
    """`stops` are the texts with which the model ends a turn, whether or not they are tokens."""

    def __init__(self, renderer: Renderer, stops, **fields):
        self.renderer, self.fields = renderer, {"tools": TOOLS, **fields}
        self.stops = [*stops, *map(renderer.tokenizer.id_to_token, renderer.eos_token_ids)]

    def render(self, messages, **fields):
        return self.renderer.render({"messages": messages, **self.fields, **fields})

    def decode(self, ids):
        return self.renderer.tokenizer.decode(list(ids))

    def encode(self, text):
        return self.renderer.tokenizer.backend.encode(text, add_special_tokens=False).ids

    def reply(self, prompt, wanted):
        """The text after `prompt`, its stop token, and the message that a parser would make."""
        if prompt.rstrip().endswith(("</think>", "<channel|>")) or not self._thinks:
            wanted = {key: value for key, value in wanted.items() if key != "reasoning"}
        text, stop = self._as_shown(wanted)
        listed = wanted.get("tool_calls", [])
        if stop == "<|call|>":  # Harmony stops at each call.
            wanted = {**wanted, "tool_calls": listed[:1]}
        elif (said := words(wanted["content"], listed)) != words(text)[-len(said) :]:
            # History has no place for it all in one turn, but the model can write it so.
            each = [self._as_shown(calling(one)) for one in listed]
            text = (wanted["content"] or "") + "; ".join(text for text, _ in each)
            stop = each[0][1]
        thought = wanted.get("reasoning", "")
        if prompt.rstrip().endswith("<think>") and not (thought in text and "</think>" in text):
            text = f"{thought}</think>{text.rpartition('</think>')[2]}"
        elif stop == "<|return|>" and thought not in text:
            text = f"<|channel|>analysis<|message|>{thought}<|end|><|start|>assistant{text}"
        elif self._opened.rstrip().endswith("<think>") and not prompt.rstrip().endswith("<think>"):
            text = f"<think>{text}" if "</think>" in text else text
        if thought not in text:
            wanted = {key: value for key, value in wanted.items() if key != "reasoning"}
        return text, stop, wanted

    @functools.cached_property
    def _opened(self):
        return self.render([_ASK]).text.rpartition(_ASK["content"])[2]

    @property
    def _thinks(self):
        return not self._opened.rstrip().endswith(("</think>", "<channel|>"))

    def _as_shown(self, reply):
        """As the first reply of a conversation, since some templates garble later ones."""
        shown = self.render([_ASK, reply], add_generation_prompt=False).text
        shown = shown.rpartition(_ASK["content"])[2]
        opened, pieces = _PIECES.findall(self._opened), _PIECES.findall(OWN_WORDS.split(shown)[0])
        blocks = difflib.SequenceMatcher(None, opened, pieces, False).get_matching_blocks()
        ends = [b + size for _, b, size in blocks if _TAG.search("".join(pieces[b : b + size]))]
        text = shown[len("".join(pieces[: ends[-1]])) :]
        stops = [(text.find(stop), stop) for stop in self.stops if stop in text]
        at, stop = min(stops, default=(len(text), self.stops[0]))
        if "<|observation|>" in self.stops:
            stop = "<|observation|>" if reply.get("tool_calls") else "<|user|>"
        # Command R+ shows no end to a call, and Harmony another end than the model's.
        return text[:at].partition("<|START_OF_TURN_TOKEN|>")[0].removesuffix("<|end|>"), stop


class Turn(NamedTuple):
    prompt: list[int]
    sampled: list[int]
    stop: str
    messages: list  # With the reply, and those that follow it.
    count: int  # Of those up to the reply.

    @property
    def prefix(self):
        return self.prompt + self.sampled

    @property
    def new(self):
        return self.messages[self.count :]


def roll_out(actor, sample=None, script=SCRIPT, opening=OPENING):
    """Yields each turn, and the render that goes on from it. `sample` makes IDs of a reply."""
    messages, prompt = opening, actor.render(opening).token_ids
    for wanted, new in script:
        text, stop, reply = actor.reply(actor.decode(prompt[-20:]), wanted)
        if len(reply.get("tool_calls", ())) < len(wanted.get("tool_calls", ())):
            new = new[:1]
        sampled = sample(text, stop) if sample else actor.encode(text + stop)
        turn = Turn(prompt, sampled, stop, [*messages, reply, *new], len(messages) + 1)
        out = actor.render(turn.messages, prefix_token_ids=turn.prefix)
        yield turn, out
        messages, prompt = turn.messages, out.token_ids
