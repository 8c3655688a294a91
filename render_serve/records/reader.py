"""Reads the files of a record, and says which line is at fault."""

import codecs
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from render_serve.records.lines import FILE_NAME, VERSION, Line
from render_serve.records.prefix_tree import Spill
from render_serve.records.trajectories import Trajectories


class _Versioned(msgspec.Struct):
    version: int


_decode_version = msgspec.json.Decoder(_Versioned).decode
_decode = msgspec.json.Decoder(Line).decode


def read_samples(*paths: str | os.PathLike[str]) -> Iterator[dict[str, Any]]:
    """Yields one sample for each trajectory in the folders or files that `--record` wrote.

        for sample in read_samples("rollouts"):
            train_on(sample["token_ids"], sample["assistant_tokens_mask"])

    All input is read before the first sample comes. A damaged line raises `ValueError`, with its
    file and number. A last line that a crash has cut short is left out, with a warning.
    """
    with tempfile.TemporaryFile() as file:
        trajectories = Trajectories(Spill(file))
        for path in find_files(paths):
            for message, is_torn in read_file(path, trajectories, lambda size: None):
                if not is_torn:
                    raise ValueError(message)
                warnings.warn(message, stacklevel=2)
        yield from trajectories.join()[1]


def find_files(paths: Sequence[str | os.PathLike[str]]) -> list[Path]:
    """Raises `OSError` if there is none, or for a folder that cannot be listed."""
    files, pattern = list[Path](), FILE_NAME.format("*")
    for path in map(Path, paths):
        if path.is_dir():
            files += sorted(file for file in path.iterdir() if file.match(pattern))
        else:
            files.append(path)
    if not files:
        raise FileNotFoundError(f"there is no {pattern} in {list(map(str, paths))}")
    return files


def read_file(
    path: Path, trajectories: Trajectories, progress: Callable[[int], object]
) -> Iterator[tuple[str, bool]]:
    """Adds a file's lines. Yields what is wrong with each other one, and whether it is torn."""
    with path.open("rb") as file:
        for number, raw in enumerate(file, 1):
            progress(len(raw))
            is_whole = raw.endswith(b"\n")
            if text := raw.removeprefix(codecs.BOM_UTF8).strip():
                try:
                    if (version := _decode_version(text).version) != VERSION:
                        raise ValueError(
                            f"it has version {version}, and this release reads version {VERSION}"
                        )
                    trajectories.add(_decode(text))
                except (ValueError, msgspec.DecodeError, RecursionError) as error:
                    is_torn = not is_whole and _is_unfinished(text, error)
                    cause = "left out, since it was not written to its end" if is_torn else error
                    yield f"{path}, line {number}: {cause}", is_torn
            if not is_whole:
                return  # What a router adds from now on would look like a line of its own.


def _is_unfinished(text: bytes, error: Exception) -> bool:
    """A machine that crashes can leave zeros where it had not yet stored the data."""
    is_json_cut = type(error) is msgspec.DecodeError and "trailing characters" not in str(error)
    return text.endswith(b"\0") or (is_json_cut and text.startswith(b"{"))
