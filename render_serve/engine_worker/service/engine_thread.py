"""The thread that owns the engine, so that the event loop never waits for the model."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import TypeVar

from render_serve.engine_worker.core.engine import Engine, Output
from render_serve.engine_worker.core.out_of_memory import StepOutOfMemory

logger = logging.getLogger(__name__)

T = TypeVar("T")


class EngineThread:
    """Runs queued work in order, between steps. Any exception kills the engine for good."""

    def __init__(
        self, load: Callable[[], Engine], clock: Callable[[], float] = time.monotonic
    ) -> None:
        """Waits for `load`, which runs on the new thread because thread pools belong to one."""
        self.on_progress: Callable[[list[Output]], None] = lambda outputs: None
        self.on_failure: Callable[[str], object] = lambda cause: None
        self.failure: str | None = None
        self._clock = clock
        self._busy_since: float | None = None
        self._inbox: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        loaded: Future[Engine] = Future()
        self._thread = threading.Thread(
            target=self._main, args=(load, loaded), name="engine", daemon=True
        )
        self._thread.start()
        self.engine = loaded.result()

    @property
    def busy_for(self) -> float:
        """Seconds since the current step began."""
        since = self._busy_since
        return 0.0 if since is None else self._clock() - since

    def post(self, work: Callable[[], object]) -> None:
        self._inbox.put(work)
        self.engine.wake()

    def call(self, work: Callable[[], T]) -> Future[T]:
        """The future never resolves if the engine dies first."""
        future: Future[T] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                future.set_result(work())

        self.post(run)
        return future

    def stop(self, timeout: float) -> bool:
        """Returns False if a step is still running after `timeout` seconds."""
        self._inbox.put(None)
        self.engine.wake()
        self._thread.join(timeout)
        return not self._thread.is_alive()

    def _main(self, load: Callable[[], Engine], loaded: Future[Engine]) -> None:
        try:
            engine = load()
        except BaseException as error:  # noqa: BLE001 - raised again by the constructor
            loaded.set_exception(error)
            return
        loaded.set_result(engine)
        try:
            self._run(engine)
        except BaseException as error:  # A panic in a Rust library is not an Exception.
            logger.exception("The engine has failed")
            cause = error if isinstance(error, StepOutOfMemory) else type(error).__name__
            self.failure = f"the engine has failed: {cause}"
            self.on_failure(self.failure)

    def _run(self, engine: Engine) -> None:
        while True:
            if engine.busy and self._inbox.empty():
                works = []
            else:
                # Only what is here now, so that a flood of requests cannot hold off the step.
                works = [self._inbox.get()]
                works += [self._inbox.get() for _ in range(self._inbox.qsize())]
            self._busy_since = self._clock()
            for work in works:
                if work is None:
                    return
                work()
            self.on_progress(engine.step())
            self._busy_since = None
