"""Where routes get their token IDs: this process's renderer, or a pool of render services."""

import asyncio
import contextlib
import datetime
import functools
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol

from render_serve.protocol.call import Call
from render_serve.protocol.rendered import Rendered
from render_serve.render import hurry
from render_serve.render.renderer import Renderer

# Most renders take less than the hop to a thread and back, so they start on the event loop.
INLINE_BYTES = 1 << 20
INLINE_SECONDS = 0.02
# Few, because they share the GIL and fastokens keeps a word cache for each.
_THREADS = 4
# The loop gives up the GIL at every system call, and by default waits 5 ms to get it back.
_SWITCH_SECONDS = 0.0005


@dataclass(slots=True, kw_only=True)
class RenderJob:
    call: Call
    path: str  # The route that generates for this dialect, such as /v1/chat/completions.
    body: bytes
    date: datetime.date | None = None
    check_length: bool = True
    omit_media: bool = False


class PromptSource(Protocol):
    async def render(self, job: RenderJob) -> list[Rendered]:
        """One result for each prompt of the call. Raises `RenderError`."""


class LocalPrompts:
    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="render")

    async def render(self, job: RenderJob) -> list[Rendered]:
        work = functools.partial(self._render, job)
        if len(job.body) < INLINE_BYTES:
            with contextlib.suppress(hurry.TooSlow):
                return hurry.within(INLINE_SECONDS, work)
        sys.setswitchinterval(_SWITCH_SECONDS)
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)

    def _render(self, job: RenderJob) -> list[Rendered]:
        return [
            self._renderer.render_prompt(
                prompt, date=job.date, check_length=job.check_length, omit_media=job.omit_media
            )
            for prompt in job.call.prompts
        ]
