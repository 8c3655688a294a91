"""Accepts connections. The event loop's own server takes one a turn, however long a turn is."""

import asyncio
import contextlib
import logging
import socket
import ssl
import time
from collections.abc import Callable

from render_serve.api.connection import FIRST_REQUEST_GRACE_S
from render_serve.api.listener import BACKLOG

logger = logging.getLogger(__name__)

# Processes that share a socket take one connection a turn each, which spreads a burst over them.
# Whatever still waits after this long is taken all at once.
_SWEEP_AFTER_S = 0.01
_REST_S = 0.1
_WARNING_INTERVAL_S = 60


class Acceptor:
    def __init__(
        self,
        listener: socket.socket,
        protocol: Callable[[], asyncio.Protocol],
        tls: ssl.SSLContext | None,
        handshake_timeout_s: float,
    ) -> None:
        """Starts to accept on the running loop."""
        self._listener = listener
        self._protocol = protocol
        self._tls = tls
        self._handshake_timeout_s = handshake_timeout_s if tls else None
        self._loop = asyncio.get_running_loop()
        self._opening: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._quiet_until = 0.0
        listener.setblocking(False)
        self._loop.add_reader(listener, self._on_readable)

    def accept(self, most: int = BACKLOG + 1) -> bool:
        """Takes the connections that wait. False if it cannot, as when descriptors run out."""
        for _ in range(most):
            try:
                client, _ = self._listener.accept()
            except BlockingIOError:
                break
            except ConnectionAbortedError:
                continue
            except OSError as error:
                self._warn(error)
                return False
            task = self._loop.create_task(self._open(client))
            self._opening.add(task)
            task.add_done_callback(self._opening.discard)
        return True

    async def close(self) -> None:
        """Refuses new clients. Returns once those accepted have a protocol, or have stalled."""
        if self._timer is not None:
            self._timer.cancel()
        self._loop.remove_reader(self._listener)
        self._listener.close()
        while self._opening:
            done, stalled = await asyncio.wait(self._opening, timeout=FIRST_REQUEST_GRACE_S)
            if not done:
                for task in stalled:
                    task.cancel()

    def _on_readable(self) -> None:
        if not self.accept(1):
            self._rest()
        elif self._timer is None:
            self._timer = self._loop.call_later(_SWEEP_AFTER_S, self._sweep)

    def _sweep(self) -> None:
        self._timer = None
        self.accept()

    def _rest(self) -> None:
        """The socket stays readable while nothing can be accepted, so the loop would spin."""
        self._loop.remove_reader(self._listener)
        if self._timer is not None:
            self._timer.cancel()
        self._timer = self._loop.call_later(_REST_S, self._resume)

    def _resume(self) -> None:
        self._loop.add_reader(self._listener, self._on_readable)
        self._sweep()

    def _warn(self, error: OSError) -> None:
        if (now := time.monotonic()) >= self._quiet_until:
            self._quiet_until = now + _WARNING_INTERVAL_S
            logger.warning("new connections wait until others close: %s", error.strerror)

    async def _open(self, client: socket.socket) -> None:
        # A failed handshake is the client's affair, and the loop has closed its socket.
        with contextlib.suppress(OSError):
            await self._loop.connect_accepted_socket(
                self._protocol,
                client,
                ssl=self._tls,
                ssl_handshake_timeout=self._handshake_timeout_s,
            )
