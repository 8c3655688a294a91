"""Reads requests from JSON or JSON Lines, however the file was saved."""

import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any, BinaryIO, NamedTuple, cast

from render_serve.dialects.registry import CHAT, DIALECTS, guess_dialect
from render_serve.protocol.errors import RenderError, SetupError

_SPACE = re.compile(r"[\s\ufeff]*")
_UNDECODED = re.compile("[\udc80-\udcff]")
_NOT_JSON = {
    b"PAR1": "Parquet: write it as JSON Lines first, as Dataset.to_json does",
    b"\x1f\x8b\x08": "compressed: pipe it through zcat",
}
_decode = json.JSONDecoder().raw_decode


class Record(NamedTuple):
    line: int
    value: Any = None
    error: str | None = None
    item: int | None = None  # Its place in a JSON array of requests.
    alone: bool = False  # It is all that the file holds.

    @property
    def where(self) -> str:
        return f"line {self.line}" if self.item is None else f"line {self.line}, item {self.item}"


def read_requests(file: BinaryIO, progress: Callable[[int], object]) -> Iterator[Record]:
    """JSON Lines are read as they come. `progress` is told the size of each line."""
    records = _unpacked(_values(_lines(file, progress)))
    first, second = next(records, None), next(records, None)
    if first and second:
        yield from chain((first, second), records)
    elif first:
        yield first._replace(alone=True)


def _lines(file: BinaryIO, progress: Callable[[int], object]) -> Iterator[tuple[int, str]]:
    buffered = io.BufferedReader(cast("io.RawIOBase", file))
    head = buffered.peek(4)[:4]
    for magic, what in _NOT_JSON.items():
        if head.startswith(magic):
            raise SetupError(f"the input is {what}")
    encoding = json.detect_encoding(head)
    errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
    for number, line in enumerate(io.TextIOWrapper(buffered, encoding, errors), 1):
        progress(len(line.encode(encoding, errors)))
        yield number, line.lstrip("\ufeff")  # Files that were joined each bring a BOM.


def _values(lines: Iterator[tuple[int, str]]) -> Iterator[Record]:
    first = next(((number, line) for number, line in lines if line.strip()), None)
    if first is None:
        return
    rest: Iterable[tuple[int, str]] = lines
    if any(record.error for record in _parse(*first)):
        # Either JSON that is spread over lines, or JSON Lines with a bad first line.
        held = list(_through_two_whole(lines))
        whole = _parse_together(first, held)
        if not whole[-1].error and (more := list(lines)):
            whole = _parse_together(first, held := held + more)
        if not whole[-1].error or not any(_is_whole_line(line) for _, line in held):
            yield from whole
            return
        rest = chain(held, lines)
    for number, line in chain([first], rest):
        yield from _parse(number, line.rstrip("\n"))


def _through_two_whole(lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """No value holds two objects with no comma between, so one that began before has ended."""
    run = 0
    for number, line in lines:
        yield number, line
        if (run := run + 1 if _is_whole_line(line) else 0) == 2:
            return


def _parse_together(first: tuple[int, str], rest: list[tuple[int, str]]) -> list[Record]:
    return list(_parse(first[0], first[1] + "".join(line for _, line in rest)))


def _is_whole_line(line: str) -> bool:
    return line.startswith("{") and not any(record.error for record in _parse(1, line))


def _parse(number: int, text: str) -> Iterator[Record]:
    """The values that follow one another in `text`, which starts on line `number`."""
    if bad := _UNDECODED.search(text):
        yield Record(number + text.count("\n", 0, bad.start()), error="not UTF-8 text")
        return
    line, counted, end = number, 0, 0
    while (start := cast("re.Match[str]", _SPACE.match(text, end)).end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = _decode(text, start)
        except json.JSONDecodeError as error:
            cause = f"not JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
            yield Record(number + error.lineno - 1, error=cause)
            return
        except (ValueError, RecursionError) as error:
            yield Record(line, error=f"cannot be read: {error}")
            return
        yield Record(line, value)


def _unpacked(records: Iterator[Record]) -> Iterator[Record]:
    """An array holds requests, unless it is a bare list of messages."""
    for record in records:
        items = record.value if isinstance(record.value, list) else []
        if items and not (isinstance(items[0], dict) and "role" in items[0]):
            yield from (Record(record.line, value, item=i) for i, value in enumerate(items, 1))
        else:
            yield record


def is_batch_line(value: Any) -> bool:
    """Whether it is a line of an OpenAI batch file."""
    return isinstance(value, dict) and "body" in value and isinstance(value.get("url"), str)


def request_of(record: Record, api: str = "auto") -> tuple[str, Any]:
    """The path that a record is for, and its body. Raises `RenderError`."""
    if record.error:
        raise RenderError(record.error)
    body = {"messages": record.value} if isinstance(record.value, list) else record.value
    if is_batch_line(body):
        if body["url"] not in DIALECTS:
            raise RenderError(f"url must be one of {', '.join(DIALECTS)}")
        return body["url"], body["body"]
    named = next((dialect for dialect in DIALECTS.values() if dialect.name == api), None)
    return (named or (isinstance(body, dict) and guess_dialect(body)) or CHAT).path, body
