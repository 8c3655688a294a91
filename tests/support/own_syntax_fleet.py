"""Asks a real engine that serves SmolLM2 for calls under each kind of constraint."""

import contextlib
import json
from typing import NamedTuple

import httpx

from render_serve import Renderer
from render_serve.api.app import create_app
from tests.support.data import SMOL, model_folder
from tests.support.dialects import CHAT, codes
from tests.support.fleet import Fleet
from tests.support.grammars import FORMAT, closed, tools_of
from tests.support.scripted_engine import make_service

SCHEMA = closed("city", city={"enum": ["Oslo", "Paris"]})
FITTING = [[("weather", {"city": city})] for city in ("Oslo", "Paris")]


class Answer(NamedTuple):
    text: str  # As the model wrote it.
    calls: list
    warnings: list


def _history():
    """The model copies these calls, which do not fit the schema."""
    for number, city in enumerate(["Rome", "Lima"]):
        function = {"name": "weather", "arguments": json.dumps({"city": city})}
        call = {"id": f"c{number}", "type": "function", "function": function}
        yield {"role": "user", "content": f"Weather in {city}?"}
        yield {"role": "assistant", "tool_calls": [call]}
    yield {"role": "user", "content": "Weather in Cairo?"}


@contextlib.asynccontextmanager
async def asking(url):
    renderer = Renderer.from_pretrained(model_folder(SMOL), tool_call_parser="hermes")
    fleet = Fleet(renderer)
    async with fleet.cleanup:
        router = await fleet.route(f"{url},digest={renderer.fingerprint.digest}", health_interval=5)
        transport = httpx.ASGITransport(create_app(make_service(renderer, router, role="router")))

        async def ask(schema=SCHEMA, strict=True, **fields):
            body = {"messages": [*_history()], "temperature": 0, "max_tokens": 60}
            body |= {"tools": tools_of({"weather": schema}, strict), "parallel_tool_calls": False}
            reply = await client.post(CHAT, json=body | {"return_token_ids": True} | fields)
            assert reply.status_code == 200, reply.text
            assert reply.headers["x-render-mode"] == "tokens"
            (choice,) = reply.json()["choices"]
            made = (call["function"] for call in choice["message"].get("tool_calls") or ())
            calls = [(call["name"], json.loads(call["arguments"])) for call in made]
            text = renderer.tokenizer.decode(choice["token_ids"]).strip()
            return Answer(text, calls, codes(reply.json()))

        async with httpx.AsyncClient(transport=transport, base_url="http://router") as client:
            yield ask


async def check_own_syntax(url):
    """For an engine that takes grammars in own syntax."""
    async with asking(url) as ask:
        assert (await ask(strict=False)).calls == [("weather", {"city": "Cairo"})]
        for fields in ({}, {"response_format": FORMAT}, {"tool_choice": "required"}):
            answer = await ask(**fields)
            assert answer.text.startswith("<tool_call>"), answer
            assert answer.calls in FITTING, answer
            assert "strict_not_enforced" not in answer.warnings
        # No compiler takes this pattern, and the request is served all the same.
        answer = await ask(closed("city", city={"type": "string", "pattern": "(["}))
        assert answer.calls == [("weather", {"city": "Cairo"})]
        assert "strict_not_enforced" in answer.warnings
