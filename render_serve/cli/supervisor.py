"""Runs child processes, restarts those that die, and takes them all down with it."""

import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from render_serve.protocol.errors import ServeError, SetupError

logger = logging.getLogger(__name__)

_POLL_S = 0.1
_MAX_BACKOFF_S = 30.0
_HEALTHY_S = 60.0  # A child that lived this long starts again at once.


@dataclass
class Child:
    name: str
    run: Callable[[], None]  # Pickled, which keeps keys off command lines.
    process: BaseProcess | None = None
    errors: Connection | None = None
    started_at: float = 0.0
    restart_at: float | None = None
    backoff_s: float = 0.0

    def start(self) -> None:
        # Not forked: the tokenizers' and torch's thread pools do not survive a fork.
        context = multiprocessing.get_context("spawn")
        self.errors, theirs = context.Pipe(duplex=False)
        self.process = context.Process(target=_child_main, args=(self.run, theirs), name=self.name)
        # The child inherits this. Until it has a session of its own, Ctrl-C reaches it too.
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            self.process.start()
        finally:
            signal.signal(signal.SIGINT, handler)
        theirs.close()
        self.started_at, self.restart_at = time.monotonic(), None

    def is_alive(self) -> bool:
        return self.process is not None and self.process.is_alive()

    def cause_of_death(self) -> str:
        assert self.process is not None
        assert self.errors is not None
        try:
            if self.errors.poll():
                return str(self.errors.recv())
        except EOFError:
            pass
        code = self.process.exitcode or 0
        if code < 0:
            return f"{self.name} was ended by {signal.Signals(-code).name}"
        return f"{self.name} exited with status {code}"


def _child_main(run: Callable[[], None], errors: Connection) -> None:
    # Ctrl-C then reaches the supervisor alone, which stops its children in order.
    os.setsid()
    threading.Thread(target=_follow_parent, daemon=True).start()
    try:
        run()
    except (SetupError, ServeError) as error:
        errors.send(str(error))
        sys.exit(2)


def _follow_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    wait([parent.sentinel])
    os.kill(os.getpid(), signal.SIGTERM)


@dataclass
class Supervisor:
    """Groups stop in order, so a router can finish its streams while its workers still run."""

    groups: Sequence[Sequence[Child]]
    drain_timeout_s: float
    on_death: Callable[[int], None] = lambda pid: None
    on_stop: Callable[[], None] = lambda: None
    _signals = 0

    def run(self, is_ready: Callable[[], bool], announce: Callable[[], None] | None = None) -> None:
        """Returns after SIGINT or SIGTERM. A death before `is_ready` raises `SetupError`."""
        children = [child for group in self.groups for child in group]
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._count_signal)
        try:
            for child in children:
                child.start()
            while not self._signals and not is_ready():
                for child in children:
                    if not child.is_alive():
                        raise SetupError(child.cause_of_death())
                time.sleep(_POLL_S)
            if announce is not None and not self._signals:
                announce()
            while not self._signals:
                for child in children:
                    self._keep_running(child)
                time.sleep(_POLL_S)
            logger.info("stopping once open requests end; a second signal stops at once")
        finally:
            self.on_stop()
            for group in self.groups:
                self._stop(group)

    def _count_signal(self, *_: object) -> None:
        self._signals += 1

    def _keep_running(self, child: Child) -> None:
        if child.is_alive():
            return
        now = time.monotonic()
        if child.restart_at is None:
            if child.process and child.process.pid:
                self.on_death(child.process.pid)
            if now - child.started_at > _HEALTHY_S:
                child.backoff_s = 0.0
            logger.error("%s; restarting it in %g s", child.cause_of_death(), child.backoff_s)
            child.restart_at = now + child.backoff_s
            child.backoff_s = min(_MAX_BACKOFF_S, max(1.0, 2 * child.backoff_s))
        if now >= child.restart_at:
            child.start()

    def _stop(self, group: Sequence[Child]) -> None:
        running = [child.process for child in group if child.process and child.is_alive()]
        for process in running:
            process.terminate()
        deadline = time.monotonic() + self.drain_timeout_s + 5
        for process in running:
            # A second Ctrl-C means "now".
            while process.is_alive() and self._signals < 2 and time.monotonic() < deadline:
                process.join(_POLL_S)
            process.kill()
            process.join()
