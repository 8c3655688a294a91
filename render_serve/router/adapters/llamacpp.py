"""llama.cpp's `/completion`."""

from collections.abc import Callable, Sequence

import msgspec

from render_serve.protocol.engine import FinishReason, TokenDelta, TokenRequest
from render_serve.router.adapters.base import (
    Adapter,
    TokenCall,
    dumps,
    json_schema,
    positive,
    shared_sampling,
)
from render_serve.router.adapters.events import Count, EventDecoder
from render_serve.router.probing.peer import Peer
from render_serve.router.profile import Profile
from render_serve.router.transport import Transport

# The IDs that continue a sequence with this text.
Speller = Callable[[str], Sequence[int]]


class LlamaCppAdapter(Adapter):
    load_gauges = ("llamacpp:requests_processing", "llamacpp:requests_deferred")
    reuses_connections = False  # It hangs up after a stream, without saying that it will.

    def __init__(self, peer: Peer, transport: Transport, spell: Speller) -> None:
        super().__init__(peer, transport)
        self._spell = spell

    async def describe(self) -> Profile:
        info, length = self.peer.info, self.peer.max_model_len
        path = info.get("model_path")
        return Profile(
            engine="llama.cpp",
            model_names=self.peer.models,
            capabilities=frozenset({"structured_outputs", "logit_bias"}),
            max_model_len=length,
            cache_tokens=length and length * (positive(info.get("total_slots")) or 1),
            weights=f"llama.cpp:{path}" if path else None,
        )

    def call(self, request: TokenRequest, whole_cache: bool) -> TokenCall:
        sampling = request.sampling
        body = {
            **shared_sampling(sampling),
            "prompt": request.token_ids,
            "n_predict": self.max_tokens(request) or -1,
            "top_k": max(sampling.top_k, 0),
            "repeat_penalty": sampling.repetition_penalty,
            "logit_bias": list(sampling.logit_bias.items()),
            # Its seeds have 32 bits, and the last of them asks for a random one.
            "seed": -1 if sampling.seed is None else sampling.seed % 0xFFFF_FFFF,
            "return_tokens": True,
            "stream": True,
        }
        if sampling.structured_outputs is not None:
            body["json_schema"] = json_schema(sampling.structured_outputs)
        return TokenCall("/completion", dumps(body), _Decoder(sampling.stop_token_ids, self._spell))


class _Timings(msgspec.Struct):
    cache_n: int = -1


class _Event(msgspec.Struct):
    stop: bool = False
    content: str = ""
    tokens: list[Count] = []
    tokens_predicted: Count = 0
    stop_type: str | None = None
    timings: _Timings | None = None


class _Decoder(EventDecoder[_Event]):
    def __init__(self, stop_token_ids: tuple[int, ...], spell: Speller) -> None:
        super().__init__(_Event)
        self._stop_token_ids = stop_token_ids
        self._spell = spell
        self._seen = 0

    def read(self, event: _Event | None) -> TokenDelta | None:
        if event is None:
            return None
        if event.stop:
            self.done = True
            cached = event.timings.cache_n if event.timings else -1
            reason: FinishReason = "length" if event.stop_type == "limit" else "stop"
            return TokenDelta([], reason, cached_tokens=cached if cached >= 0 else None)
        ids: Sequence[int] = event.tokens
        # It sends no event for a token that ends inside a character, only the text of it later.
        if event.tokens_predicted - self._seen > len(ids) and event.content:
            ids = self._spell(event.content)
        self._seen = event.tokens_predicted
        # It has no stop IDs. The stream is cut here, and hanging up ends the sequence.
        for position, token in enumerate(ids):
            if token in self._stop_token_ids:
                return TokenDelta(ids[: position + 1], "stop", token)
        return TokenDelta(ids) if ids else None
