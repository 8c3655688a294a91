"""What we ask of every engine. The defaults suit one that serves OpenAI's routes as vLLM does."""

import contextlib
import datetime
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import orjson

from render_serve.backends.client import JsonReply, ProbeError, Transport, WorkerFault, loose_json
from render_serve.backends.image_probes import Expansion
from render_serve.backends.listing import Listing, cards_in, read_listing
from render_serve.backends.prediction import Imitation
from render_serve.backends.profile import LoadReport, Profile
from render_serve.backends.streams import EventDecoder, Misexpanded
from render_serve.dialects.registry import CHAT, COMPLETIONS
from render_serve.dialects.tokens.writer import DATE_HEADER, json_with_ids
from render_serve.fingerprint.differences import printable
from render_serve.fingerprint.manifest import Manifest
from render_serve.pipeline.model import ServedModel
from render_serve.pipeline.overflow import reports_overflow
from render_serve.pipeline.probes import Probe
from render_serve.protocol.conversation import Json
from render_serve.protocol.engine import TokenRequest
from render_serve.protocol.errors import ServeError, refuse
from render_serve.protocol.rendered import Feature, Segment, TokenIds
from render_serve.reply.bounds.fields import ENGINE_ARGS, TRANSFER_FIELDS, check_relayed

# vLLM answers 403 on its render routes unless it was started with --enable-scale-out.
_NO_ROUTE = (403, 404, 405, 501)
# With a KV connector, vLLM would take its prompt from the transfer parameters.
_NOT_RENDERED = ("stream", "stream_options", *ENGINE_ARGS, *TRANSFER_FIELDS)
_REPLY_ROOM = 17  # A stock engine may keep room for the reply, which is 16 tokens by default.
_FEW_TOKENS = 2048  # Printing these again takes less than gathering their segments.
_IMAGE_PROBE_S = 30.0  # It may queue behind other requests, as no probe of text does.


class Unprobeable(ProbeError):
    """The server answers, but has no route that shows its token IDs."""


class Refused(Exception):
    """It would not render this one request. The message is its own, and may quote the request."""


class Crashed(Refused):
    """It answered with a server error, which may not happen next time."""


class Unaskable(Refused):
    """None of its routes would show what it makes of this request."""


class Failed(Refused):
    """It failed at images, which no other probe can make up for."""


class Late(Unaskable):
    """It was too busy for a probe of images. That says nothing of how it expands them."""


class TokenCall(NamedTuple):
    path: str
    body: bytes
    decoder: EventDecoder[Any]


