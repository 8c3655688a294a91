"""Finds the workers: from flags, from a file that may change, and from DNS."""

import asyncio
import dataclasses
import logging
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path
from urllib.parse import urlsplit

from render_serve.protocol.errors import SetupError
from render_serve.router.options import RouterOptions
from render_serve.router.targets import Target, parse_target

log = logging.getLogger(__name__)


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


def read_worker_file(path: str) -> list[Target]:
    try:
        lines = Path(path).read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise SetupError(f"cannot read the worker file: {error}") from error
    targets = []
    for number, line in enumerate(lines, 1):
        if text := line.partition("#")[0].strip():
            try:
                targets.append(parse_target(text))
            except ValueError as error:
                raise SetupError(f"{path}, line {number}: {error}") from error
    return targets


class Discovery:
    """A source that fails keeps its last answer, so that a bad edit does not empty the pool."""

    def __init__(
        self, options: RouterOptions, resolve: Callable[[str], Awaitable[list[str]]] = resolve
    ) -> None:
        if not (options.worker or options.worker_file or options.worker_dns):
            raise SetupError("a router needs --worker, --worker-file or --worker-dns")
        self._options = options
        self._resolve = resolve
        self._listed = read_worker_file(options.worker_file) if options.worker_file else []
        self._resolved: dict[Target, list[Target]] = {}
        self._before: dict[str, Target] = {}
        self._problems: set[str] = set()

    async def targets(self) -> list[Target]:
        problems = set()
        if path := self._options.worker_file:
            try:
                self._listed = await asyncio.to_thread(read_worker_file, path)
            except SetupError as error:
                problems.add(str(error))
        for name in self._options.worker_dns:
            host = urlsplit(name.url).hostname or ""
            try:
                async with asyncio.timeout(self._options.health_timeout):
                    self._resolved[name] = [_at(name, a) for a in await self._resolve(host)]
            except (OSError, UnicodeError) as error:
                problems.add(f"cannot resolve {host}: {str(error) or 'no answer in time'}")
        for problem in problems - self._problems:
            log.warning("keeping the workers as they are: %s", problem)
        self._problems = problems
        resolved = [target for targets in self._resolved.values() for target in targets]
        found = {t.url: t for t in (*resolved, *self._listed, *self._options.worker)}
        # A worker must be missing twice: a file that is written in place is empty for a moment.
        both, self._before = self._before | found, found
        return list(both.values())


def _at(name: Target, address: str) -> Target:
    parts = urlsplit(name.url)
    host = f"[{address}]" if ":" in address else address
    netloc = host if parts.port is None else f"{host}:{parts.port}"
    return dataclasses.replace(name, url=parts._replace(netloc=netloc).geturl())
