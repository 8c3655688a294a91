"""The things whose token IDs can be compared: a renderer, a server, an exported manifest."""

import asyncio
import datetime
from collections.abc import Iterable
from typing import Protocol

import httpx

from render_serve.fingerprint.manifest import Manifest
from render_serve.protocol.errors import RenderError
from render_serve.render.probes.fixed import FIXED_PROBES
from render_serve.render.probes.probe import COMPLETIONS, Probe
from render_serve.render.probes.running import body_ids, piece_reader
from render_serve.render.renderer import Renderer
from render_serve.router.probing.peer import EngineKind, Peer
from render_serve.router.probing.remote import fetch_ids, fetch_pieces
from render_serve.router.probing.transport import Refused, Unaskable

# A stock engine may keep room for the reply, which is 16 tokens by default.
_REPLY_ROOM = 17


class Source(Protocol):
    manifest: Manifest | None
    takes_date: bool  # False: it reads its own clock, in its own time zone.
    longest_prompt: int | None

    async def ids(self, probe: Probe, date: datetime.date) -> list[int]:
        """Raises `Refused` or `ProbeError`."""

    async def pieces(self, ids: Iterable[int]) -> dict[int, str]:
        """The text of those IDs that it can show."""


class LocalSource:
    takes_date = True

    def __init__(self, renderer: Renderer) -> None:
        self.renderer = renderer
        self.manifest: Manifest | None = renderer.fingerprint
        self.longest_prompt: int | None = None

    async def ids(self, probe: Probe, date: datetime.date) -> list[int]:
        try:
            return await asyncio.to_thread(body_ids, self.renderer, probe.path, probe.body, date)
        except RenderError as error:
            raise Refused(error.message) from error

    async def pieces(self, ids: Iterable[int]) -> dict[int, str]:
        piece = piece_reader(self.renderer)
        return {token_id: piece(token_id) for token_id in ids}


class RemoteSource:
    def __init__(self, client: httpx.AsyncClient, peer: Peer) -> None:
        self._client = client
        self.peer = peer
        self.manifest = peer.manifest
        self.takes_date = peer.kind is EngineKind.RENDER_SERVE
        self.longest_prompt = peer.max_model_len and peer.max_model_len - _REPLY_ROOM

    async def ids(self, probe: Probe, date: datetime.date) -> list[int]:
        sent = date if self.takes_date else None
        return await fetch_ids(self._client, self.peer, probe.path, probe.body, sent)

    async def pieces(self, ids: Iterable[int]) -> dict[int, str]:
        return await fetch_pieces(self._client, self.peer, ids)


class StoredSource:
    """Knows only the fixed probes, at their own date."""

    takes_date = False

    def __init__(self, manifest: Manifest, *, same_date: bool) -> None:
        """`same_date`: whether the other side can be asked at that date."""
        self._stale = not same_date and "reads_date" in manifest.info
        self.manifest: Manifest | None = manifest
        self.longest_prompt: int | None = None
        self._samples = manifest.samples

    async def ids(self, probe: Probe, date: datetime.date) -> list[int]:
        if self._samples is None or probe not in FIXED_PROBES:
            raise Unaskable("the manifest holds no IDs for it")
        if self._stale and probe.path != COMPLETIONS:
            raise Unaskable("the manifest holds IDs for another date")
        if probe.name not in self._samples.ids:
            raise Refused("it was refused when the manifest was made")
        return self._samples.ids[probe.name]

    async def pieces(self, ids: Iterable[int]) -> dict[int, str]:
        known = self._samples.pieces if self._samples else {}
        return {token_id: known[token_id] for token_id in ids if token_id in known}
