"""The worker's ends of the fork server and of a grammar's process."""

import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from render_serve.engine_worker.grammars import fork_server
from render_serve.engine_worker.grammars.fork_server import EVICTED, OUT_OF_MEMORY
from render_serve.engine_worker.grammars.limits import Limits

# For a process that is stopped or starved, and so never reaches its limit of CPU time.
_SILENCE_SECONDS = 120.0


class Crashed(Exception):
    """What the process was working on has ended it. The message says how."""


class Evicted(Exception):
    """The process was the largest when all of them together took too much memory."""


class Process:
    """Belongs to one thread, except for `kill`. `OSError` means that it is lost, by no fault."""

    def __init__(self, channel: socket.socket, limits: Limits) -> None:
        self._limits = limits
        channel.settimeout(_SILENCE_SECONDS)
        self._channel = channel
        self._reader = channel.makefile("rb", 1 << 16)

    @property
    def ended(self) -> bool:
        """Ask only while no answer is due."""
        watched = select.poll()
        watched.register(self._channel, select.POLLIN)
        return bool(watched.poll(0))

    def send(self, message: object) -> None:
        with suppress(ConnectionError):  # `receive` finds out why.
            self._channel.sendall(pickle.dumps(message))

    def receive(self) -> Any:
        try:
            answer = pickle.load(self._reader)
        except TimeoutError:
            raise Crashed(f"its process gave no answer for {_SILENCE_SECONDS:g} s") from None
        except (EOFError, pickle.UnpicklingError) as error:
            raise ConnectionError("the process has gone") from error
        if not isinstance(answer, int):
            return answer
        if answer == EVICTED:
            raise Evicted
        raise Crashed(_cause(answer, self._limits))

    def kill(self) -> None:
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._reader.close()
        self._channel.close()


class ForkServer:
    """Safe to call from several threads. It starts the server again if that has been killed."""

    def __init__(self, setup: fork_server.Setup) -> None:
        """Raises `ValueError` if llguidance cannot read the tokenizer, or `OSError`."""
        self._setup = setup
        self._lock = threading.Lock()
        self._stop: Callable[[], object]
        self._start()

    def fork(self) -> Process:
        """Raises `OSError`."""
        with self._lock:
            if self._server.poll() is not None:
                self._stop()
                self._start()
            ours, theirs = socket.socketpair()
            with theirs:
                try:
                    socket.send_fds(self._control, [b"."], [theirs.fileno()])
                except OSError:
                    ours.close()
                    self._stop()
                    raise
        return Process(ours, self._setup.limits)

    def _start(self) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            self._server = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {fork_server.__name__} import main; main()"],
                stdin=theirs.fileno(),
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
        self._stop = weakref.finalize(self, _stop, self._server, self._control)
        self._control.sendall(pickle.dumps(self._setup))
        with self._control.makefile("rb") as reader:
            try:
                error = pickle.load(reader)
            except EOFError:
                raise ConnectionError("the fork server ended as it started") from None
        if error is not None:
            raise ValueError(error)


def _cause(exit_code: int, limits: Limits) -> str:
    if exit_code == -signal.SIGSEGV:
        return "it crashed the grammar library, as too long a chain of references does"
    if exit_code == -signal.SIGPROF:
        return (
            f"it takes more than {limits.compile_seconds:g} s of CPU time to compile, or "
            f"{limits.mask_seconds:g} s for one token"
        )
    if exit_code == OUT_OF_MEMORY:
        return f"it needs more than {limits.grammar_bytes >> 20} MiB of memory"
    return f"its process ended with exit code {exit_code}"


def _stop(server: "subprocess.Popen[bytes]", control: socket.socket) -> None:
    control.close()
    server.kill()
    server.wait()
