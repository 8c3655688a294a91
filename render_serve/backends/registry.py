"""The engines that we know. An entry here makes one a worker, and a target for `diff`."""

from render_serve.backends.backend import Backend
from render_serve.backends.client import ProbeError, Transport
from render_serve.backends.listing import cards_in
from render_serve.backends.llamacpp import LlamaCpp
from render_serve.backends.ours import Ours
from render_serve.backends.sglang import Sglang
from render_serve.backends.trtllm import Trtllm
from render_serve.backends.vllm import Unknown, Vllm
from render_serve.backends.vllm_rs import VllmRust

# A server whose model card names no engine goes to the first that can identify it.
BACKENDS: tuple[type[Backend], ...] = (Ours, Vllm, VllmRust, Trtllm, LlamaCpp, Sglang, Unknown)
ENGINES = {kind.name: kind for kind in BACKENDS if kind is not Unknown}


async def detect(transport: Transport, url: str, engine: str | None = None) -> Backend:
    """`engine` is the operator's word for what it is. Raises `ProbeError`."""
    url = url.rstrip("/")
    info = (await transport.ask(url, "/server_info")).fields
    # Our fingerprint outranks any model card, which a gateway in between may have written.
    if engine is None and await (ours := Ours(transport, url, info, [])).identify():
        return ours
    cards = cards_in((await transport.ask(url, "/v1/models")).fields)
    candidates = [kind(transport, url, info, cards) for kind in BACKENDS]
    named = [b for b in candidates if (b.name == engine if engine else b.owns_card())]
    for backend in named or candidates:
        if await backend.identify() or named:
            return backend
    raise ProbeError(f"{url} is no engine that we know: it lists nothing at /v1/models")
