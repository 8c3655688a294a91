"""A finished sequence, for the parts of a router that keep or record what was sampled."""

import os
import zlib
from dataclasses import dataclass
from typing import Protocol

from render_serve.protocol.engine import TokenRequest
from render_serve.protocol.reply import Step


@dataclass(frozen=True, slots=True, kw_only=True)
class Rollout:
    reply_id: str
    request: TokenRequest  # With the prompt's IDs, its segments and its fingerprint.
    output: Step  # All its steps, joined. Its logprobs have no alternatives.
    # As the worker that finished it reports them, if it does.
    weights: str | None = None
    adapter_weights: str | None = None
    hides_call: bool = False  # Its last tokens begin a second call, which the caller never saw.


class RolloutSink(Protocol):
    """Both are called on the event loop, and must neither wait nor raise."""

    def record(self, rollout: Rollout) -> None:
        """Comes before the sequence's last bytes go to the caller."""

    def missed_text_mode(self) -> None:
        """A worker answered a request's text, so nobody here saw its tokens."""


def new_call_id(prefix: str) -> str:
    """It looks like any other, but ends in a checksum by which any router knows it as ours."""
    random = os.urandom(9).hex()
    return prefix + random + _checksum(random)


def own_call_id(call_id: str) -> str | None:
    """The part that `new_call_id` drew, if it made this ID. Clients may change the prefix."""
    random = call_id[-24:-6]
    return random if random and random.isascii() and call_id[-6:] == _checksum(random) else None


def _checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode()) & 0xFFFFFF:06x}"
