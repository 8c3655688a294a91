"""A small process that loads the tokenizer once, and forks a process for each grammar.

Its standard input is a socket. It reads a pickled `Setup` there, and answers None or an error.
Then each socket that it is sent gets a child. It kills a child whose socket the worker has shut,
and writes a child's exit code to that socket. It ends with the worker, and the children with it.
"""

import ctypes
import gc
import os
import pickle
import resource
import select
import signal
import socket
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from render_serve.engine_worker.grammars.limits import Limits
from render_serve.engine_worker.grammars.matching import Source, compile_source, serve
from render_serve.render.malloc import release_free_memory

if TYPE_CHECKING:
    from llguidance import LLTokenizer

# The exit codes of a child that ran out of memory, and of one that was killed to make room.
OUT_OF_MEMORY = -signal.SIGABRT
EVICTED = -signal.SIGUSR1

_WATCH_MILLISECONDS = 20
_NICENESS = 10
_PR_SET_PDEATHSIG = 1
_PR_SET_DUMPABLE = 4


class Setup(NamedTuple):
    tokenizer_json: str
    vocab_size: int
    eos_token_ids: list[int]
    limits: Limits


class _Memory(NamedTuple):
    mapped: int
    resident: int  # Without files.


def _memory(pid: int) -> _Memory:
    with open(f"/proc/{pid}/statm", "rb", buffering=0) as file:
        mapped, resident, files = (int(n) * resource.getpagesize() for n in file.read().split()[:3])
    return _Memory(mapped, resident - files)


class _Supervisor:
    def __init__(self, control: socket.socket, tokenizer: "LLTokenizer", limits: Limits) -> None:
        self._control = control
        self._tokenizer = tokenizer
        self._limits = limits
        self._pid = os.getpid()
        self._own = _memory(self._pid)
        self._prctl = ctypes.CDLL(None).prctl
        self._children: dict[int, socket.socket] = {}
        self._killed: set[int] = set()

    def run(self) -> None:
        while True:
            watched = select.poll()
            watched.register(self._control, select.POLLIN)
            for pid in self._children.keys() - self._killed:
                watched.register(self._children[pid], select.POLLRDHUP)
            ready = dict(watched.poll(_WATCH_MILLISECONDS if self._children else None))
            for pid, channel in list(self._children.items()):
                if channel.fileno() in ready:
                    os.kill(pid, signal.SIGKILL)
                    self._killed.add(pid)
                self._reap(pid)
            self._make_room()
            if self._control.fileno() in ready:
                message, descriptors, _, _ = socket.recv_fds(self._control, 1, 1)
                if not message:
                    return
                for descriptor in descriptors:
                    self._fork(socket.socket(fileno=descriptor))

    def _reap(self, pid: int) -> None:
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            self._killed.discard(pid)
            with self._children.pop(pid) as channel, suppress(OSError):
                channel.send(pickle.dumps(os.waitstatus_to_exitcode(status)), socket.MSG_DONTWAIT)

    def _make_room(self) -> None:
        """The largest goes first, so that costly grammars cannot crowd out cheap ones."""
        growth = {pid: max(0, _memory(pid).resident - self._own.resident) for pid in self._children}
        if sum(growth.values()) > self._limits.total_bytes:
            os.kill(max(growth, key=growth.__getitem__), -EVICTED)

    def _fork(self, channel: socket.socket) -> None:
        try:
            pid = os.fork()
        except OSError:
            channel.close()
            return
        if pid == 0:
            self._be_child(channel)
        self._children[pid] = channel

    def _be_child(self, channel: socket.socket) -> NoReturn:
        try:
            for other in (self._control, *self._children.values()):
                other.close()
            self._prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            if os.getppid() == self._pid:
                self._confine()
                serve(channel, self._tokenizer, self._limits)
        except MemoryError:
            os.abort()  # As Rust does.
        finally:
            os._exit(0)

    def _confine(self) -> None:
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
        self._prctl(_PR_SET_DUMPABLE, 0)  # RLIMIT_CORE does not stop a dump to a pipe.
        most = self._own.mapped + self._limits.grammar_bytes
        with suppress(ValueError):  # A lower limit is in force.
            resource.setrlimit(resource.RLIMIT_AS, (most, most))
        os.nice(_NICENESS)
        # A panic's message may quote the grammar, which must stay out of the log.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def main() -> None:
    # A signal to the whole process group starts the worker's drain, which still needs grammars.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    from llguidance import LLTokenizer

    control = socket.socket(fileno=0)
    with control.makefile("rb") as reader:
        text, size, ends, limits = pickle.load(reader)
    try:
        tokenizer = LLTokenizer(text, n_vocab=size, eos_token=ends or None)
    except ValueError as error:
        control.sendall(pickle.dumps(str(error)))
        return
    # Children then start sooner: what llguidance sets up on first use is there, the collector
    # leaves these objects alone, and malloc need not sort the chunks that loading has freed.
    compile_source(Source("json", "{}"), tokenizer)
    gc.freeze()
    release_free_memory()
    control.sendall(pickle.dumps(None))
    _Supervisor(control, tokenizer, limits).run()
