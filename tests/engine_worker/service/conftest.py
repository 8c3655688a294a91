import pytest

from render_serve.engine_worker.engine_options import WorkerOptions
from render_serve.engine_worker.service.engine_thread import EngineThread
from render_serve.engine_worker.service.gate import Gate
from render_serve.engine_worker.service.worker import Worker


@pytest.fixture
async def start():
    """Starts a worker around an engine, and stops it after the test."""
    workers = []

    async def start(engine, name="tiny", clock=lambda: 0.0, **options):
        settings = WorkerOptions(**options)
        gate = Gate(digests=["ours"], require_fingerprint=settings.require_fingerprint)
        workers.append(
            Worker(EngineThread(lambda: engine, clock), gate, settings, name=name, weights="")
        )
        await workers[-1].start()
        return workers[-1]

    yield start
    for worker in workers:
        await worker.stop()
