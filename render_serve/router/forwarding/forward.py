"""Carries a request to a worker, and to another when that one fails."""

import dataclasses

from render_serve.backends.streams import Misexpanded
from render_serve.protocol.engine import RelayedReply, TokenRequest, TokenStream
from render_serve.protocol.errors import RenderError
from render_serve.router.breaks.watch import BreakWatch
from render_serve.router.forwarding import legs
from render_serve.router.forwarding.quarantine import Quarantine
from render_serve.router.forwarding.stream import ForwardedStream
from render_serve.router.forwarding.tries import Sender, Tries
from render_serve.router.scheduling.gate import Needs, needs_of


@dataclasses.dataclass(frozen=True, kw_only=True)
class Forwarder(Sender):
    quarantine: Quarantine
    breaks: BreakWatch
    digest: str | None  # None: the router's own fingerprint is incomplete.

    async def forward(self, request: TokenRequest) -> TokenStream | RelayedReply:
        needs, sampling = self.needs(request), request.sampling
        # The reply may have to go on from where the engine stopped, which would reset a constraint.
        may_stop = legs.can_pause(sampling) and sampling.structured_outputs is None
        hints = request.stop_hints if may_stop else ()
        if (needs.digest, hints) != (request.fingerprint, request.stop_hints):
            request = dataclasses.replace(request, fingerprint=needs.digest, stop_hints=hints)
        tries = Tries(self, self.quarantine.group_of(request))
        try:
            reply = await self._start(request, needs, tries)
        except RenderError as error:
            for at, image in enumerate(request.images):
                if error.param == (part := f"content_parts[{at}]"):  # Its place in our own body.
                    message = error.message.replace(part, image.param)
                    raise type(error)(message, param=image.param) from error
            raise
        if isinstance(reply, RelayedReply) and reply.status != 200:
            return reply
        try:  # Only now, while the worker computes the prompt.
            watched = await self.breaks.watch(request, tries.lease)
        except BaseException:
            await (reply.body if isinstance(reply, RelayedReply) else reply).aclose()
            raise
        if watched is None:
            return reply
        if isinstance(reply, RelayedReply):
            watched.computed(tries.lease, None, tries.lease, is_split=False)
            return dataclasses.replace(reply, headers={**reply.headers, **watched.headers})
        reply.report_to(watched)
        return reply

    async def _start(
        self, request: TokenRequest, needs: Needs, tries: Tries
    ) -> ForwardedStream | RelayedReply:
        while True:
            started = await tries.start(request, needs)
            if isinstance(started, RelayedReply):
                return started
            stream = ForwardedStream(request, needs, tries, *started)
            try:
                await stream.read_ahead()
                return stream
            except Misexpanded:
                needs = tries.after_misexpansion(stream.attempt, needs)

    def needs(self, request: TokenRequest) -> Needs:
        needs, shape = needs_of(request, self.digest), request.sampling.structured_outputs
        if shape is None:
            return needs
        if legs.reasoning_end(request.sampling) is not None:
            return dataclasses.replace(needs, capabilities=needs.capabilities - {legs.DELAYED})
        ended = self.replies.reasoning_ended(request.token_ids)
        if ended is False and "::=" in (shape.grammar or ""):
            # GBNF cannot say that reasoning comes first, so the engine would have to know.
            needs = dataclasses.replace(needs, capabilities=needs.capabilities | {legs.DELAYED})
        return dataclasses.replace(needs, early_grammar=not ended)