class Backend(ABC):
    """Another server, as its status routes show it. Made anew each time that it is inspected."""

    name: str  # As in `--worker URL,engine=NAME`.
    owner: str | None = None  # The `owned_by` of its models at /v1/models.
    load_gauges: tuple[str, ...] = ()  # They add up to its running and waiting requests.
    excuses: re.Pattern[str] | None = None  # The words of a 5xx that it sends in good health.
    reuses_connections = True
    compiles_all_tools = False  # In text mode it builds a grammar of tools that are not forced too.
    reads_structured_outputs = True  # In text mode. One that refuses the field has read it.
    takes_date = False  # False: it renders by its own clock, in its own time zone.
    tokenize_ignores: tuple[str, ...] = ("truncate_prompt_tokens",)
    loads_adapters = True  # It may gain some as it runs, which its model cards show.
    renders = True  # False once it has shown that it has no render route for chats.
    was_late = False  # True once it has been too busy for a probe of images.
    how_to_enable = ""  # Its render routes.
    takes_images = False  # `call` sends them. Whether this server can have them is a capability.
    renders_images = False  # `ids` shows a chat's images expanded, and runs no model for that.
    bad_image: re.Pattern[str] | None = None  # The words of a 5xx that a request's images cause.
    # To advise an operator when probes differ: the `--match` that imitates it, or else its loader.
    match: str | None = None
    loads_with_transformers = False

    def __init__(self, transport: Transport, url: str, info: Json, cards: Sequence[Json]) -> None:
        self.transport, self.url, self.info = transport, url, info
        self.card = cards[0] if cards else {}
        # Requests to it name the first of `models`.
        listed = cards or [{"id": info.get("model")}]
        self.models, self.adapters = read_listing(listed, self.loads_adapters)
        self.own_adapter: str | None = None  # Requests that name no adapter are for this one.
        self.max_model_len = positive(self.card.get("max_model_len"))
        self.manifest: Manifest | None = None

    @property
    def model(self) -> str:
        return self.models[0] if self.models else ""

    def name_for(self, request: TokenRequest) -> str:
        """The `model` by which it knows the request's weights."""
        return self.model if request.adapter is None else self.adapter_as_model(request.adapter)

    def adapter_as_model(self, adapter: str) -> str:
        return adapter

    def prefer(self, names: Sequence[str], own_adapter: str | None = None) -> None:
        """From now on, requests ask for the model that the router knows by `names`."""
        self.own_adapter = own_adapter
        if own_adapter is None:
            self.models = tuple(sorted(self.models, key=lambda name: name not in names))
        else:
            self.models, self.adapters = (self.adapter_as_model(own_adapter),), {}

    async def listing(self) -> Listing | None:
        """What it serves by now. None if it does not say. Raises `WorkerFault`."""
        cards = cards_in(await self.transport.json(self.url + "/v1/models"))
        return read_listing(cards, self.loads_adapters) if cards else None

    @property
    def longest_prompt(self) -> int | None:
        return self.max_model_len and self.max_model_len - _REPLY_ROOM

    def owns_card(self) -> bool:
        return self.owner is not None and self.card.get("owned_by") == self.owner

    async def identify(self) -> bool:
        """Reads what else it says of itself, and tells whether that shows it to be this engine."""
        return False

    @abstractmethod
    async def describe(self, model: ServedModel) -> Profile:
        """All but the grade. Raises `WorkerFault`."""

    @abstractmethod
    def call(self, request: TokenRequest, whole_cache: bool) -> TokenCall:
        """`whole_cache` is false while the index lacks blocks that the worker's events assume."""

    async def poll(self) -> LoadReport:
        """Raises `WorkerFault` unless the worker is ready for requests."""
        await self.transport.get(self.url + "/health")
        if not self.load_gauges:
            return LoadReport()
        try:
            text = await self.transport.get(self.url + "/metrics")
        except WorkerFault:  # They are optional, and llama.cpp answers only between batches.
            return LoadReport()
        requests = sum(float(value) for name in self.load_gauges for value in _samples(text, name))
        started = min(_samples(text, "process_start_time_seconds"), default=None)
        return LoadReport(int(requests), boot_id=started.decode() if started else None)

    def check_text(self, body: Json) -> None:
        """Raises `RenderError` if the caller's own body would harm it, or lose its constraint."""
        if body.get("structured_outputs") and not self.reads_structured_outputs:
            refuse("structured_outputs", f"cannot be sent as IDs here, and {self.name} ignores it")
        check_relayed(body, compiles_all_tools=self.compiles_all_tools)

    def is_blameless(self, message: str) -> bool:
        """Whether an error that it labels as its own is about the request, or about its load."""
        return self.blames_request(message) or bool(self.excuses and self.excuses.search(message))

    def blames_request(self, message: str) -> bool:
        """Whether any other worker would give that error too."""
        return reports_overflow(message) or self.blames_image(message)

    def blames_image(self, message: str) -> bool:
        return bool(self.bad_image and self.bad_image.search(message))

    def max_tokens(self, request: TokenRequest) -> int | None:
        """Stock engines refuse a limit past their context, and default to a short one."""
        wanted = request.sampling.max_tokens
        if self.max_model_len is None:
            return wanted
        room = self.max_model_len - len(request.token_ids)
        return room if wanted is None else min(wanted, room)

    async def ids(self, probe: Probe, date: datetime.date) -> list[int]:
        """The IDs that it makes of a body's first prompt. Raises `Refused` or `ProbeError`."""
        if isinstance(probe, Expansion):
            return await self._expanded_ids(probe.request)
        body = {k: v for k, v in probe.body.items() if k not in _NOT_RENDERED}
        if self.models and body.get("model") not in self.models:
            body["model"] = self.model
        if probe.feature is Feature.IMAGES and self.renders_images:
            body["mm_payload"] = "none"  # Or it sends the pixels back, as tensors.
            data = await self._post_images(probe.path + "/render", dumps(body), Refused)
            answer = loose_json(data)
        else:
            answer = self.accepted(await self.render(probe.path, body, date)).value
        value = _first_of_batch(answer, dict)
        for key in ("token_ids", "input_ids", "tokens") if isinstance(value, dict) else ():
            ids = _first_of_batch(value.get(key), list)
            if isinstance(ids, list) and _are_ids(ids):
                return ids
        raise Unprobeable(f"{self.url} answered a render request with no token IDs")

    async def _expanded_ids(self, request: TokenRequest) -> list[int]:
        if not self.takes_images:
            raise Unaskable(f"{self.name} takes no images beside token IDs")
        if not isinstance(found := await self.expanded(request), int):
            return list(found)
        if found != len(request.token_ids):
            raise Failed(f"its prompt has {found} tokens, and not {len(request.token_ids)}")
        ids: list[int] = request.token_ids.tolist()
        return ids

    async def expanded(self, request: TokenRequest) -> Sequence[int] | int:
        """The prompt that it runs for a request with images, or its length. Raises `Refused`."""
        path, body, decoder = self.call(request, whole_cache=True)
        decoder.expected = request.token_ids
        try:
            with contextlib.suppress(Misexpanded):
                decoder.feed(await self._post_images(path, body))
        except (ServeError, WorkerFault) as error:
            is_busy = self.excuses and self.excuses.search(error.message)
            raise (self._late if is_busy else Failed)(printable(str(error))) from error
        if decoder.prompt_seen is None:
            raise Failed("it does not say what it made of the images")
        return decoder.prompt_seen

    async def _post_images(self, path: str, body: bytes, refusal: type[Refused] = Failed) -> bytes:
        """Only a lost connection is a `ProbeError`: one that fails here is of use for text."""
        timeout_s = max(self.transport.timeout_s, _IMAGE_PROBE_S)
        try:
            status, data = await self.transport.fetch(self.url + path, body, None, timeout_s)
        except WorkerFault as fault:
            if fault.kind != "silent":
                raise ProbeError(f"cannot reach {self.url}: {printable(str(fault))}") from fault
            raise self._late(f"it gave no answer in {timeout_s:g} s") from fault
        if status in _NO_ROUTE:
            raise Unaskable(f"images need its {path}{self.how_to_enable}")
        if status != 200:
            kind = self._late if status in (429, 503) else refusal
            raise kind(JsonReply(status, loose_json(data)).complaint)
        return data

    def _late(self, message: str) -> Late:
        self.was_late = True
        return Late(message)

    async def render(self, path: str, body: Json, date: datetime.date) -> JsonReply:
        headers = {DATE_HEADER: date.isoformat()} if self.takes_date else None
        answer = await self.transport.ask(self.url, path + "/render", body, headers)
        if answer.status == 400 and path == CHAT.path and body.get("tools"):
            # Without a tool parser vLLM refuses to render tools, but still counts them.
            counted = await self.tokenize(body)
            return counted if counted.status == 200 else answer
        if answer.status not in _NO_ROUTE:
            return answer
        require_openai(path)
        self.renders &= path != CHAT.path
        for name in self.tokenize_ignores:
            if body.get(name) is not None:
                raise Unaskable(
                    f"it has no render route, and /tokenize ignores {name}{self.how_to_enable}"
                )
        return await self.tokenize(body)

    async def tokenize(self, body: Json) -> JsonReply:
        return await self.transport.ask(self.url, "/tokenize", body)

    def predict(self, probe: Probe, date: datetime.date, files: Imitation) -> list[int]:
        """What `ids` would give if this engine had our files. `RenderError` is its refusal.

        It runs in a thread, on live requests too, whose bodies our own reader has accepted.
        `Unaskable` says that it cannot tell.
        """
        if probe.path == CHAT.path and files.renderer.templates:
            return self.predict_chat(probe, date, files)
        return self._like_vllm(probe, date, files)

    def predict_chat(self, probe: Probe, date: datetime.date, files: Imitation) -> list[int]:
        """The same for a chat body and a template, which is where engines have their habits."""
        return self._like_vllm(probe, date, files)

    def _like_vllm(self, probe: Probe, date: datetime.date, files: Imitation) -> list[int]:
        if not self.renders:  # /tokenize has no such field.
            probe = probe._replace(body={k: v for k, v in probe.body.items() if k != "tool_choice"})
        return files.like_vllm(probe, date)

    def accepted(self, answer: JsonReply) -> JsonReply:
        if answer.status in _NO_ROUTE:
            raise Unprobeable(
                f"{self.url} has no route that shows its token IDs{self.how_to_enable}"
            )
        if answer.status != 200:
            raise (Crashed if answer.status >= 500 else Refused)(answer.complaint)
        return answer

    async def pieces(self, ids: Iterable[int]) -> dict[int, str]:
        """The text of each ID, or nothing if the server will not detokenize."""
        pieces = {}
        for token_id in ids:
            body = {"tokens": [token_id], "skip_special_tokens": False}
            reply = (await self.transport.ask(self.url, "/detokenize", body)).fields
            text = next((reply[key] for key in ("prompt", "text", "content") if key in reply), None)
            if not isinstance(text, str):
                break
            pieces[token_id] = text
        return pieces


