"""Lets the models of one process share a tokenizer's memory."""

import dataclasses
import hashlib
import threading
import weakref

from tokenizers import Tokenizer

from render_serve.fingerprint.facts import vocabulary_facts
from render_serve.render.loading.tokenizer import ModelTokenizer


class SharedTokenizers:
    """It compares tokenizers as they were loaded, so no file, flag or plug-in is overlooked."""

    def __init__(self) -> None:
        self._known = weakref.WeakValueDictionary[object, ModelTokenizer]()
        self._lock = threading.Lock()

    def share(self, tokenizer: ModelTokenizer) -> ModelTokenizer:
        """One that does the same, made of an earlier one's parts if there is such a one."""
        if tokenizer.backend is None or (key := _content(tokenizer.backend)) is None:
            return tokenizer
        with self._lock:
            first = self._known.setdefault(key, tokenizer)
        if first is tokenizer:
            return tokenizer
        return dataclasses.replace(first, special_tokens=tokenizer.special_tokens)


def _content(backend: Tokenizer) -> object | None:
    try:
        text = backend.to_str()
    except Exception:  # noqa: BLE001  A step is Python code. tokenizers raises nothing narrower.
        return None
    # The text leaves these out, and all but one of the tokens that have the same ID.
    settings = [getattr(backend.model, name, None) for name in ("alpha", "nbest_size")]
    unwritten = (*settings, backend.encode_special_tokens, vocabulary_facts(backend)["tokens"])
    return hashlib.sha256(text.encode()).digest(), unwritten
