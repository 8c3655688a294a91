"""A render fingerprint: named parts, each with its own hash, under one digest."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any


def hash_value(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class Manifest:
    parts: Mapping[str, str]
    complete: bool = True  # False: equality cannot be established, so it matches nothing.

    @cached_property
    def digest(self) -> str:
        return hash_value(dict(self.parts))

    def to_json(self) -> dict[str, Any]:
        """The value of `render_fingerprint` in `/server_info`, and of an exported file."""
        return {"digest": self.digest, "complete": self.complete, "parts": dict(self.parts)}
