"""What the renderer returns."""

import datetime
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from render_serve.protocol.conversation import Notice
from render_serve.protocol.images import ImageSpan

# An array, because building a list of 40,000 ints costs more than a cached render.
TokenIds: TypeAlias = npt.NDArray[np.uint32]


class Feature(StrEnum):
    """Traits of a request on which other engines' renderers are known to disagree."""

    TEXT = "text"  # Every request has it.
    CHAT = "chat"
    COMPLETION = "completion"
    PARTS = "parts"
    DEVELOPER = "developer"
    LATE_SYSTEM = "late_system"
    TOOLS = "tools"
    TOOL_HISTORY = "tool_history"
    REASONING = "reasoning"
    CONTROL_TEXT = "control_text"
    PREFILL = "prefill"
    DOCUMENTS = "documents"
    TEMPLATE_KWARGS = "template_kwargs"
    TRUNCATION = "truncation"
    IMAGES = "images"  # Those that were rendered.
    MEDIA = "media"  # Any that was left out.


class SegmentHashes(NamedTuple):
    """The hashes of the KV blocks that end in a segment. They hold only after the same start."""

    before: int  # A digest of the salt and of the segments before this one.
    after: int  # The same, with this one.
    end: int  # How many IDs the prompt has up to this segment's end.
    chains: dict[tuple[int, int], bytes]  # Packed, by block size and where the first block starts.


@dataclass(slots=True, eq=False)
class Segment:
    """A stretch of a prompt that encoding cannot cross into. It keeps what is derived from it.

    The next turn of a conversation is made of the same objects, and so finds that work done.
    """

    ids: TokenIds
    text: str | None = None  # None for IDs that were given, such as the caller's or a BOS.
    json: bytes | None = None  # The IDs as the inside of a JSON array, once a reply needed that.
    hashes: SegmentHashes | None = None  # Once the router needed them.


class KeptPrefix(NamedTuple):
    """An earlier prompt and what was sampled after it. The new prompt starts with these IDs."""

    segments: Sequence[Segment]
    # How many messages it stands for, the last of them the assistant's. None for the caller's own
    # IDs, which are compared with the messages to find that out.
    messages: int | None = None


class MessageSpan(NamedTuple):
    """The tokens `[start:end]` of a message's own text, or of an assistant's whole reply."""

    path: str  # In the caller's body, such as `messages[2]`.
    role: str
    start: int
    end: int


class RenderStats(NamedTuple):
    template_s: float = 0.0
    encode_s: float = 0.0
    cached_tokens: int = 0


@dataclass(kw_only=True, eq=False)
class Rendered:
    ids: TokenIds
    text: str | None  # None for a prompt that arrived as token IDs.
    fingerprint: str | None  # None when the IDs are not exact, and so must not be forwarded.
    date: datetime.date
    warnings: tuple[Notice, ...] = ()
    features: frozenset[Feature] = frozenset()
    escaped: bool = False  # Whether control-token text was kept as text.
    uncounted_tokens: int = 0  # Trailing tokens that the format leaves out of usage.
    stats: RenderStats = RenderStats()
    segments: Sequence[Segment] = field(default=(), repr=False)  # Their IDs, joined, are `ids`.
    images: Sequence[ImageSpan] = field(default=(), repr=False)  # In order, and disjoint.
    kept_tokens: int = 0  # Leading IDs that are a `KeptPrefix`'s.
    # Both only on request. The mask has a 1 for each ID that the model would have sampled.
    assistant_tokens_mask: list[int] | None = field(default=None, repr=False)
    message_spans: Sequence[MessageSpan] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        self.segments = self.segments or (Segment(self.ids),)

    def __getstate__(self) -> dict[str, object]:
        """Segments are shared with this process's cache, and would double a pickle."""
        return vars(self) | {"segments": (Segment(self.ids),)}

    @cached_property
    def token_ids(self) -> list[int]:
        ids: list[int] = self.ids.tolist()
        return ids
