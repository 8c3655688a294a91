"""Reads the file behind `diff --requests`."""

import json
from typing import Any, BinaryIO

from render_serve.protocol.errors import SetupError
from render_serve.render.probes.probe import CHAT, COMPLETIONS, MESSAGES, RESPONSES, Probe

_PATHS = (CHAT, COMPLETIONS, MESSAGES, RESPONSES)


def read_requests(file: BinaryIO) -> list[Probe]:
    """One body, an array of them, or one on each line. Raises `SetupError`."""
    data = file.read()
    try:
        whole = json.loads(data)
    except (ValueError, RecursionError):
        lines = enumerate(data.splitlines(), 1)
        named = [(f"line {n}", _parse(line, n, file.name)) for n, line in lines if line.strip()]
    else:
        listed = whole if isinstance(whole, list) else [whole]
        named = [(f"request {n}", body) for n, body in enumerate(listed, 1)]
    if not named:
        raise SetupError(f"{file.name} holds no request")
    return [_probe(name, body, file.name) for name, body in named]


def _parse(line: bytes, number: int, source: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{source}, line {number} is not valid JSON: {error}") from error


def _probe(name: str, body: Any, source: str) -> Probe:
    if not isinstance(body, dict):
        raise SetupError(f"{source}, {name} is not a JSON object")
    # A line of an OpenAI batch file names its route, which is the way to reach /v1/messages.
    if body.get("url") in _PATHS and isinstance(body.get("body"), dict):
        return Probe(name, None, body["url"], body["body"])
    for key, path in (("messages", CHAT), ("prompt", COMPLETIONS), ("input", RESPONSES)):
        if key in body:
            return Probe(name, None, path, body)
    raise SetupError(f"{source}, {name} has no messages, prompt or input")
