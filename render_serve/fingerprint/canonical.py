"""The one way in which a fingerprint turns a value into bytes, and bytes into a hash."""

import hashlib
import json
from typing import Any


def json_text(value: Any, *, sort_keys: bool = True) -> str:
    """Compact JSON with the fewest escapes. Half a surrogate pair stays a `\\uXXXX` escape."""
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), sort_keys=sort_keys)
    return text.encode("utf-8", "backslashreplace").decode()


def hash_value(value: Any) -> str:
    return hashlib.sha256(json_text(value).encode()).hexdigest()
