"""Starts the engine's process, and says how it ended. Only that process imports torch."""

import ctypes
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, Self

from render_serve.api.logs import configure_logging
from render_serve.api.server_options import ServerOptions
from render_serve.api.tuning import tune_process
from render_serve.engine_worker.engine_options import WorkerOptions
from render_serve.engine_worker.service.channel import Channel
from render_serve.engine_worker.service.messages import EngineFacts
from render_serve.protocol.errors import SetupError

if TYPE_CHECKING:
    from render_serve.engine_worker.core.engine import Engine

_PR_SET_PDEATHSIG = 1
_EXIT_SECONDS = 10.0
_LESS_AT_START = "use a smaller model or --quantization fp8, or lower --kv-cache-memory-bytes"
_LESS_IN_STEPS = "lower --kv-cache-memory-bytes, --max-num-batched-tokens or --max-num-seqs"


class Loaded(NamedTuple):
    engine: "Engine"
    weights: str  # Their identity.
    adapters: dict[str, str]  # The identity of each one's files, by name.


class EngineProcess:
    """Make it on the main thread: the process is killed when the thread that started it ends."""

    def __init__(self, server: ServerOptions, options: WorkerOptions) -> None:
        """Returns at once, so that the caller can load its tokenizer while torch is imported."""
        ours, theirs = socket.socketpair()
        self.channel = Channel(ours)
        self._remedy = _LESS_AT_START
        # It inherits the mask. A signal to the whole group starts a drain, which needs the engine.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
        try:
            with theirs:
                code = f"from {__name__} import main; main({theirs.fileno()}, {os.getpid()})"
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-c", code],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self.channel.put((server, options, multiprocessing.current_process().name))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()  # It holds nothing worth saving, and may be deep in a step.
        self._process.wait()

    def load(self, loader: Callable[[], Loaded]) -> EngineFacts:
        """Waits while the process runs `loader`, which is pickled. Raises `SetupError`."""
        self.channel.put(loader)
        try:
            answer: EngineFacts | SetupError = self.channel.get()
        except EOFError:
            raise SetupError(self.cause_of_death()) from None
        if isinstance(answer, SetupError):
            raise answer
        self._remedy = _LESS_IN_STEPS
        return answer

    def cause_of_death(self) -> str:
        """For when the channel has ended. It blocks until the process has too."""
        try:
            code = self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            return "the connection to the engine's process has broken"
        if code >= 0:
            return f"the engine's process exited with status {code}"
        if code == -signal.SIGKILL:
            return (
                f"the engine's process was killed, most likely for lack of memory: {self._remedy}"
            )
        return f"the engine's process was ended by signal {-code} ({signal.strsignal(-code)})"


def main(descriptor: int, parent: int) -> None:
    # The channel's end would not be noticed during loading, or in a step that hangs.
    if prctl := getattr(ctypes.CDLL(None), "prctl", None):
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        return
    os.set_inheritable(descriptor, False)  # A child that held it would hide this process's death.
    channel = Channel(socket.socket(fileno=descriptor))
    server, options, multiprocessing.current_process().name = channel.get()
    configure_logging(server)
    from render_serve.engine_worker.service.host import Host, facts_of

    try:
        engine, weights, adapters = channel.get()()
    except SetupError as error:
        channel.put(SetupError(str(error)))
        return
    tune_process()
    channel.put(facts_of(engine, weights, adapters))
    Host(engine, channel, options).run()
