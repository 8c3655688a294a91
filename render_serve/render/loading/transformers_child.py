"""The child's side of `transformers_loader`. It runs as a script and imports nothing of ours."""

import os
import pickle
import signal
import sys
from functools import cached_property, partial
from typing import Any


class _Host:
    def __init__(self, folder: str, trust_remote_code: bool) -> None:
        self._folder = folder
        self._trust_remote_code = trust_remote_code

    @cached_property
    def _tokenizer(self) -> Any:
        if not self._trust_remote_code:  # Only a model's own code could have a use for torch.
            sys.modules["torch"] = None  # type: ignore[assignment]
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(
            self._folder, trust_remote_code=self._trust_remote_code
        )

    @cached_property
    def _vocabulary(self) -> dict[str, int]:
        return dict(self._tokenizer.get_vocab())

    @cached_property
    def _tokens(self) -> dict[int, str]:
        return {token_id: token for token, token_id in self._vocabulary.items()}

    def describe(self) -> tuple[Any, ...]:
        tokenizer = self._tokenizer
        named = {k: v for k, v in tokenizer.special_tokens_map.items() if isinstance(v, str)}
        backend = getattr(tokenizer, "backend_tokenizer", None)
        try:
            serialised = backend.to_str() if backend is not None else None
        except Exception:  # noqa: BLE001  A pipeline with a Python step raises a bare Exception.
            serialised = None
        size = max(self._vocabulary.values()) + 1
        return serialised, named, dict(tokenizer.added_tokens_decoder), size

    def encode(self, pieces: list[str], add_special_tokens: bool) -> list[int]:
        encode = self._tokenizer.encode
        ids: list[int] = encode(pieces[0], add_special_tokens=False)
        ids += [i for piece in pieces[1:] for i in self._continuation(piece)]
        if not add_special_tokens:
            return ids
        bare, wrapped = encode("a", add_special_tokens=False), encode("a", add_special_tokens=True)
        start = wrapped.index(bare[0])
        return [*wrapped[:start], *ids, *wrapped[start + len(bare) :]]

    def _continuation(self, text: str) -> list[int]:
        """SentencePiece puts a space before a text, so a digit goes first to take it."""
        encode = partial(self._tokenizer.encode, add_special_tokens=False)
        lead, led = encode("0"), encode(f"0{text}")
        return list(led[len(lead) :] if led[: len(lead)] == lead else encode(text))

    def decode(self, token_ids: list[int], skip_special_tokens: bool) -> str:
        known = [token_id for token_id in token_ids if token_id in self._tokens]
        return str(self._tokenizer.decode(known, skip_special_tokens=skip_special_tokens))

    def token_to_id(self, token: str) -> int | None:
        return self._vocabulary.get(token)

    def id_to_token(self, token_id: int) -> str | None:
        return self._tokens.get(token_id)


def _serve(host: _Host) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides when this process ends.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever the tokenizer prints must stay out of the replies.
    requests = os.fdopen(0, "rb")
    while requests.peek(1):
        method, *arguments = pickle.load(requests)
        try:
            reply = ("", getattr(host, method)(*arguments))
        except Exception as error:  # noqa: BLE001  The parent reports it.
            reply = (f"{type(error).__name__}: {error}", None)
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    _serve(_Host(sys.argv[1], sys.argv[2] == "True"))
