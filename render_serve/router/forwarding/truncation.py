"""Passes a request to free cached blocks to the workers that hold them."""

import asyncio
from collections.abc import Sequence

import orjson

from render_serve.api.logs import current_trace
from render_serve.backends.client import Transport, WorkerFault
from render_serve.backends.profile import Grade
from render_serve.dialects.fields import encode_ids
from render_serve.protocol.conversation import Json
from render_serve.protocol.errors import Unavailable
from render_serve.protocol.images import ImageSpan
from render_serve.protocol.rendered import TokenIds
from render_serve.protocol.worker import TRUNCATE_PATH
from render_serve.router.kv.index import KvIndex
from render_serve.router.kv.predictions import PromptKeys
from render_serve.router.pool.worker import State, Worker


def holders(workers: Sequence[Worker], index: KvIndex, keys: PromptKeys, keep: int) -> list[Worker]:
    """Workers of ours that hold more than `keep` tokens of the prompt, or might."""
    ours = [
        worker
        for worker in workers
        if worker.known
        and worker.known.profile.grade is Grade.MATCHED
        and worker.state is not State.DOWN
        and (keys.adapter is None or keys.adapter in worker.known.profile.adapters)
    ]
    overlaps = index.overlaps(keys, [worker.cache for worker in ours])
    return [
        worker
        for worker, overlap in zip(ours, overlaps, strict=True)
        # Events lag, so a worker that has the start of the prompt may have the rest too.
        if overlap > keep
        or worker.cache.sent.overlap(keys.marks)
        or not index.is_precise(worker.cache)
    ]


async def truncate(
    workers: Sequence[Worker],
    transport: Transport,
    admin_key: str | None,
    token_ids: TokenIds,
    keep: int,
    cache_salt: str | None,
    images: Sequence[ImageSpan] = (),
    adapter: str | None = None,
) -> None:
    """Asks them all, then raises `Unavailable` if any did not comply."""
    fields: Json = {"token_ids_b64": encode_ids(token_ids), "keep": keep, "cache_salt": cache_salt}
    if images:
        fields["images"] = [(image.start, image.end, image.file.digest) for image in images]
    headers = current_trace() | ({"authorization": f"Bearer {admin_key}"} if admin_key else {})

    async def ask(worker: Worker) -> str | None:
        name = adapter or (worker.known and worker.known.backend.own_adapter)
        body = orjson.dumps({**fields, "adapter": name} if name else fields)
        try:
            status, _ = await transport.fetch(worker.url + TRUNCATE_PATH, body, headers)
        except WorkerFault as fault:
            return f"{worker.url}: {fault.summary}"
        hint = " (check --worker-admin-key)" if status in (401, 403) else ""
        return None if status < 300 else f"{worker.url}: HTTP {status}{hint}"

    if faults := [fault for fault in await asyncio.gather(*map(ask, workers)) if fault]:
        raise Unavailable(f"not every worker freed its blocks: {'; '.join(faults)}")
