"""A process whose replies begin and never end, with a drain of one second.

A request with a seed is answered as a stream that a worker wrote itself. `GET /turn` makes the
event loop's turns long from then on, and gives the number of the turn that answered.
"""

import asyncio
import sys
import time

from fastapi import APIRouter

from render_serve.api.server import serve, set_up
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


routes, turns = APIRouter(), 0


def take_a_turn():
    global turns
    turns += 1
    time.sleep(0.02)
    asyncio.get_running_loop().call_soon(take_a_turn)


@routes.get("/turn")
async def turn():
    if not turns:
        take_a_turn()
    return turns


if __name__ == "__main__":
    engine = ScriptedEngine(agent_renderer(), respond=respond)
    options = {"port": int(sys.argv[-1]), "drain_timeout": 1}
    service = make_service(agent_renderer(), engine, role="router", **options)
    serve(service, set_up(service.options), [routes])
