"""Reads the file behind `diff --requests`."""

from typing import BinaryIO

from render_serve.cli.request_files import Record, read_requests
from render_serve.protocol.errors import SetupError
from render_serve.render.dialects.table import DIALECTS
from render_serve.render.probes.probe import CHAT, COMPLETIONS, RESPONSES, Probe


def read_probes(file: BinaryIO) -> list[Probe]:
    """Raises `SetupError` for any bad line: a gate must not pass on part of its input."""
    name = file.name
    records = read_requests(file, lambda size: None)
    probes = [probe for record in records for probe in _each_prompt(_probe(record, name))]
    if not probes:
        raise SetupError(f"{name} holds no request")
    return probes


def _probe(record: Record, source: str) -> Probe:
    body = record.value
    if not isinstance(body, dict):
        raise SetupError(f"{source}, {record.where}: {record.error or 'not a JSON object'}")
    # A line of an OpenAI batch file names its route, which is the way to reach /v1/messages.
    if (url := str(body.get("url"))) in DIALECTS and isinstance(body.get("body"), dict):
        return Probe(record.where, None, url, body["body"])
    for key, path in (("messages", CHAT), ("prompt", COMPLETIONS), ("input", RESPONSES)):
        if key in body:
            return Probe(record.where, None, path, body)
    raise SetupError(f"{source}, {record.where}: no messages, prompt or input")


def _each_prompt(probe: Probe) -> list[Probe]:
    """A comparison looks at one prompt, so a batch is taken apart."""
    batch = probe.body.get("prompt") if probe.path == COMPLETIONS else None
    if not (batch and isinstance(batch, list) and isinstance(batch[0], str | list)):
        return [probe]
    return [
        probe._replace(name=f"{probe.name}, prompt {number}", body={**probe.body, "prompt": prompt})
        for number, prompt in enumerate(batch, 1)
    ]
