"""A finished sequence, for the parts of a router that keep or record what was sampled."""

from collections.abc import Mapping
from dataclasses import dataclass

from render_serve.protocol.call import Call
from render_serve.protocol.engine import TokenRequest
from render_serve.protocol.reply import Step


@dataclass(frozen=True, slots=True, kw_only=True)
class Rollout:
    reply_id: str
    call: Call
    request: TokenRequest  # With the prompt's IDs, its segments and its fingerprint.
    output: Step  # All its steps, joined.
    headers: Mapping[str, str]  # Its stream's, which say how it was served.
