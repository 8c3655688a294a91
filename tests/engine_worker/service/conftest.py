import asyncio
import socket
import threading

import pytest

from render_serve.engine_worker.engine_options import WorkerOptions
from render_serve.engine_worker.service.channel import Channel
from render_serve.engine_worker.service.gate import Gate
from render_serve.engine_worker.service.host import Host, facts_of
from render_serve.engine_worker.service.worker import Worker


class EngineThread(threading.Thread):
    """In place of the engine's process, over the same channel."""

    def __init__(self, engine, options):
        ours, theirs = socket.socketpair()
        self.channel, self.far_end = Channel(ours), Channel(theirs)
        self.host = Host(engine, self.far_end, options)
        super().__init__(target=self.host.run, daemon=True)
        self.start()

    def cause_of_death(self):
        return "the engine's thread has ended"


@pytest.fixture
def threads():
    """The engine's side of each worker that `start` has started."""
    return {}


@pytest.fixture
async def start(threads):
    """Starts a worker around an engine, and stops it after the test."""

    async def start(engine, name="tiny", clock=lambda: 0.0, **options):
        settings = WorkerOptions(**options)
        gate = Gate(digests=["ours"], require_fingerprint=settings.require_fingerprint)
        facts = facts_of(engine, "", dict.fromkeys(engine.model.adapters, ""))
        thread = EngineThread(engine, settings)
        worker = Worker(thread, facts, gate, settings, name=name, clock=clock)
        threads[worker] = thread
        await worker.start()
        return worker

    yield start
    for worker, thread in threads.items():
        await worker.stop()
        await asyncio.to_thread(thread.join)
