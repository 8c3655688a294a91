"""Finds the workers: from flags, from a file that may change, and from DNS."""

import asyncio
import dataclasses
import logging
import socket
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from urllib.parse import urlsplit

from render_serve.protocol.errors import SetupError
from render_serve.router.router_options import RouterOptions, Target, parse_target

log = logging.getLogger(__name__)

_NO_WORKERS = "none"  # The line that says a worker file is empty on purpose.
# Not for ever: a Service that is scaled to zero has no addresses, and others inherit them.
_NO_ADDRESS_S = 60.0


async def resolve(host: str) -> list[str]:
    """A name that does not exist has no addresses. Other failures raise `OSError`."""
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        if error.errno in (socket.EAI_NONAME, socket.EAI_NODATA):
            return []
        raise
    # A worker with both kinds of address would otherwise count twice.
    return sorted({str(item[4][0]) for item in found if item[0] == found[0][0]})


class WorkerFile:
    def __init__(self, path: str) -> None:
        self._path = path
        self._text = ""
        self.targets: list[Target] = []
        self.read()

    def read(self) -> None:
        """Raises `SetupError`, and keeps `targets`, if the file is bad or looks half written."""
        path = self._path
        try:
            text = Path(path).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise SetupError(f"cannot read the worker file: {error}") from error
        entries = [line.partition("#")[0].strip() for line in text.splitlines()]
        targets = []
        for number, entry in enumerate(entries, 1):
            if entry and entry != _NO_WORKERS:
                try:
                    targets.append(parse_target(entry))
                except ValueError as error:
                    raise SetupError(f"{path}, line {number}: {error}") from error
        if set(self.targets) - set(targets) and _NO_WORKERS not in entries:
            if not targets:
                raise SetupError(f"{path} lists no worker; to remove all, write {_NO_WORKERS!r}")
            if self._is_cut(text):
                raise SetupError(f"{path} ends in mid-line; if it is whole, end it with a newline")
        self._text, self.targets = text, targets

    def _is_cut(self, text: str) -> bool:
        """Some writers never end a file with a newline, so its absence alone proves nothing."""
        last = text.rpartition("\n")[2]
        before = self._text.split("\n")
        shortened = last not in before and any(line.startswith(last) for line in before)
        return bool(last) and (shortened or not before[-1])


class Discovery:
    """A source that fails keeps its last answer, so that a bad edit does not empty the pool."""

    def __init__(
        self,
        options: RouterOptions,
        resolve: Callable[[str], Awaitable[list[str]]] = resolve,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        if not (options.worker or options.worker_file or options.worker_dns):
            raise SetupError("a router needs --worker, --worker-file or --worker-dns")
        self._options = options
        self._resolve = resolve
        self._clock = clock
        self._file = WorkerFile(options.worker_file) if options.worker_file else None
        self._resolved_at: dict[Target, float] = {}
        self._resolved: dict[Target, list[Target]] = {}
        self._before: dict[str, Target] = {}
        self._problems: set[str] = set()

    async def targets(self) -> list[Target]:
        problems = set()
        if self._file is not None:
            try:
                await asyncio.to_thread(self._file.read)
            except SetupError as error:
                problems.add(str(error))
        for name in self._options.worker_dns:
            host = urlsplit(name.url).hostname or ""
            try:
                async with asyncio.timeout(self._options.health_timeout):
                    addresses = await self._resolve(host)
            except (OSError, UnicodeError) as error:
                problems.add(f"cannot resolve {host}: {str(error) or 'no answer in time'}")
                continue
            if addresses:
                self._resolved[name] = [_at(name, address) for address in addresses]
                self._resolved_at[name] = self._clock()
            elif name in self._resolved and self._clock() - self._resolved_at[name] < _NO_ADDRESS_S:
                problems.add(
                    f"{host} has no addresses; they drain after {_NO_ADDRESS_S:g} s of that"
                )
            else:
                self._resolved.pop(name, None)
        for problem in problems - self._problems:
            log.warning("keeping the workers as they are: %s", problem)
        self._problems = problems
        resolved = [target for targets in self._resolved.values() for target in targets]
        listed = self._file.targets if self._file else []
        found = {t.url: t for t in (*resolved, *listed, *self._options.worker)}
        # A worker must be missing twice: a file that is written in place is short for a moment.
        both, self._before = self._before | found, found
        return list(both.values())


def _at(name: Target, address: str) -> Target:
    parts = urlsplit(name.url)
    host = f"[{address}]" if ":" in address else address
    netloc = host if parts.port is None else f"{host}:{parts.port}"
    return dataclasses.replace(name, url=parts._replace(netloc=netloc).geturl())
