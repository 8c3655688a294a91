"""Pickled messages over one end of a socket pair, which only a worker's two processes hold."""

import asyncio
import pickle
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_LENGTH = struct.Struct("Q")
_READ_BYTES = 1 << 18


def _frame(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(data)) + data


class Channel:
    """`put` and `get` block, and are for start-up. After `listen`, use `send`, which never does."""

    def __init__(self, end: socket.socket) -> None:
        self._socket = end
        self._received = bytearray()
        self._unsent = bytearray()
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None

    @property
    def backlog(self) -> int:
        """Bytes that wait for the other side to read. Senders bound it."""
        return len(self._unsent)

    def put(self, message: object) -> None:
        with suppress(ConnectionError):  # `get` reports it.
            self._socket.sendall(_frame(message))

    def get(self) -> Any:
        """Raises `EOFError` if the other side has gone."""
        return pickle.loads(self._take(*_LENGTH.unpack(self._take(_LENGTH.size))))

    def listen(self, on_message: Callable[[Any], None], on_end: Callable[[], object]) -> None:
        """Both are called on the running loop. `on_end` is not called after `close`."""
        self._loop = asyncio.get_running_loop()
        self._socket.setblocking(False)
        self._loop.add_reader(self._socket.fileno(), self._read, on_message, on_end)

    def send(self, message: object) -> None:
        """For any thread. Once the other side has gone, it does nothing."""
        data = _frame(message)
        with self._lock:
            was_behind = bool(self._unsent)
            self._unsent += data
            if not was_behind and not self._write():
                assert self._loop is not None
                self._loop.call_soon_threadsafe(self._catch_up)

    def close(self) -> None:
        """After `listen`, call it on that loop."""
        with self._lock:
            if self._loop and (descriptor := self._socket.fileno()) >= 0:
                self._loop.remove_reader(descriptor)
                self._loop.remove_writer(descriptor)
            self._socket.close()
            self._unsent.clear()

    def _take(self, size: int) -> bytearray:
        data = bytearray()
        with suppress(ConnectionError):
            while len(data) < size and (more := self._socket.recv(size - len(data))):
                data += more
        if len(data) < size:
            raise EOFError
        return data

    def _write(self) -> bool:
        """Whether nothing is left."""
        try:
            del self._unsent[: self._socket.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError:  # `_read` reports it.
            self._unsent.clear()
        return not self._unsent

    def _catch_up(self) -> None:
        assert self._loop is not None
        with self._lock:
            if (descriptor := self._socket.fileno()) < 0:
                return
            if self._write():
                self._loop.remove_writer(descriptor)
            else:
                self._loop.add_writer(descriptor, self._catch_up)

    def _read(self, on_message: Callable[[Any], None], on_end: Callable[[], object]) -> None:
        is_open = False  # It stays so after any error, since a lost message would hang a request.
        try:
            if data := self._socket.recv(_READ_BYTES):
                self._received += data
                while message := self._next():
                    on_message(pickle.loads(message))
                is_open = True
        except BlockingIOError:
            is_open = True
        except ConnectionError:
            pass
        finally:
            if not is_open:
                self.close()
                on_end()

    def _next(self) -> bytearray | None:
        if len(self._received) < _LENGTH.size:
            return None
        end = _LENGTH.size + _LENGTH.unpack_from(self._received)[0]
        if len(self._received) < end:
            return None
        message = self._received[_LENGTH.size : end]
        del self._received[:end]
        return message
