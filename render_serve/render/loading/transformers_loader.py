"""Runs transformers' `AutoTokenizer` in a child process.

Importing it here would bring torch along and cost hundreds of megabytes for good. Most tokenizers
serialise, and then the child ends at once. One that is Python code stays there and is called.
"""

import importlib.util
import math
import os
import pickle
import subprocess
import sys
import threading
import weakref
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from tokenizers import AddedToken

from render_serve.protocol.errors import RenderError, SetupError, Unavailable
from render_serve.render import deadline
from render_serve.render.encoding.stages import Encoded, expect_tokenizers

# The packages with which transformers reads other vocabulary files, and their modules.
_READERS = {"sentencepiece": "sentencepiece", "protobuf": "google.protobuf", "tiktoken": "tiktoken"}


class Facts(NamedTuple):
    serialised: str | None
    special_tokens: dict[str, str]
    added_tokens: dict[int, AddedToken]
    vocab_size: int


class HostedTokenizer:
    """Decodes as `tokenizers.Tokenizer` does, and is its own `Encoder`."""

    def __init__(self, name: str, folder: Path, trust_remote_code: bool) -> None:
        self._name = name
        script = Path(__file__).with_name("transformers_child.py")
        self._command = [sys.executable, "-P", str(script), str(folder), str(trust_remote_code)]
        self._lock = threading.Lock()
        self._owner: int | None = None  # The process that the child answers; a fork needs its own.

    def describe(self) -> Facts:
        try:
            return Facts(*self._call("describe"))
        except (RenderError, Unavailable) as error:
            self.close()
            cause = " ".join(str(error.__cause__ or error).split())
            if "trust_remote_code" in cause:
                cause = "it is Python code from the model's authors: pass --trust-remote-code"
            elif any(name in cause.lower() for name in _READERS):
                # transformers asks for tiktoken even if it is sentencepiece that it lacks.
                missing = [name for name, module in _READERS.items() if not _installed(module)]
                if missing:
                    cause = f"it has no tokenizer.json: pip install {' '.join(missing)}"
            raise SetupError(f"cannot load the tokenizer of {self._name}: {cause}") from error

    def close(self) -> None:
        self._owner = None
        self._stop()

    def encode(
        self,
        text: str,
        *,
        add_special_tokens: bool = False,
        literal: Sequence[tuple[int, int]] = (),
        cache_salt: str | None = None,
    ) -> Encoded:
        deadline.expect(math.inf)  # It waits for another process, and for other threads' turns.
        expect_tokenizers([text], 1 / 2)
        # All that holds for any tokenizer is that a token cut in two is not recognised.
        cuts = [0, *(start + 1 for start, _ in literal), len(text)]
        pieces = [text[start:stop] for start, stop in pairwise(cuts)]
        return Encoded(np.array(self._call("encode", pieces, add_special_tokens), dtype=np.uint32))

    def decode(self, token_ids: list[int], skip_special_tokens: bool = False) -> str:
        return str(self._call("decode", token_ids, skip_special_tokens))

    def token_to_id(self, token: str) -> int | None:
        token_id: int | None = self._call("token_to_id", token)
        return token_id

    def id_to_token(self, token_id: int) -> str | None:
        token: str | None = self._call("id_to_token", token_id)
        return token

    def _call(self, *request: Any) -> Any:
        with self._lock:
            if self._owner != os.getpid():
                self._start()
            try:
                pickle.dump(request, self._requests)
                self._requests.flush()
                failure, result = pickle.load(self._replies)
            except (OSError, EOFError) as error:
                self.close()
                raise Unavailable("the tokenizer's process ended") from error
        if failure:
            raise RenderError(f"the tokenizer failed: {failure}") from Exception(failure)
        return result

    def _start(self) -> None:
        child = subprocess.Popen(self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert child.stdin is not None
        assert child.stdout is not None
        self._requests: IO[bytes] = child.stdin
        self._replies: IO[bytes] = child.stdout
        self._owner = os.getpid()
        self._stop = weakref.finalize(self, _stop, child, self._owner)


def _installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # Its parent package.
        return False


def _stop(child: subprocess.Popen[bytes], owner: int) -> None:
    if owner == os.getpid():
        child.kill()
        child.communicate()
