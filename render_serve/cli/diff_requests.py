"""Reads the file behind `diff --requests`."""

from typing import BinaryIO

from render_serve.cli.request_files import Record, read_requests, request_of
from render_serve.dialects.registry import COMPLETIONS, guess_dialect
from render_serve.pipeline.probes import Probe
from render_serve.protocol.errors import RenderError, SetupError


def read_probes(file: BinaryIO) -> list[Probe]:
    """Raises `SetupError` for any bad line: a gate must not pass on part of its input."""
    name = file.name
    records = read_requests(file, lambda size: None)
    probes = [probe for record in records for probe in _each_prompt(_probe(record, name))]
    if not probes:
        raise SetupError(f"{name} holds no request")
    return probes


def _probe(record: Record, source: str) -> Probe:
    try:
        path, body = request_of(record)
        if not isinstance(body, dict):
            raise RenderError("not a JSON object")
        if guess_dialect(body) is None:
            raise RenderError("no messages, prompt or input")
    except RenderError as error:
        raise SetupError(f"{source}, {record.where}: {error.message}") from error
    return Probe(record.where, None, path, body)


def _each_prompt(probe: Probe) -> list[Probe]:
    """A comparison looks at one prompt, so a batch is taken apart."""
    batch = probe.body.get("prompt") if probe.path == COMPLETIONS.path else None
    if not (batch and isinstance(batch, list) and isinstance(batch[0], str | list)):
        return [probe]
    return [
        probe._replace(name=f"{probe.name}, prompt {number}", body={**probe.body, "prompt": prompt})
        for number, prompt in enumerate(batch, 1)
    ]