def require_openai(path: str) -> None:
    if path not in (CHAT.path, COMPLETIONS.path):
        raise Unaskable(f"it has no {path}/render")


def _are_ids(values: list[Any]) -> bool:
    return set(map(type, values)) <= {int} and max(map(abs, values), default=0) < 1 << 63


def _first_of_batch(value: Any, item: type) -> Any:
    return value[0] if isinstance(value, list) and value and isinstance(value[0], item) else value


def strings(values: Any) -> tuple[str, ...]:
    return tuple(v for v in values if isinstance(v, str)) if isinstance(values, list) else ()


def _samples(text: bytes, name: str) -> list[bytes]:
    pattern = rb"\n%s(?:\{[^\n]*\})? (\d{1,15}(?:\.\d+)?(?:e\+?0?\d)?)\s" % name.encode()
    return re.findall(pattern, b"\n" + text)


def positive(value: Any) -> int | None:
    return value if type(value) is int and value > 0 else None


def dumps(body: Json) -> bytes:
    return orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY)


def unexpanded_ids(request: TokenRequest) -> TokenIds:
    """The prompt for an engine that puts each image's tokens in its placeholder's place."""
    ids, pieces, done = request.token_ids, [], 0
    for image in request.images:
        pieces += [ids[done : image.start], np.array(image.unexpanded, ids.dtype)]
        done = image.end
    return np.concatenate([*pieces, ids[done:]]) if pieces else ids


def dumps_with_prompt(body: Json, request: TokenRequest) -> bytes:
    """`body` holds `unexpanded_ids(request)`. Those of an earlier turn are not printed again."""
    ids, segments = request.token_ids, request.segments
    if len(ids) < _FEW_TOKENS or len(segments) < 2 or request.images:
        return dumps(body)
    key = next(key for key, value in body.items() if value is ids)
    rest = Segment(ids[sum([len(segment.ids) for segment in segments]) :])
    opening, *parts = json_with_ids({key: ids}, key, [*segments, rest])
    others = dumps({name: value for name, value in body.items() if name != key})
    return b"".join((others[:-1], b",", opening[1:], *parts))
