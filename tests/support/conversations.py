"""Conversations that grow, fork and get edited, as bodies for each API."""

import copy
import json
import random

from render_serve.bench.agent_bodies import as_messages, as_responses
from render_serve.pipeline.body import parse_body
from render_serve.pipeline.prepare import PrepareOptions, prepare, recall_for
from render_serve.protocol.errors import RenderError
from render_serve.render import budget
from tests.support.chats import agent_request, say, tool

CHAT, MESSAGES, RESPONSES = PATHS = "/v1/chat/completions", "/v1/messages", "/v1/responses"
_CONTROL = ("<|close|>", "<|open|>user", " <|op", "</think>", "\ud83d")


def serve(renderer, path, raw, date=None, memory=1 << 29, reuse=True):
    """As a route does it. A `Prepared`, or the error."""
    model = renderer.served_as()
    token = budget.current.set(budget.RequestBudget(memory, len(raw)))
    try:
        body = parse_body(raw, 64, recall_for(model, path) if reuse else None)
        prepared = prepare(model, path, body, PrepareOptions(date=date))
        prepared.keep()
        return prepared
    except RenderError as error:
        return error
    finally:
        budget.current.reset(token)


def outcome(prepared):
    """All that a caller, a worker or a re-check can see."""
    if isinstance(prepared, RenderError):
        return type(prepared), prepared.message, prepared.param
    (rendered,) = prepared.rendered
    return (
        rendered.text,
        rendered.token_ids,
        [i for segment in rendered.segments for i in segment.ids.tolist()],
        [notice.to_json() for notice in prepared.warnings(rendered)],
        (rendered.features, rendered.escaped, rendered.date, prepared.sampling),
        (prepared.body.raw, repr(prepared.body.json), repr(prepared.call)),
    )


class Talk:
    """Each step changes the conversation, and gives its body."""

    def __init__(self, seed, path, young=False):
        """A young one starts with one question, and its bulk is the system prompt and the tools."""
        self._rng, self._path = random.Random(f"{seed}{path}"), path
        self._fillers = _CONTROL if self._rng.random() < 0.3 else ()
        self._messages = [say("system", "Be brief. " * 30)]
        self._more = {"tools": [tool(f"tool_{i}", f"Number {i}. " * 20) for i in range(3)]}
        self._style = self._rng.choice([{}, {"indent": 1}, {"separators": (",", ":")}])
        self._tools_first, self._past = self._rng.random() < 0.5, []
        if young:
            self._messages[0]["content"] *= self._rng.choice([1, 10, 40])
            self._messages.append(say("user", "Why? " * self._rng.choice([1, 700])))
            self._more["tools"] += [tool(f"more_{i}", f"Also {i}. " * 200) for i in range(5)]
        self._opening = copy.deepcopy(self._messages) if young else None
        while not young and len(json.dumps(self._messages)) < 14_000:
            self._grow()

    def step(self):
        rng = self._rng
        self._past.append(copy.deepcopy((self._messages, self._more)))
        change = rng.choice(["grow"] * 8 + ["fork", "edit", "drop", "set", "spoil", "again"])
        if self._opening and rng.random() < 0.4:  # Another conversation that opens alike.
            self._messages = copy.deepcopy(self._opening)
            self._messages[-1]["content"] += str(rng.randrange(3))
            return self._body()
        at = rng.choice([rng.randrange(1, len(self._messages)), -1, -2])
        if change == "fork":
            self._messages, self._more = copy.deepcopy(rng.choice(self._past[-4:]))
        elif change == "edit":  # Sometimes to the same length, so that later bytes stay in place.
            old = self._messages[at]["content"]
            self._messages[at]["content"] = old[::-1] if type(old) is str else "Cleared."
        elif change == "drop":
            del self._messages[at]
        elif change == "set":
            self._more |= rng.choice(_SETTINGS)
        if change != "again":
            self._grow()
        raw = self._body()
        return self._spoiled(raw) if change == "spoil" else raw

    def _grow(self):
        fresh = agent_request(self._rng.random(), self._fillers)["messages"]
        start = next(i for i, m in enumerate(fresh) if m["role"] not in ("system", "developer"))
        fresh = fresh[start : start + self._rng.randint(1, 6)]
        if len(self._messages) > 1 and fresh[0]["role"] == "user":
            fresh.insert(0, say("assistant", "Fine. " * self._rng.randint(1, 200)))
        self._messages += fresh

    def _body(self):
        messages, more = self._messages, dict(self._more)
        body = {"messages": messages, "tools": more.pop("tools")}
        if self._path != CHAT:
            write = as_messages if self._path == MESSAGES else as_responses
            body = json.loads(write("m", list(map(_plain, messages)), body["tools"]))
        if self._tools_first:
            body = {"tools": None} | body
        return json.dumps(body | more, **self._style).encode()

    def _spoiled(self, raw):
        at = self._rng.randrange(len(raw) - 3000, len(raw))
        last = raw.rfind(b'"role"')
        return self._rng.choice(
            [
                raw[:at],
                raw[:at] + b"\xff" + raw[at:],
                raw[:last] + b'"hole"' + raw[last + 6 :],
                raw[:last] + b'"x":' + b"[" * 70 + b"]" * 70 + b"," + raw[last:],
                raw[:-1] + b',"messages":[{"role":"user","content":"Twice."}],"input":"Twice."}',
                b'{"messages":[],"input":[],"nested":' + raw + b"}",
                b"\xef\xbb\xbf" + raw,
            ]
        )


_SETTINGS = (
    {"tools": [tool("other")]},
    {"tools": []},
    {"cache_salt": "a"},
    {"cache_salt": None},
    {"enable_thinking": False},
    {"chat_template_kwargs": {"mood": 1}},
    {"chat_template_kwargs": {"mood": 1.0}},
    {"documents": [{"title": "One", "text": "A <|close|> text."}]},
    {"add_special_tokens": True},
    {"truncation": "auto", "max_tokens": 5},
)


def _plain(message):
    """In the form that the other APIs' writers take."""
    content = message["content"] or ""
    text = content if type(content) is str else "".join(part["text"] for part in content)
    calls = [
        call | {"function": call["function"] | {"arguments": json.dumps({"text": call["id"]})}}
        for call in message.get("tool_calls", ())
    ]
    text = text.encode(errors="replace").decode() or "."
    return message | {"content": text, "tool_calls": calls}
