"""Runs grammars in llguidance itself, for the tiny models of `replies`."""

import functools
import json
import re
import tempfile
from pathlib import Path

import llguidance

from render_serve.protocol.conversation import Conversation, Message, ToolCall, ToolChoice
from render_serve.reply.reader import ReadOptions
from tests.support.call_samples import random_text
from tests.support.replies import Model, write_model

QUESTION = Message("user", "Which is it?")
_PIECE = re.compile(r"<[^<>]+>|\[[A-Z_]+\]|\w+|\S")


def closed(*required, **properties):
    schema = {"type": "object", "properties": properties, "required": list(required)}
    return schema | {"additionalProperties": False}


def described(kind, **keywords):
    return {"type": kind, "description": "A value.", **keywords}


# Keys are in alphabetical order, since some templates sort them.
FIND = closed(
    "count",
    "text",
    amount=described("number", minimum=-9, maximum=9),
    count=described("integer", minimum=1, maximum=9),
    flag=described("boolean"),
    mode=described("string", enum=["fast", "fast too", "1"]),
    place=described("object", **{"$ref": "#/$defs/Place"}),
    tags=described("array", items={"type": "string"}, maxItems=2),
    text=described("string"),
) | {"$defs": {"Place": closed("x", x={"type": "integer"}, y={"type": "string"})}}
SCHEMAS = {"find": FIND, "find_all": closed(text=described("string")), "wait": closed()}
ANSWER_SCHEMA = closed("name", name={"enum": ["Oslo", "find"]})
FORMAT = {"type": "json_schema", "json_schema": {"name": "city", "schema": ANSWER_SCHEMA}}


def tools_of(schemas, strict=True):
    functions = ({"name": n, "description": "Acts.", "parameters": s} for n, s in schemas.items())
    return [{"type": "function", "function": f | {"strict": strict}} for f in functions]


TOOLS = tools_of(SCHEMAS)
REQUESTS = {
    "required": {"tool_choice": ToolChoice("required")},
    "format": {"response_format": FORMAT},
    "strict": {},
}


@functools.cache
def model_of(template, added=(), **options):
    with tempfile.TemporaryDirectory() as folder:
        return Model(write_model(Path(folder), template, added=added), **options)


def random_call(rng):
    """One that fits `SCHEMAS`."""
    values = {
        "amount": rng.choice([0.5, -3]),
        "count": rng.randint(1, 9),
        "flag": rng.random() < 0.5,
        "mode": rng.choice(["fast", "fast too", "1"]),
        "place": rng.choice([{"x": -1}, {"x": 2, "y": "a b"}]),
        "tags": ["é", "<b>"][: rng.randint(0, 2)],
        "text": random_text(rng).replace("\x07", "").strip(),
    }
    name = rng.choice(["find", *SCHEMAS])
    kept = {k for k in SCHEMAS[name]["properties"] if rng.random() < 0.5}
    return name, {k: v for k, v in values.items() if k in {*kept, *SCHEMAS[name]["required"]}}


def written(model, calls):
    """What the model's template writes from the start of these calls."""
    made = tuple(
        ToolCall(f"call{i:05}", name, json.dumps(arguments, ensure_ascii=False))
        for i, (name, arguments) in enumerate(calls)
    )
    messages = [QUESTION, Message("assistant", "", made)]
    chat = Conversation(messages=messages, tools=TOOLS, add_generation_prompt=False)
    turn = model.renderer.render_prompt(chat).text.rpartition(QUESTION.content)[2]
    syntax = model.format._choice.call_format.syntax
    if model.format.tool_call_parser == "openai":
        return turn[turn.index(" to=functions.") :]
    lead = (syntax.begin + syntax.parts[0]).strip()
    if not lead:
        return turn[turn.index(calls[0][0]) :]
    return turn[turn.index(lead) + len(lead) * syntax.in_prompt :]


def matcher_of(model, grammar):
    text, eos = model.renderer.tokenizer.backend.to_str(), model.renderer.eos_token_ids[0]
    tokenizer = llguidance.LLTokenizer(text, eos_token=eos)
    matcher = llguidance.LLMatcher(tokenizer, grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


class Bound:
    """A request's grammar in own syntax, and the reader of its reply."""

    def __init__(self, model, tools=TOOLS, parallel=True, turn=None, **fields):
        self.model, self.notices = model, []
        self.chat = chat = Conversation(messages=[QUESTION], tools=tools, **fields)
        self.prompt = model.renderer.render_prompt(chat).ids if turn is None else model.prompt(turn)
        self.portable = model.format.constraint(chat, self.prompt, parallel)
        self.own = model.format.own_syntax(chat, self.prompt, parallel, self.notices)
        self.ends = [*model.renderer.eos_token_ids, *model.format.stop_token_ids]
        if self.own is not None:
            self._start = matcher_of(model, self.own.grammar)

    def turn_with(self, calls):
        """The template's own text for these calls, from where the grammar applies."""
        replies = self.model.format
        thinks = replies._opening(self.prompt) in ("thinking", "reasoning")
        close = replies._reasoning.close if thinks and not self.own.after_token_ids else ""
        return close + written(self.model, calls)

    def taken(self, text):
        """The IDs of the longest start of `text` that is a whole reply."""
        matcher, ids, end = self._start.deep_copy(), self.model.encode(text), 0
        for at, token in enumerate(ids):
            if token in self.ends or not matcher.validate_tokens([token]):
                break
            matcher.consume_token(token)
            end = at + 1 if matcher.is_accepting() else end
        return ids[:end]

    def allows(self, text):
        """For the text from where the grammar applies. Each token must be in the mask."""
        matcher = self._start.deep_copy()
        for token in [*self.model.encode(text), self.ends[0]]:
            if not matcher.validate_tokens([token]):
                return False
            assert matcher.consume_token(token), matcher.get_error()
            if token in self.ends:
                break
        return True

    def walk(self, rng, sample):
        """IDs that the grammar accepts, with runs from `sample` so that strings come to an end."""
        matcher, ids = self._start.deep_copy(), []
        sample += "".join(self.model.format._reasoning or ())
        starts = [found.start() for found in _PIECE.finditer(sample)]
        while not (matcher.is_accepting() and rng.random() < 0.4):
            assert len(ids) < 5000, self.model.renderer.tokenizer.backend.decode(ids[-300:])
            at = rng.choice(starts)
            run = self.model.encode(sample[at : at + rng.choice([4, 30, 60])])
            run = run[: matcher.validate_tokens(run)]
            if not run or rng.random() < 0.2:
                mask = matcher.compute_logit_bias()
                allowed = [i for i, bias in enumerate(mask) if bias]
                run = [rng.choice([i for i in allowed if not 127 < i < 256] or allowed)]
            for token in run:
                if token in self.ends:
                    return ids
                assert matcher.consume_token(token), matcher.get_error()
                ids.append(token)
        return ids

    def read(self, ids):
        options = ReadOptions(tools=self.chat.tools, tool_choice=self.chat.tool_choice)
        return self.model.read([[*self.own.after_token_ids, *ids]], options, self.prompt).parsed()
