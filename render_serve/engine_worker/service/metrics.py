"""The engine's metrics. They have vLLM's names, so its dashboards and autoscalers work."""

from collections.abc import Callable

from prometheus_client import Counter, Gauge, Histogram

from render_serve.engine_worker.service.messages import EngineFacts, Totals
from render_serve.protocol.worker import Load

_LABELS = ("model_name", "engine")
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)

_RUNNING = Gauge("vllm:num_requests_running", "Sequences that hold KV blocks.", _LABELS)
_WAITING = Gauge("vllm:num_requests_waiting", "Sequences that wait their turn.", _LABELS)
_USAGE = Gauge("vllm:kv_cache_usage_perc", "The share of KV blocks in use, 0 to 1.", _LABELS)
_CONFIG = Gauge(
    "vllm:cache_config_info", "The KV cache's shape.", ("block_size", "num_gpu_blocks", "engine")
)
_QUERIES = Counter("vllm:prefix_cache_queries", "Prompt tokens looked up in the cache.", _LABELS)
_HITS = Counter("vllm:prefix_cache_hits", "Prompt tokens found in the cache.", _LABELS)
_PROMPT = Counter("vllm:prompt_tokens", "Prompt tokens, cached or not.", _LABELS)
_GENERATED = Counter("vllm:generation_tokens", "Tokens generated.", _LABELS)
_PREEMPTIONS = Counter("vllm:num_preemptions", "Sequences that had to give way.", _LABELS)
_ENDED = Counter("vllm:request_success", "Sequences that ended.", (*_LABELS, "finished_reason"))
_FIRST_TOKEN = Histogram(
    "vllm:time_to_first_token_seconds", "From admission to a token.", _LABELS, buckets=_SECONDS
)
_LATENCY = Histogram(
    "vllm:e2e_request_latency_seconds", "From admission to the end.", _LABELS, buckets=_SECONDS
)

_TILES = Counter(
    "render_serve_worker_image_tiles",
    "Tiles that the vision tower encoded, or that a sequence did not need it for.",
    ("outcome",),
)
REFUSALS = Counter(
    "render_serve_worker_refusals", "Sequences that the worker turned away.", ("reason",)
)


class EngineMetrics:
    def __init__(self, model_name: str, facts: EngineFacts, load: Callable[[], Load]) -> None:
        self._labels = labels = (model_name, "0")
        _RUNNING.labels(*labels).set_function(lambda: load()["running"])
        _WAITING.labels(*labels).set_function(lambda: load()["waiting"])
        _USAGE.labels(*labels).set_function(lambda: load()["kv_usage"])
        _CONFIG.labels(facts.block_size, facts.num_blocks, "0").set(1)
        self._seen = Totals()
        if facts.has_images:
            self._encoded, self._skipped = _TILES.labels("encoded"), _TILES.labels("skipped")
        self._preemptions = _PREEMPTIONS.labels(*labels)
        self._generated = _GENERATED.labels(*labels)
        self._prompts = (_QUERIES.labels(*labels), _PROMPT.labels(*labels))
        self._hits = _HITS.labels(*labels)

    def stepped(self, tokens: int, totals: Totals) -> None:
        self._generated.inc(tokens)
        seen, self._seen = self._seen, totals
        if fresh := totals.preemptions - seen.preemptions:
            self._preemptions.inc(fresh)
        if fresh := totals.encoded_tiles - seen.encoded_tiles:
            self._encoded.inc(fresh)
        if fresh := totals.skipped_tiles - seen.skipped_tiles:
            self._skipped.inc(fresh)

    def began(self, prompt_len: int, cached_tokens: int, seconds: float) -> None:
        for counter in self._prompts:
            counter.inc(prompt_len)
        self._hits.inc(cached_tokens)
        _FIRST_TOKEN.labels(*self._labels).observe(seconds)

    def ended(self, reason: str, seconds: float) -> None:
        _ENDED.labels(*self._labels, reason).inc()
        _LATENCY.labels(*self._labels).observe(seconds)
