"""Chat requests made of real text: Python's manual and its standard library."""

import functools
import json
import random
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple, TypeAlias

from render_serve.bench.agent_bodies import as_chat, as_messages, as_responses
from render_serve.bench.render_client import RENDER_PATH

_MODULES = ("argparse", "difflib", "logging/__init__", "pathlib", "subprocess", "tarfile", "typing")
_TOOLS = 20
_TURNS_PER_CONVERSATION = 10
_STEPS_PER_TASK = 4  # An agent's calls, and then its answer.

_Write: TypeAlias = Callable[[str, list[Any], list[Any]], bytes]


class Request(NamedTuple):
    body: bytes
    timed: bool = True  # Others only make a conversation known to the server.
    path: str = RENDER_PATH
    as_chat: bytes | None = None  # The same conversation, for a server that lacks `path`.


@functools.cache
def _prose() -> str:
    return "\n".join(topics[name] for name in sorted(topics))


@functools.cache
def _code() -> str:
    files = (Path(sysconfig.get_path("stdlib"), f"{name}.py") for name in _MODULES)
    return "".join(f.read_text("utf-8") for f in files if f.exists()) or _prose()


@dataclass
class Workloads:
    """Every text is cut from the source at a random place, and starts with its own number."""

    model: str
    seed: int
    tool_calls: bool = False
    messages: int = 200

    def __post_init__(self) -> None:
        self._rng = random.Random(self.seed)

    def by_name(self) -> dict[str, Callable[[int], list[Request]]]:
        return {
            "short": self.short,
            "cold": self.cold,
            "opening": self.opening,
            "next": self.next_turn,
            "agent": self.agent,
            "messages": functools.partial(self.agent, api=("/v1/messages/render", as_messages)),
            "responses": functools.partial(self.agent, api=("/v1/responses/render", as_responses)),
        }

    def short(self, count: int) -> list[Request]:
        """One question, of about 130 tokens with its system prompt."""
        system = {"role": "system", "content": "You answer questions about Python."}
        chats = ([system, {"role": "user", "content": self.text(440)}] for _ in range(count))
        return [Request(self.body(chat)) for chat in chats]

    def cold(self, count: int) -> list[Request]:
        """About 40,000 tokens, none of whose messages or tools has been sent before."""
        return [Request(self.body(self.history(), self.tools())) for _ in range(count)]

    def opening(self, count: int) -> list[Request]:
        """A new conversation's first question, under a system prompt and tools that all share."""
        rules = "\n".join(self.text(200) for _ in range(self.messages))
        system, tools = {"role": "system", "content": rules}, self.tools()
        bodies = (self.body([system, self._message("user", 400)], tools) for _ in range(count + 1))
        return [Request(body, timed=at > 0) for at, body in enumerate(bodies)]

    def next_turn(self, count: int) -> list[Request]:
        """As long, but only the last answer and question are new."""
        requests = []
        for at in range(count):
            if at % _TURNS_PER_CONVERSATION == 0:
                messages, tools = self.history(), self.tools()
                requests.append(Request(self.body(messages, tools), timed=False))
            messages += self._exchange()
            requests.append(Request(self.body(messages, tools)))
        return requests

    def agent(self, count: int, api: tuple[str, _Write] | None = None) -> list[Request]:
        """The next step of an agent that reasons and calls tools, in chat form or in `api`'s."""

        def request(timed: bool) -> Request:
            chat = as_chat(self.model, messages, tools)
            if api is None:
                return Request(chat, timed)
            return Request(api[1](self.model, messages, tools), timed, api[0], chat)

        requests = []
        for at in range(count):
            if at % _TURNS_PER_CONVERSATION == 0:
                messages = [self._message("system", 2000), self._message("user", 400)]
                tools = self.tools()
                while len(messages) < self.messages:
                    messages += self._agent_step(len(messages) // 2)
                requests.append(request(timed=False))
            messages += self._agent_step(len(messages) // 2)
            requests.append(request(timed=True))
        return requests

    def body(self, messages: list[Any], tools: list[Any] | None = None) -> bytes:
        chat = {"model": self.model, "messages": messages, "max_tokens": 16}
        return json.dumps({**chat, "tools": tools} if tools else chat).encode()

    def history(self) -> list[dict[str, Any]]:
        messages = [self._message("system", 2000), self._message("user", 400)]
        while len(messages) < self.messages:
            messages += self._tool_use() if self.tool_calls else []
            messages += self._exchange()
        return messages

    def tools(self) -> list[dict[str, Any]]:
        return [{"type": "function", "function": self._tool(i)} for i in range(_TOOLS)]

    def text(self, chars: int, source: str | None = None) -> str:
        source = source or _prose()
        start = self._rng.randrange(len(source) - chars)
        return f"{self._rng.randrange(10**6)}: {source[start : start + chars].strip()}"

    def _message(self, role: str, chars: int, source: str | None = None) -> dict[str, Any]:
        length = self._rng.randint(chars // 2, chars * 3 // 2)
        return {"role": role, "content": self.text(length, source)}

    def _exchange(self) -> list[dict[str, Any]]:
        source = self._rng.choice([_prose(), _code()])
        return [self._message("assistant", 900, source), self._message("user", 400)]

    def _agent_step(self, number: int) -> list[dict[str, Any]]:
        turn, reply = self._tool_use() if number % _STEPS_PER_TASK else self._exchange()
        return [{**turn, "reasoning": self.text(200)}, reply]

    def _tool_use(self) -> list[dict[str, Any]]:
        call_id = f"call_{self._rng.randrange(10**9)}"
        values = {"query": self.text(60), "limit": self._rng.randrange(100)}
        # As a model writes them. Servers differ on whether to keep escapes such as \\u2019.
        arguments = json.dumps(values, ensure_ascii=False)
        function = {"name": f"tool_{self._rng.randrange(_TOOLS)}", "arguments": arguments}
        call = {"id": call_id, "type": "function", "function": function}
        return [
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {**self._message("tool", 1300, _code()), "tool_call_id": call_id},
        ]

    def _tool(self, number: int) -> dict[str, Any]:
        kinds = {"query": "string", "path": "string", "limit": "integer", "exact": "boolean"}
        properties = {k: {"type": kind, "description": self.text(50)} for k, kind in kinds.items()}
        parameters = {"type": "object", "properties": properties, "required": ["query"]}
        return {"name": f"tool_{number}", "description": self.text(200), "parameters": parameters}
