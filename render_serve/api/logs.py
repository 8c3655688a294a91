"""Log records as single lines that no caller's text can break, each with its request's ID."""

import datetime
import json
import logging
import os
import re
import sys
import traceback
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from render_serve.api.server_options import ServerOptions
from render_serve.fingerprint.differences import printable

_REQUEST_ID = re.compile(rb"[!-~]{1,200}")
_TRACEPARENT = re.compile(rb"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")
_TRACESTATE = re.compile(rb"[ -~]{1,512}")
_NEEDS_QUOTES = re.compile(r'[\s"=]')
_spare_ids: list[str] = []

trace_headers: ContextVar[dict[str, str]] = ContextVar("trace_headers")


def _make_ids() -> list[str]:
    _spare_ids.extend(os.urandom(16 * 64).hex(" ", 16).split())
    return _spare_ids


def read_trace(headers: Mapping[bytes, bytes]) -> dict[str, str]:
    """The caller's tracing headers, where they are safe to repeat. Always has `x-request-id`."""
    given = headers.get(b"x-request-id")
    if given is not None and _REQUEST_ID.fullmatch(given):
        trace = {"x-request-id": given.decode()}
    else:
        trace = {"x-request-id": (_spare_ids or _make_ids()).pop()}
    if (parent := headers.get(b"traceparent")) and _TRACEPARENT.fullmatch(parent):
        trace["traceparent"] = parent.decode()
        if (state := headers.get(b"tracestate")) and _TRACESTATE.fullmatch(state):
            trace["tracestate"] = state.decode()
    return trace


def current_trace() -> dict[str, str]:
    return trace_headers.get({})


def _word(value: object) -> str:
    """In quotes if it could be read as several fields."""
    text = str(value)
    return json.dumps(text, ensure_ascii=False) if _NEEDS_QUOTES.search(text) else text


class LineFormatter(logging.Formatter):
    """Adds `extra={"fields": {...}}` and the current request's ID to each record."""

    def __init__(self, *, as_json: bool, debug: bool = False) -> None:
        super().__init__()
        self._as_json = as_json
        self._debug = debug

    def format(self, record: logging.LogRecord) -> str:
        when = datetime.datetime.fromtimestamp(record.created, datetime.UTC)
        fields: dict[str, Any] = dict(getattr(record, "fields", {}))
        trace = current_trace()
        if "x-request-id" in trace:
            fields["request_id"] = trace["x-request-id"]
        if "traceparent" in trace:
            fields["trace_id"] = trace["traceparent"].split("-")[1]
        error = record.exc_info[1] if record.exc_info else None
        stack = "" if error is None else self._stack(error)
        process = "" if record.processName == "MainProcess" else record.processName
        message = self._message(record, in_request=bool(trace))
        if self._as_json:
            line = {
                "time": when.isoformat(timespec="milliseconds"),
                "level": record.levelname.lower(),
                "logger": record.name,
                "message": message,
                **({"process": process} if process else {}),
                **fields,
                **({"error": stack} if stack else {}),
            }
            return json.dumps(line, default=str)
        words = [f"{when:%H:%M:%S}", record.levelname, *([f"[{process}]"] if process else [])]
        words += [message, *(f"{key}={_word(value)}" for key, value in fields.items())]
        lines = [" ".join(words), *(f"  | {line}" for line in stack.splitlines())]
        return "\n".join(map(printable, lines))

    def _message(self, record: logging.LogRecord, in_request: bool) -> str:
        # A library may quote what it was given, and asyncio quotes a task's arguments and error.
        package = record.name.partition(".")[0]
        if self._debug or package == "render_serve" or not (in_request or package == "asyncio"):
            return record.getMessage()
        return f"a message from {record.name} (--log-level debug shows it)"

    def _stack(self, error: BaseException) -> str:
        if self._debug:
            return "".join(traceback.format_exception(error))
        # An exception's message may quote a prompt.
        frames = "".join(traceback.format_tb(error.__traceback__))
        return f"{frames}{type(error).__name__} (--log-level debug shows its message)"


def configure_logging(options: ServerOptions) -> None:
    as_json = options.log_format == "json" or (
        options.log_format == "auto" and not sys.stderr.isatty()
    )
    handler = logging.StreamHandler()
    handler.setFormatter(LineFormatter(as_json=as_json, debug=options.log_level == "debug"))
    level: int = logging.getLevelName(options.log_level.upper())
    # Libraries narrate every connection below WARNING.
    logging.basicConfig(level=max(level, logging.WARNING), handlers=[handler], force=True)
    logging.getLogger("render_serve").setLevel(level)
    logging.captureWarnings(True)
