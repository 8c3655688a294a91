"""Where one request's time went. Each layer adds its stages; the log and the spans read them.

Times are `perf_counter`'s. Nothing here may hold a caller's text, or a worker's.
"""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from time import perf_counter
from typing import Any

from render_serve.api.metrics import INTER_TOKEN_SECONDS, observe_first_token
from render_serve.pipeline.generation import Progress
from render_serve.protocol.errors import ServeError
from render_serve.protocol.reply import Usage

_MOST_STAGES = 2048  # A long stream may fail over, or be preempted, any number of times.
_MOST_WORKERS = 8
_observe_gap = INTER_TOKEN_SECONDS.observe


class Stage:
    """A stretch of a request's time. One that is never finished lasts to the request's end."""

    end = 0.0
    parent: "Stage | None" = None
    failure: str | None = None

    def __init__(self, name: str, sequence: str = "") -> None:
        self.name, self.sequence, self.start = name, sequence, perf_counter()

    def finish(self, at: float = 0.0) -> None:
        """A second call does nothing."""
        if not self.end:
            self.end = max(at, self.start) if at else perf_counter()


class Visit(Stage):
    """A stage that another server works on."""

    url = ""
    status = 0  # Until it has answered.
    mode: str | None = None
    reason: str | None = None  # Why the mode is text.
    headers: Mapping[str, str] = {}  # They put that server's spans under this stage's.


class Decode(Progress):
    """One sequence, from its first token to its latest. Both times are 0 before the first."""

    start = end = 0.0

    def heard(self, tokens: int) -> None:
        """Tokens that come together share the wait for them."""
        if not tokens:
            return
        now = perf_counter()
        if self.end:
            _observe_gap(now - self.end, tokens)
        else:
            self.start = now
            current_timeline().heard_token(now)
        self.end = now


class Timeline:
    end = first_token = 0.0
    model: str | None = None
    usage: Usage | None = None  # Of the sequences that an engine has admitted.
    # What is known without `usage`: the prompt that was rendered, or a relayed reply's counts.
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    cache_break: str | None = None
    failure: str | None = None  # The kind of error, never its message.
    error_status = 0  # What that error stands for, which a stream's own 200 does not show.
    client_left = False
    headers_for: Callable[[Visit], Mapping[str, str]] | None = None  # Set if it is traced.

    def __init__(self) -> None:
        self.start = perf_counter()
        self.stages: list[Stage] = []
        self.decodes: list[Decode] = []

    def begin(self, name: str, sequence: str = "") -> Stage:
        """`sequence` tells apart the sequences of a request, which run side by side."""
        stage = Stage(name, sequence)
        if len(self.stages) < _MOST_STAGES:
            self.stages.append(stage)
        return stage

    def visit(self, name: str, url: str, sequence: str = "", parent: Stage | None = None) -> Visit:
        visit = Visit(name, sequence)
        visit.url, visit.parent = url, parent
        if len(self.stages) < _MOST_STAGES:
            self.stages.append(visit)
            if self.headers_for is not None:
                visit.headers = self.headers_for(visit)
        return visit

    def decode(self) -> Decode:
        self.decodes.append(decode := Decode())
        return decode

    def fail(self, error: Exception) -> None:
        self.failure = type(error).__name__
        self.error_status = error.status if isinstance(error, ServeError) else 500

    def heard_token(self, now: float) -> None:
        if not self.first_token:
            self.first_token = now
            observe_first_token(now - self.start)

    def summary(self) -> dict[str, Any]:
        """The log's fields, once the request has ended. What is not known is left out."""
        spent: dict[str, dict[str, float]] = {}
        tries: dict[str, list[Visit]] = {}
        prefills: list[Visit] = []
        for stage in self.stages:
            each = spent.setdefault(stage.name, {})
            seconds = (stage.end or self.end) - stage.start
            each[stage.sequence] = each.get(stage.sequence, 0.0) + seconds
            if isinstance(stage, Visit) and stage.name == "try":
                tries.setdefault(stage.sequence, []).append(stage)
            elif isinstance(stage, Visit) and stage.name == "prefill":
                prefills.append(stage)
        last, usage = [visits[-1] for visits in tries.values()], self.usage
        most_tries = max(map(len, tries.values()), default=0)
        fields: dict[str, Any] = {
            "model": self.model and self.model[:200],
            "worker": _distinct([visit.url for visit in last]),
            "prefill_worker": _distinct([visit.url for visit in prefills if not visit.failure]),
            "mode": _distinct([visit.mode for visit in last]),
            "reason": _distinct([visit.reason for visit in last]),
            "tries": most_tries if most_tries > 1 else None,
            "prompt_tokens": usage.prompt_tokens if usage else self.prompt_tokens,
            "cached_tokens": usage.cached_tokens if usage else self.cached_tokens,
            "output_tokens": usage.completion_tokens if usage else self.output_tokens,
            "cache_break": self.cache_break,
        }
        if self.stages:
            fields["read_ms"] = milliseconds(self.stages[0].start - self.start)
        for name in ("render", "admit", "queue", "prefill"):
            if name in spent:  # Of the sequence that took longest.
                fields[f"{name}_ms"] = milliseconds(max(spent[name].values()))
        if self.first_token:
            fields["ttft_ms"] = milliseconds(self.first_token - self.start)
            last_token = max(decode.end for decode in self.decodes)
            fields["decode_ms"] = milliseconds(last_token - self.first_token)
        fields["finish"], fields["error_type"] = self._finish(), self.failure
        return {name: value for name, value in fields.items() if value is not None}

    def _finish(self) -> str | None:
        reasons = [decode.finish_reason for decode in self.decodes]
        if self.failure:
            return "error"
        if self.client_left and not (reasons and all(reasons)):
            return "client_left"
        return _distinct(sorted(filter(None, reasons)))


def milliseconds(seconds: float) -> float:
    return round(seconds * 1000, 2)


def _distinct(values: list[Any]) -> str | None:
    return ",".join([*dict.fromkeys(filter(None, values))][:_MOST_WORKERS]) or None


request_timeline: ContextVar[Timeline | None] = ContextVar("request_timeline", default=None)


def current_timeline() -> Timeline:
    """Outside a request, one that nobody reads."""
    return request_timeline.get() or Timeline()
