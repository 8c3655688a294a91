"""Asks a server for the token IDs that it makes of a request. Nothing is generated."""

import datetime
from collections.abc import Iterable
from typing import Any

import httpx

from render_serve.protocol.conversation import Json
from render_serve.render.probes.probe import CHAT, COMPLETIONS
from render_serve.router.probing.peer import EngineKind, Peer
from render_serve.router.probing.transport import (
    Answer,
    Crashed,
    Refused,
    Unaskable,
    Unprobeable,
    exchange,
)

# vLLM answers 403 on its render routes unless it was started with --enable-scale-out.
_NO_ROUTE = (403, 404, 405, 501)
_NOT_READ_BY_VLLM_TOKENIZE = ("reasoning_effort", "documents", "truncate_prompt_tokens")
_HOW_TO_ENABLE = {
    EngineKind.VLLM: ": start it with --enable-scale-out",
    EngineKind.TRTLLM: ": start it with TRTLLM_ENABLE_RENDER_ENDPOINTS=1",
}


async def fetch_ids(
    client: httpx.AsyncClient,
    peer: Peer,
    path: str,
    body: Json,
    date: datetime.date | None = None,
) -> list[int]:
    """The IDs of the first prompt in `body`, which was meant for the generating route `path`.

    Only our own servers heed `date`. Raises `Refused` or `ProbeError`.
    """
    body = {key: value for key, value in body.items() if key not in ("stream", "stream_options")}
    if peer.models and body.get("model") not in peer.models:
        body["model"] = peer.models[0]
    if peer.kind is EngineKind.LLAMA_CPP:
        return await _from_llama_cpp(client, peer, path, body)
    headers = None if date is None else {"x-render-date": date.isoformat()}
    answer = await exchange(client, peer.url, path + "/render", body, headers)
    if answer.status not in _NO_ROUTE:
        return _read_ids(peer, answer)
    _require_openai(path)
    if peer.kind is not EngineKind.SGLANG:
        for name in _NOT_READ_BY_VLLM_TOKENIZE:
            if body.get(name) is not None:
                hint = _HOW_TO_ENABLE.get(peer.kind, "")
                raise Unaskable(f"it has no render route, and /tokenize ignores {name}{hint}")
    return _read_ids(peer, await exchange(client, peer.url, "/tokenize", body))


async def fetch_pieces(client: httpx.AsyncClient, peer: Peer, ids: Iterable[int]) -> dict[int, str]:
    """The text of each ID, or nothing if the server will not detokenize."""
    pieces = {}
    for token_id in ids:
        body: Json = {"tokens": [token_id], "skip_special_tokens": False}
        reply = (await exchange(client, peer.url, "/detokenize", body)).fields
        text = next((reply[key] for key in ("prompt", "text", "content") if key in reply), None)
        if not isinstance(text, str):
            break
        pieces[token_id] = text
    return pieces


async def _from_llama_cpp(
    client: httpx.AsyncClient, peer: Peer, path: str, body: Json
) -> list[int]:
    _require_openai(path)
    text, add_special = body.get("prompt"), body.get("add_special_tokens") is not False
    if path == CHAT:
        answer = _accepted(peer, await exchange(client, peer.url, "/apply-template", body))
        # Its chat route strips the template's BOS, and lets the tokenizer put it back.
        text, add_special = answer.fields.get("prompt"), True
    if not isinstance(text, str):
        raise Unaskable("it can be asked about one text prompt only")
    request = {"content": text, "add_special": add_special, "parse_special": True}
    return _read_ids(peer, await exchange(client, peer.url, "/tokenize", request))


def _require_openai(path: str) -> None:
    if path not in (CHAT, COMPLETIONS):
        raise Unaskable(f"it has no {path}/render")


def _accepted(peer: Peer, answer: Answer) -> Answer:
    if answer.status in _NO_ROUTE:
        hint = _HOW_TO_ENABLE.get(peer.kind, "")
        raise Unprobeable(f"{peer.url} has no route that shows its token IDs{hint}")
    if answer.status != 200:
        raise (Crashed if answer.status >= 500 else Refused)(answer.complaint)
    return answer


def _read_ids(peer: Peer, answer: Answer) -> list[int]:
    value = _first_of_batch(_accepted(peer, answer).value, dict)
    if isinstance(value, dict):
        for key in ("token_ids", "input_ids", "tokens"):
            ids = _first_of_batch(value.get(key), list)
            if isinstance(ids, list) and all(type(i) is int for i in ids):
                return ids
    raise Unprobeable(f"{peer.url} answered a render request with no token IDs")


def _first_of_batch(value: Any, item: type) -> Any:
    return value[0] if isinstance(value, list) and value and isinstance(value[0], item) else value
