"""Where routes get their token IDs: this process's renderer, or a pool of render services."""

import datetime
import functools
from dataclasses import dataclass
from typing import Protocol

from render_serve.api.offload import offload
from render_serve.protocol.call import Call
from render_serve.protocol.rendered import Rendered
from render_serve.render.renderer import Renderer

INLINE_BYTES = 1 << 20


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

    async def render(self, job: RenderJob) -> list[Rendered]:
        work = functools.partial(self._render, job)
        return await offload(work, is_slow=len(job.body) >= INLINE_BYTES)

    def _render(self, job: RenderJob) -> list[Rendered]:
        return [
            self._renderer.render_prompt(
                prompt, date=job.date, check_length=job.check_length, omit_media=job.omit_media
            )
            for prompt in job.call.prompts
        ]
