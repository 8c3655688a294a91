"""A tool call's arguments and ID, in the form that a template reads."""

import hashlib
import json
import string
from typing import Any

import msgspec

from render_serve.protocol.conversation import Json, ToolCall
from render_serve.render.adapt.plan import Notes, Plan

RAW_KEY = "raw_arguments"

_ALPHABET = string.ascii_letters + string.digits
_decode = msgspec.json.Decoder().decode
to_json = json.JSONEncoder(ensure_ascii=False).encode  # Writes as the `tojson` filter does.


def parse_object(arguments: Any) -> Json | None:
    """None unless `arguments` is an object, or JSON text for one."""
    if isinstance(arguments, str):
        try:
            arguments = _decode(arguments)
        except (ValueError, RecursionError):
            try:  # Python's own reader also takes NaN, 1e999 and half a surrogate pair.
                arguments = json.loads(arguments)
            except (ValueError, RecursionError):
                return None
    return arguments if isinstance(arguments, dict) else None


def fit_arguments(call: ToolCall, plan: Plan, notes: Notes) -> Json | str:
    sent = call.arguments
    parsed = parse_object(sent)
    if parsed is not None:
        if plan.arguments == "object":
            return parsed
        if isinstance(sent, str):
            return sent  # As the model wrote it, so that its cached tokens match.
        return to_json(parsed) if plan.arguments == "text" else parsed
    text = "" if sent is None else sent if isinstance(sent, str) else to_json(sent)
    if not text.strip():
        notes.setdefault("arguments_empty", f"The empty arguments of {call.name} became {{}}.")
        parsed = {}
    else:
        kept = "as they are" if plan.verbatim_arguments else f"as the value of {RAW_KEY!r}"
        notes.setdefault(
            "arguments_not_object",
            f"The arguments of {call.name} are not a JSON object. They are shown {kept}.",
        )
        if plan.verbatim_arguments:
            return text
        parsed = {RAW_KEY: text}
    return to_json(parsed) if plan.arguments == "text" else parsed


def plain_id(sent: str) -> str:
    """Nine letters and digits that depend only on `sent`, so that every turn gets the same."""
    digest = hashlib.sha256(sent.encode(errors="surrogatepass")).digest()
    return "".join(_ALPHABET[byte % len(_ALPHABET)] for byte in digest[:9])
