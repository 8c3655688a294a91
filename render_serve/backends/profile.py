"""What the router knows of a worker, whatever its engine."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from render_serve.protocol.rendered import Feature

KV_TRANSFER = "kv_transfer"  # The capability to run one leg of a request that is split.
IMAGES = "images"  # The capability to take images beside token IDs.
# The same where text spells a control token, which an engine that tokenizes again would read.
ESCAPED_IMAGES = "escaped_images"


class Grade(StrEnum):
    MATCHED = "matched"  # It reports the router's digest, and checks each request's.
    STATED = "stated"  # The operator says that it has the router's digest.
    PROBED = "probed"  # A stock engine, graded feature by feature.
    COMPATIBLE = "compatible"  # The same, with differences that its engine's habits explain.
    MISMATCHED = "mismatched"
    UNPROBED = "unprobed"  # A stock engine that offers no way to compare IDs.
    OTHER_MODEL = "other_model"


class EventSource(NamedTuple):
    endpoint: str
    replay_endpoint: str | None = None
    topic: str = ""
    snapshots: bool = False


@dataclass(frozen=True, kw_only=True)
class Profile:
    ours: bool = False
    model: str | None = None  # The router's first name for what it serves. None: no model of its.
    adapters: Mapping[str, str | None] = field(default_factory=dict)  # Their reported paths.
    prefills_only: bool = False
    grade: Grade = Grade.UNPROBED
    explanation: str = ""
    digests: tuple[str, ...] = ()  # Those whose IDs it may be sent.
    features: Mapping[Feature, bool] = field(default_factory=dict)  # Which probes it passed.
    habits: Mapping[Feature, str] = field(default_factory=dict)  # How it differs, where it passed.
    accepts_text: bool = True
    escapes: bool = False
    capabilities: frozenset[str] = frozenset()
    not_with_images: frozenset[str] = frozenset()  # Those that its route for images lacks.
    waits_for_reasoning: bool = False  # It applies no constraint until the reasoning has ended.
    max_model_len: int | None = None
    cache_tokens: int | None = None
    weights: str | None = None  # None: unknown, so no mid-stream failover involves it.
    boot_id: str | None = None
    events: EventSource | None = None


class LoadReport(NamedTuple):
    """A healthy worker's account of itself. Zero stands for load that it does not report."""

    requests: int = 0
    prefill_tokens: int = 0
    boot_id: str | None = None
    next_event_seq: int = 0
