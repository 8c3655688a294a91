"""A worker's output, which carries on through legs and through a change of worker."""

import dataclasses
from collections.abc import AsyncIterator, Sequence
from typing import Any

from render_serve.backends.client import WorkerFault
from render_serve.backends.streams import EventDecoder, Misexpanded, next_delta
from render_serve.pipeline.generation import Tappable, Weighted
from render_serve.protocol.conversation import Notice
from render_serve.protocol.engine import RelayedReply, TokenDelta, TokenRequest
from render_serve.protocol.errors import NotFound, Quarantined, RenderError, ServeError, Unavailable
from render_serve.router import metrics
from render_serve.router.breaks.watch import Watched
from render_serve.router.forwarding import legs
from render_serve.router.forwarding.attempt import Attempt
from render_serve.router.forwarding.tries import Tries
from render_serve.router.scheduling.gate import Needs, needs_of


@dataclasses.dataclass(eq=False)
class ForwardedStream(Tappable, Weighted):
    _request: TokenRequest
    _needs: Needs
    _tries: Tries
    _attempt: Attempt
    _decoder: EventDecoder[Any]
    _resumed = _closed = _past_first_leg = False
    _flows = False  # This attempt has given a token, so a later one changes only the output.

    def __post_init__(self) -> None:
        self.headers = self._attempt.headers
        self._output: list[int] = []
        self._before_leg = 0  # How much of the output there was when the latest leg was sent.
        self._read_ahead: AsyncIterator[TokenDelta] | None = None
        self._watched: Watched | None = None
        self._prompt_at = self._attempt.lease  # Where the prompt was computed,
        self._cached: int | None = None  # and how much of it that worker reported cached.
        self._is_split = False  # A prefill worker reported it instead.
        self._stop_tokens = 0

    @property
    def warnings(self) -> Sequence[Notice]:
        return () if self._attempt.own_syntax else self._request.sampling.fallback_warnings

    def weights(self) -> tuple[str | None, str | None]:
        profile, adapter = self._attempt.lease.known.profile, self._request.adapter
        return profile.weights, profile.adapters.get(adapter) if adapter else None

    @property
    def attempt(self) -> Attempt:
        return self._attempt

    def report_to(self, watched: Watched) -> None:
        self._watched = watched
        self.headers |= watched.headers

    async def read_ahead(self) -> None:
        """Waits for the first delta, if an engine tells before it what it made of the images."""
        if self._decoder.expected is None:
            return
        deltas = self._deltas()
        try:
            self._read_ahead = _chained(await anext(deltas), deltas)
        except BaseException:
            self._attempt.close()
            raise
        self.headers = self._attempt.headers

    def __aiter__(self) -> AsyncIterator[TokenDelta]:
        return self._read_ahead or self._deltas()

    async def _deltas(self) -> AsyncIterator[TokenDelta]:
        is_due = False  # Whether a leg is yet to be sent.
        while True:
            attempt = self._attempt
            try:
                if is_due:
                    is_due = False
                    attempt.exchange.close()
                    self._before_leg = len(self._output)
                    leg = legs.next_leg(self._as_sent(), self._output, self._limit())
                    self._decoder = await self._tries.sender.send(attempt, leg)
                    if self._closed:
                        attempt.close()
                tap = self._pass_on if self.tap and self._flows else None
                delta = await next_delta(attempt.exchange, self._decoder, tap)
            except WorkerFault as fault:
                if self._closed:
                    return
                if self._is_full():
                    attempt.fail(attempt.excused(fault))
                    yield TokenDelta([], "length")
                    return
                if not (is_due := await attempt.recovers_from(fault)):
                    await self._fail_over(fault)
                continue
            except Misexpanded as error:
                attempt.misexpanded(error)
                raise
            except RenderError as error:
                await attempt.recovers_from(error)
                # SGLang refuses a grammar in its stream, and a delayed one is sent only now.
                if self._closed or not attempt.own_syntax or len(self._output) > self._before_leg:
                    raise
                attempt.own_syntax, is_due = False, True
                continue
            delta = self._record(delta)
            if self._ends_only_leg(delta):
                if not self._is_full():
                    yield delta._replace(finish_reason=None, stop_reason=None)
                    self._past_first_leg = is_due = True
                    continue
                delta = delta._replace(finish_reason="length", stop_reason=None)
            if delta.finish_reason is not None:
                attempt.close()
                self._tries.group.served()
                self._stop_tokens = delta.finish_reason == "stop"
                yield delta
                return
            yield delta

    async def aclose(self) -> None:
        self._closed = True
        self._read_ahead = None  # It refers to this stream, which holds the files.
        self._attempt.close()
        watched, self._watched = self._watched, None
        if watched is not None and self._output:
            watched.computed(self._prompt_at, self._cached, self._attempt.lease, self._is_split)
            said = self._output[: len(self._output) - self._stop_tokens]
            watched.answered(said, self._tries.sender.replies.token_bytes)

    def _pass_on(self, delta: TokenDelta) -> bool:
        assert self.tap is not None
        if delta.cached_tokens is not None:
            return self.tap(self._record(delta))
        self._output += delta.token_ids
        return self.tap(delta)

    def _record(self, delta: TokenDelta) -> TokenDelta:
        request, attempt = self._request, self._attempt
        if not attempt.lease.prefilled:
            attempt.first_output()
        if delta.token_ids:
            self._output += delta.token_ids
            self._tries.made_progress()
            self._flows = True
        if request.sampling.prompt_logprobs is not None:  # They are on the first delta, if on any.
            sampling = dataclasses.replace(request.sampling, prompt_logprobs=None)
            self._request = dataclasses.replace(request, sampling=sampling)
        if (cached := delta.cached_tokens) is None:
            return delta
        # A later leg would count what the first has cached.
        if self._past_first_leg or (cached := attempt.cached_tokens(cached)) is None:
            return delta._replace(cached_tokens=None)
        if self._resumed:  # The new worker's prompt held earlier output too.
            return delta._replace(cached_tokens=min(cached, len(request.token_ids)))
        if self._cached is None:
            self._cached, self._is_split = cached, "x-render-prefill-worker" in attempt.headers
            attempt.count_hit(cached)
        return delta if cached == delta.cached_tokens else delta._replace(cached_tokens=cached)

    def _ends_only_leg(self, delta: TokenDelta) -> bool:
        if delta.finish_reason is None:
            return False
        capabilities = self._attempt.lease.known.profile.capabilities
        return self._decoder.pauses or (
            legs.DELAYED not in capabilities
            and legs.ends_reasoning(self._as_sent().sampling, self._output)
        )

    def _as_sent(self) -> TokenRequest:
        return self._request.with_one_constraint(self._attempt.own_syntax)

    def _limit(self) -> int | None:
        return self._attempt.lease.known.backend.max_tokens(self._request)

    def _is_full(self) -> bool:
        """Whether the output has reached its limit, so that nothing is left to ask for."""
        done, context = len(self._output), self._attempt.lease.known.profile.max_model_len
        limits = (self._request.sampling.max_tokens, self._limit())
        return done > 0 and (done in limits or len(self._request.token_ids) + done == context)

    async def _fail_over(self, fault: WorkerFault) -> None:
        was_full = not self._output and self._attempt.excused(fault).status == 429
        self._tries.count(self._attempt, fault)
        request = legs.remainder(self._request, self._output)
        weights = self._attempt.lease.known.profile.weights
        try:
            if self._output and weights is None:
                raise Unavailable("its engine does not say which weights it has")
            needs = dataclasses.replace(
                needs_of(request, self._needs.digest) if self._output else self._needs,
                has_text=False,
                weights=weights if self._output else None,
                like=self._attempt.worker if self._output else None,
            )
            started = await self._tries.start(request, needs)
        except ServeError as error:
            if was_full or isinstance(error, Quarantined | NotFound):
                raise
            why = f"mid-stream failover failed: {error.message}"
            raise Unavailable(f"the worker failed ({fault}), and {why}") from error
        assert not isinstance(started, RelayedReply)
        self._attempt, self._decoder = started
        self._resumed, self._flows = bool(self._output), False
        if not self._resumed:
            self._prompt_at = self._attempt.lease
        metrics.FAILOVERS.inc()
        if self._closed:
            self._attempt.close()


async def _chained(first: TokenDelta, rest: AsyncIterator[TokenDelta]) -> AsyncIterator[TokenDelta]:
    yield first
    async for delta in rest:
        yield delta
