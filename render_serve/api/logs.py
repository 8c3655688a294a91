"""Log records as single lines, in JSON or text, that no caller's text can break."""

import datetime
import json
import logging
import sys
import traceback
from typing import Any

from render_serve.api.context import current_trace
from render_serve.api.options import ServerOptions

_DISCREET = ("render_serve", "uvicorn")  # Their messages never hold a part of a request.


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
        words += [message, *(f"{key}={value}" for key, value in fields.items())]
        lines = [" ".join(words), *(f"  | {line}" for line in stack.splitlines())]
        return "\n".join(map(_printable, lines))

    def _message(self, record: logging.LogRecord, in_request: bool) -> str:
        # A library may quote what it was given, and asyncio quotes a task's arguments and error.
        package = record.name.partition(".")[0]
        if self._debug or package in _DISCREET or not (in_request or package == "asyncio"):
            return record.getMessage()
        return f"a message from {record.name} (--log-level debug shows it)"

    def _stack(self, error: BaseException) -> str:
        if self._debug:
            return "".join(traceback.format_exception(error))
        # An exception's message may quote a prompt.
        frames = "".join(traceback.format_tb(error.__traceback__))
        return f"{frames}{type(error).__name__} (--log-level debug shows its message)"


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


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
