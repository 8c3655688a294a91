"""A process whose replies begin and never end, with a drain of one second.

A request with a seed is answered as a stream that a worker wrote itself.
"""

import asyncio
import sys

from render_serve.api.server import prepare, serve
from render_serve.protocol.engine import RelayedReply
from tests.support.dialects import agent_renderer
from tests.support.scripted_engine import HANG, ScriptedEngine, make_service


async def half_an_event():
    yield b'data: {"a":1}\n\ndata: {"b'
    await asyncio.Event().wait()


def respond(request):
    if request.sampling.seed is None:
        return ["Hello", HANG]
    return RelayedReply(200, {"content-type": "text/event-stream"}, half_an_event())


if __name__ == "__main__":
    engine = ScriptedEngine(agent_renderer(), respond=respond)
    options = {"port": int(sys.argv[-1]), "drain_timeout": 1}
    service = make_service(agent_renderer(), engine, role="router", **options)
    serve(service, prepare(service.options))
