"""Opens what `fingerprint` and `diff` are pointed at: a model, a manifest or a server."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from typing import Any, NamedTuple
from urllib.parse import quote

import msgspec

from render_serve.backends.backend import Backend
from render_serve.backends.client import Transport
from render_serve.backends.comparing import LocalSource
from render_serve.backends.ours import Ours
from render_serve.backends.registry import detect
from render_serve.cli.fingerprint_options import AccessOptions
from render_serve.cli.flags import gather
from render_serve.fingerprint.differences import printable
from render_serve.fingerprint.manifest import Manifest, ManifestError
from render_serve.pipeline.renderer import Renderer
from render_serve.protocol.errors import SetupError
from render_serve.render.loading.model_files import load_model_files
from render_serve.render.options import RenderOptions
from render_serve.router.router_options import parse_url


class Offer(msgspec.Struct):
    """One of the `models` at /server_info."""

    model: str
    model_names: list[str]
    fingerprint: str
    source: str | None = None


class Target(NamedTuple):
    name: str
    manifest: Manifest | None  # None for a stock engine.
    source: LocalSource | Backend | None  # None for a manifest file.
    offers: Sequence[Offer] = ()  # A server's models, while it has several and none is chosen.

    @property
    def digests(self) -> tuple[str, ...]:
        """Those whose IDs it vouches for. A worker without a tokenizer may have several."""
        if self.manifest is None or not self.manifest.complete:
            return ()
        more = self.source.accepted_digests if isinstance(self.source, Ours) else ()
        return tuple(dict.fromkeys((self.manifest.digest, *more)))

    def __str__(self) -> str:
        facts = [self.source.name] if isinstance(self.source, Backend) else []
        if isinstance(self.source, Ours) and len(_offers(self.source)) > 1:
            facts.append(self.source.model)
        facts.append(
            f"fingerprint {self.manifest.digest[:12]}" if self.manifest else "no fingerprint"
        )
        facts += (f"also takes {digest[:12]}" for digest in self.digests[1:])
        return printable(f"{self.name} ({', '.join(facts)})")


async def open_target(name: str, values: Mapping[str, Any], stack: AsyncExitStack) -> Target:
    """`values` holds the parsed flags. Raises `SetupError`."""
    if is_url(name):
        return await _open_server(name, gather(AccessOptions, values), stack)
    if not is_model(name):
        return Target(name, Manifest.from_file(name), None)
    if re.fullmatch(r"[\w.-]+:\d+/?", name) and not os.path.isdir(name):
        raise SetupError(f"{name} is not a model: for a server, write http://{name}")
    # Each request is rendered once, so the tuned path would only take time to set up.
    options = gather(RenderOptions, {**values, "cache": False, "encoder": "tokenizers"})
    renderer = Renderer(load_model_files(name, options.revision), options)
    return Target(name, renderer.fingerprint, LocalSource(renderer.served_as()))


async def settle(target: Target, other: Target | None = None) -> Target:
    """Of a server's several models, takes the one that `other` is. Raises `SetupError`."""
    if not target.offers:
        return target
    names, digests = list[str | None](), tuple[str, ...]()
    if other and not other.offers:
        names += other.source.models if isinstance(other.source, Backend) else ()
        names.append(other.manifest.info.get("model") if other.manifest else None)
        digests = other.digests
    # By its digest last, or a model that has drifted would hide behind one that has not.
    found = (
        [offer for offer in target.offers if any(n in names for n in offer.model_names)]
        or [offer for offer in target.offers if offer.source and offer.source in names]
        or [offer for offer in target.offers if offer.fingerprint in digests]
    )
    if len(found) != 1:
        listed = printable(", ".join(offer.model for offer in found or target.offers))
        raise SetupError(f"{target.name} serves several models: choose with --model among {listed}")
    assert isinstance(target.source, Backend)
    return await _choose(target.name, target.source, found[0].model)


def is_model(name: str) -> bool:
    # A pipe, as in `diff <(...)`, exists and is neither a file nor a folder.
    is_manifest = not os.path.isdir(name) and (os.path.exists(name) or name.endswith(".json"))
    return not is_url(name) and not is_manifest


def is_url(name: str) -> bool:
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
    transport = await stack.enter_async_context(Transport(key, access.timeout, use_proxy=True))
    backend = await detect(transport, base)
    if access.model:
        return await _choose(url, backend, access.model)
    offers = _offers(backend) if isinstance(backend, Ours) else []
    return _target(url, backend)._replace(offers=offers if len(offers) > 1 else ())


def _offers(server: Ours) -> list[Offer]:
    try:
        return msgspec.convert(server.info.get("models", []), list[Offer])
    except msgspec.ValidationError as error:
        raise SetupError(f"cannot read the models of {server.url}: {error}") from error


async def _choose(url: str, backend: Backend, name: str) -> Target:
    names = list(backend.models)
    if isinstance(backend, Ours) and name not in names:
        names = [own for offer in _offers(backend) for own in offer.model_names] or names
        answer = await backend.transport.ask(backend.url, f"/server_info?model={quote(name)}")
        backend = Ours(backend.transport, backend.url, answer.fields, [])
        await backend.identify()
    if name not in backend.models:
        raise SetupError(printable(f"{url} has no base model {name!r}: it has {', '.join(names)}"))
    backend.prefer([name])  # A gateway lists several, and probes name the first.
    return _target(url, backend)


def _target(url: str, backend: Backend) -> Target:
    if isinstance(backend, Ours) and backend.manifest_error is not None:
        raise ManifestError(backend.manifest_error)
    return Target(url, backend.manifest, backend)
