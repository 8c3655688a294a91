"""Opens what `fingerprint` and `diff` are pointed at: a model, a manifest or a server."""

import dataclasses
import os
import re
from collections.abc import Mapping
from contextlib import AsyncExitStack
from typing import Any, NamedTuple

import httpx

from render_serve.cli.fingerprint_options import AccessOptions
from render_serve.cli.flags import gather
from render_serve.fingerprint.differences import printable
from render_serve.fingerprint.manifest import Manifest, ManifestError
from render_serve.protocol.errors import SetupError
from render_serve.render.model_files import load_model_files
from render_serve.render.options import RenderOptions
from render_serve.render.renderer import Renderer
from render_serve.router.probing.peer import detect
from render_serve.router.probing.sources import LocalSource, RemoteSource
from render_serve.router.targets import parse_url


class Target(NamedTuple):
    name: str
    manifest: Manifest | None  # None for a stock engine.
    source: LocalSource | RemoteSource | None  # None for a manifest file.

    @property
    def digests(self) -> tuple[str, ...]:
        """Those whose IDs it vouches for. A worker without a tokenizer may have several."""
        if self.manifest is None or not self.manifest.complete:
            return ()
        more = self.source.peer.accepted_digests if isinstance(self.source, RemoteSource) else ()
        return tuple(dict.fromkeys((self.manifest.digest, *more)))

    def __str__(self) -> str:
        facts = [self.source.peer.kind.value] if isinstance(self.source, RemoteSource) else []
        facts.append(
            f"fingerprint {self.manifest.digest[:12]}" if self.manifest else "no fingerprint"
        )
        facts += (f"also takes {digest[:12]}" for digest in self.digests[1:])
        return printable(f"{self.name} ({', '.join(facts)})")


async def open_target(name: str, values: Mapping[str, Any], stack: AsyncExitStack) -> Target:
    """`values` holds the parsed flags. Raises `SetupError`."""
    if _is_url(name):
        return await _open_server(name, gather(AccessOptions, values), stack)
    if not is_model(name):
        return Target(name, Manifest.from_file(name), None)
    if re.fullmatch(r"[\w.-]+:\d+/?", name) and not os.path.isdir(name):
        raise SetupError(f"{name} is not a model: for a server, write http://{name}")
    # Each request is rendered once, so the tuned path would only take time to set up.
    options = dataclasses.replace(gather(RenderOptions, values), cache=False, encoder="tokenizers")
    renderer = Renderer(load_model_files(name, options.revision), options)
    return Target(name, renderer.fingerprint, LocalSource(renderer))


def is_model(name: str) -> bool:
    # A pipe, as in `diff <(...)`, exists and is neither a file nor a folder.
    is_manifest = not os.path.isdir(name) and (os.path.exists(name) or name.endswith(".json"))
    return not _is_url(name) and not is_manifest


def _is_url(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))


async def _open_server(url: str, access: AccessOptions, stack: AsyncExitStack) -> Target:
    if "@" in url:
        raise SetupError("a URL must not hold a user or password: use --api-key")
    try:
        base = parse_url(url)
    except ValueError as error:
        raise SetupError(str(error)) from error
    key = (access.api_key or "").strip()
    if not (key.isascii() and key.isprintable()):
        raise SetupError("the API key holds characters that a header cannot carry")
    headers = {"authorization": f"Bearer {key}"} if key else {}
    client = httpx.AsyncClient(headers=headers, timeout=access.timeout)
    await stack.enter_async_context(client)
    peer = await detect(client, base)
    if peer.manifest_error is not None:
        raise ManifestError(peer.manifest_error)
    return Target(url, peer.manifest, RemoteSource(client, peer))
