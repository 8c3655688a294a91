"""Declares settings once, as dataclass fields. Flags, variables and docs derive from them."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_UNITS = {"": 0, "k": 10, "m": 20, "g": 30}


class Implied(str):
    """A default that another flag may change. The same text from the user would stand."""


def option(
    default: T,
    help: str,
    *,
    parse: Callable[[str], Any] | None = None,
    metavar: str | None = None,
    shapes_prompt: bool | None = None,
) -> T:
    """A field that is also the flag `--field-name` and the variable `RENDER_SERVE_FIELD_NAME`.

    `bool`, `int`, `float`, `str` and `Literal` fields parse by their annotation, alone, with
    `| None`, or as `tuple[X, ...]` for a flag that repeats. Others need `parse`, which raises
    `ValueError` on bad text. Every renderer option must state `shapes_prompt`.
    """
    metavar = metavar or _METAVARS.get(parse)
    metadata = {"help": help, "parse": parse, "metavar": metavar, "shapes_prompt": shapes_prompt}
    return dataclasses.field(default=default, metadata=metadata)


def byte_size(text: str) -> int:
    """Reads `4096`, `512k`, `256MiB` or `1.5GB`. Units are powers of 1024."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmg]?)(?:i?b)?", text.strip().lower())
    if match is None:
        raise ValueError(f"{text!r} is not a size such as 4096, 512KiB or 2GiB")
    return int(float(match[1]) * (1 << _UNITS[match[2]]))


def positive_int(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise ValueError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def seconds(text: str) -> float:
    if not re.fullmatch(r"\d+\.?\d*|\.\d+", text.strip()) or float(text) == 0:
        raise ValueError(f"{text!r} is not a number of seconds above 0")
    return float(text)


def header_key(text: str) -> str:
    # A key read from a file often ends in a newline, which no header could carry.
    if not re.fullmatch(r"[ -~]+", text.strip()):
        raise ValueError("a key must be printable ASCII and not empty, to fit in a header")
    return text.strip()


_METAVARS: dict[object, str] = {byte_size: "SIZE", seconds: "SECONDS", header_key: "KEY"}
