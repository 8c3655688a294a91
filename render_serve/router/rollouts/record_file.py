"""One file of a record. No line refers to another file, so each can be moved or deleted alone."""

import contextlib
import os
import stat
import time
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from render_serve.protocol.rendered import TokenIds
from render_serve.records.lines import FILE_NAME, Line
from render_serve.router.rollouts.written_prefixes import WrittenPrefixes

_MOST_BYTES = 1 << 30
_MOST_PREFIXES = 1 << 20  # Each takes about 100 bytes of memory.
_SHARED_WITH_GROUP = stat.S_ISGID | stat.S_IRGRP


class Entry(NamedTuple):
    line: Line  # Without its id, its base and its prompt.
    prompt: TokenIds


class RecordFile:
    """All its methods may block, and raise `OSError`."""

    def __init__(self, directory: Path) -> None:
        directory.mkdir(0o700, exist_ok=True)  # Never its parents: they may be a lost mount.
        is_shared = directory.stat().st_mode & _SHARED_WITH_GROUP == _SHARED_WITH_GROUP
        self._name, began = os.urandom(8).hex(), time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        self.path = directory / FILE_NAME.format(f"{began}-{self._name}")
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        self._descriptor = os.open(self.path, flags, 0o640 if is_shared else 0o600)
        self._prefixes = WrittenPrefixes()
        self._size = 0
        self.lines = 0

    @property
    def is_full(self) -> bool:
        return self._size >= _MOST_BYTES or len(self._prefixes) >= _MOST_PREFIXES

    def is_in_place(self) -> bool:
        try:
            return os.path.samestat(self.path.stat(), os.fstat(self._descriptor))
        except OSError:
            return False

    def append(self, entries: list[Entry]) -> None:
        """After an error the file holds `lines` whole lines, and must only be closed."""
        encoded = (self._encode(entry, n) for n, entry in enumerate(entries, self.lines + 1))
        data, done = b"".join(encoded), 0
        try:
            while done < len(data):
                done += os.write(self._descriptor, memoryview(data)[done:])
        finally:
            whole = data.rfind(b"\n", 0, done) + 1
            self._size += whole
            self.lines += data.count(b"\n", 0, whole)
            if whole < done:
                with contextlib.suppress(OSError):  # Then the last line is torn, as after a crash.
                    os.ftruncate(self._descriptor, self._size)

    def close(self) -> None:
        try:
            if self.lines:
                os.fsync(self._descriptor)
            else:
                self.path.unlink(missing_ok=True)
        finally:
            os.close(self._descriptor)

    def _encode(self, entry: Entry, number: int) -> bytes:
        line, prompt = entry
        scope = msgspec.json.encode((line.tenant, line.model, line.adapter))
        sampled = np.array(line.sampled_ids, np.uint32)
        base, shared = self._prefixes.add(scope, prompt, sampled, number)
        whole = msgspec.structs.replace(
            line,
            id=f"{self._name}-{number}",
            base=f"{self._name}-{base}" if shared else None,
            base_tokens=shared,
            prompt_ids=prompt[shared:].tolist(),
        )
        return msgspec.json.encode(whole) + b"\n"
