"""llama.cpp's `/completion`."""

import datetime
from collections.abc import Callable, Sequence

import msgspec

from render_serve.backends.backend import (
    Backend,
    TokenCall,
    Unaskable,
    dumps,
    positive,
    require_openai,
)
from render_serve.backends.client import JsonReply
from render_serve.backends.profile import Profile
from render_serve.backends.sampling import shared_sampling
from render_serve.backends.streams import Count, EventDecoder
from render_serve.dialects.registry import CHAT
from render_serve.pipeline.model import ServedModel
from render_serve.protocol.conversation import Json
from render_serve.protocol.engine import FinishReason, TokenDelta, TokenRequest


class LlamaCpp(Backend):
    name, owner = "llama.cpp", "llamacpp"
    compiles_all_tools = True
    load_gauges = ("llamacpp:requests_processing", "llamacpp:requests_deferred")
    reuses_connections = False  # It hangs up after a stream, without saying that it will.

    async def identify(self) -> bool:
        props = (await self.transport.ask(self.url, "/props")).fields
        if found := isinstance(settings := props.get("default_generation_settings"), dict):
            self.info, self.max_model_len = props, positive(settings.get("n_ctx"))
        return found

    async def render(self, path: str, body: Json, date: datetime.date) -> JsonReply:
        require_openai(path)
        text, add_special = body.get("prompt"), body.get("add_special_tokens") is not False
        if path == CHAT.path:
            answer = self.accepted(await self.transport.ask(self.url, "/apply-template", body))
            # Its chat route strips the template's BOS, and lets the tokenizer put it back.
            text, add_special = answer.fields.get("prompt"), True
        if not isinstance(text, str):
            raise Unaskable("it can be asked about one text prompt only")
        request = {"content": text, "add_special": add_special, "parse_special": True}
        return await self.transport.ask(self.url, "/tokenize", request)

    async def describe(self, model: ServedModel) -> Profile:
        self._renderer = model.renderer
        info, length = self.info, self.max_model_len
        path = info.get("model_path")
        return Profile(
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
            body["json_schema"] = sampling.structured_outputs.schema
        return TokenCall("/completion", dumps(body), _Decoder(sampling.stop_token_ids, self._spell))

    def _spell(self, text: str) -> list[int]:
        """IDs for text in the middle of a sequence, where no leading space may be added."""

        def encode(piece: str) -> list[int]:
            return [*map(int, self._renderer.encoder.encode(piece, add_special_tokens=False).ids)]

        lead, ids = encode("\n"), encode("\n" + text)
        return ids[len(lead) :] if ids[: len(lead)] == lead else encode(text)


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
    def __init__(
        self, stop_token_ids: tuple[int, ...], spell: Callable[[str], Sequence[int]]
    ) -> None:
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
