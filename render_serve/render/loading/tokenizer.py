"""Builds a model's tokenizer from its files."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from render_serve.protocol.conversation import Json
from render_serve.protocol.errors import SetupError
from render_serve.render import budget
from render_serve.render.encoding.encoder import EncoderParts
from render_serve.render.loading.model_files import ModelFiles, locate, read_json
from render_serve.render.loading.transformers_loader import HostedTokenizer
from render_serve.render.options import RenderOptions

_VOCABULARY_FILES = ("*.model", "*.tiktoken", "vocab*", "merges.txt", "tekken.json")
_CLASSES_WITHOUT_DEFAULTS = ("PreTrainedTokenizerFast", "TokenizersBackend")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_SLICE_TOKENS = 4096
_DECODING_BYTES = 64  # For each token, beside its text.


@dataclass(frozen=True)
class ModelTokenizer:
    """Shared between threads: never change what it does."""

    pipeline: Tokenizer | HostedTokenizer
    special_tokens: Mapping[str, str]  # Template variables, such as `bos_token`.
    added_tokens: Mapping[int, AddedToken]
    vocab_size: int  # One more than the largest ID.
    # These two follow from `pipeline` alone, and are filled in as they are needed.
    parts: EncoderParts | None = field(default=None, repr=False, compare=False)
    texts: dict[int, str] = field(default_factory=dict, repr=False, compare=False)

    @property
    def backend(self) -> Tokenizer | None:
        """The effective pipeline, or None for a tokenizer that exists only as Python code."""
        return self.pipeline if isinstance(self.pipeline, Tokenizer) else None

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        ids = list(token_ids)
        if len(ids) <= _SLICE_TOKENS or budget.current.get() is None:
            return self.pipeline.decode(ids, skip_special_tokens=skip_special_tokens)
        # One token may stand for hundreds of characters, so the text is measured first.
        for start in range(0, len(ids), _SLICE_TOKENS):
            chars = len(self.decode(ids[start : start + _SLICE_TOKENS]))
            size = chars * budget.CHAR_BYTES // 2 + _SLICE_TOKENS * _DECODING_BYTES
            budget.spend(size, "the text of the token IDs")
        if self.backend is None:
            return self.pipeline.decode(ids, skip_special_tokens=skip_special_tokens)
        # Unlike `decode`, this frees the GIL.
        return str(self.backend.decode_batch([ids], skip_special_tokens=skip_special_tokens)[0])

    def piece(self, token_id: int) -> str:
        """One ID's own text. Another engine's IDs may lie outside our vocabulary."""
        lead, skip = self._lead
        known = 0 <= token_id < self.vocab_size
        return (known and self.decode([*lead, token_id])[skip:]) or f"<{token_id}>"

    @functools.cached_property
    def _lead(self) -> tuple[list[int], int]:
        # Decoders drop the first token's leading space, so each token is decoded behind a letter.
        lead = [] if (letter := self.token_to_id("a")) is None else [letter]
        return lead, len(self.decode(lead))

    def token_to_id(self, token: str) -> int | None:
        return self.pipeline.token_to_id(token)

    def id_to_token(self, token_id: int) -> str | None:
        return self.pipeline.id_to_token(token_id)


def load_tokenizer(
    files: ModelFiles,
    options: RenderOptions,
    substitute: Callable[[Tokenizer | None], Tokenizer | None],
) -> ModelTokenizer:
    """`substitute` is a prompt format's `make_tokenizer`."""
    path = files.folder / "tokenizer.json"
    if not path.is_file():
        supplied = substitute(None)
        return _from_transformers(files, options) if supplied is None else _wrap(supplied, {})
    if options.tokenizer_loader == "file":
        own = _from_file(path, files)
    else:
        own = _from_transformers(files, options)
    supplied = substitute(own.backend)
    return own if supplied is None else _wrap(supplied, own.special_tokens)


def _from_file(path: Path, files: ModelFiles) -> ModelTokenizer:
    config = files.tokenizer_config
    try:
        backend = Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises nothing narrower.
        raise SetupError(f"cannot read {path}: {error}") from error
    if "added_tokens_decoder" not in config:
        config = {**config, **read_json(path.with_name("special_tokens_map.json"))}
    try:
        named = dict(_named_tokens(config))
        _add_stated_tokens(backend, config, path)
        _add_special_tokens(backend, [*named.values(), *_extra_tokens(config)])
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise SetupError(f"a token in {path.parent} is declared wrongly: {error!r}") from error
    if "bos_token" not in config and "eos_token" not in config:
        named = dict(_implied_tokens(backend, files)) | named
    return _wrap(backend, named)


def _implied_tokens(backend: Tokenizer, files: ModelFiles) -> Iterator[tuple[str, str]]:
    """Old folders leave these to the defaults of a transformers class, which config.json echoes."""
    if files.tokenizer_config.get("tokenizer_class") not in _CLASSES_WITHOUT_DEFAULTS:
        added = backend.get_added_tokens_decoder()
        for name in ("bos_token", "eos_token", "pad_token"):
            token_id = files.config.get(f"{name}_id")
            if type(token_id) is int and token_id in added:
                yield name, added[token_id].content


def _content(token: Any) -> str:
    return str(token["content"] if isinstance(token, dict) else token)


def _named_tokens(config: Json) -> Iterator[tuple[str, str]]:
    for name, value in config.items():
        if name.endswith("_token") and isinstance(value, str | dict):
            yield name, _content(value)
    if isinstance(extra := config.get("extra_special_tokens"), dict):
        yield from ((name, _content(value)) for name, value in extra.items())


def _extra_tokens(config: Json) -> list[str]:
    tokens = config.get("extra_special_tokens") or config.get("additional_special_tokens")
    return [_content(token) for token in tokens] if isinstance(tokens, list) else []


def _add_stated_tokens(backend: Tokenizer, config: Json, path: Path) -> None:
    """Fine-tunes often declare their new tokens beside tokenizer.json and not in it."""
    stated = config.get("added_tokens_decoder")
    if stated is None:
        legacy = read_json(path.with_name("added_tokens.json"))
        stated = {i: {"content": t} for t, i in legacy.items() if backend.token_to_id(t) is None}
    present = backend.get_added_tokens_decoder()
    wanted = {
        int(i): AddedToken(entry["content"], **{k: entry[k] for k in _TOKEN_FLAGS if k in entry})
        for i, entry in stated.items()
    }
    changed = {i: token for i, token in sorted(wanted.items()) if present.get(i) != token}
    if changed:
        backend.add_tokens(list(changed.values()))
    for token_id, token in changed.items():
        if (found := backend.token_to_id(token.content)) != token_id:
            raise SetupError(
                f"the files in {path.parent} disagree: {token.content!r} is declared as ID "
                f"{token_id}, but tokenizer.json makes it {found}"
            )


def _add_special_tokens(backend: Tokenizer, tokens: Sequence[str]) -> None:
    present = {token.content for token in backend.get_added_tokens_decoder().values()}
    if missing := [token for token in dict.fromkeys(tokens) if token and token not in present]:
        backend.add_special_tokens(missing)


def _from_transformers(files: ModelFiles, options: RenderOptions) -> ModelTokenizer:
    if not (files.folder / "tokenizer.json").is_file() or options.trust_remote_code:
        code = ("*.py",) if options.trust_remote_code else ()
        locate(files.name, options.revision, (*_VOCABULARY_FILES, *code))
        names = ("tokenizer.json", *_VOCABULARY_FILES, *code)
        has_code = "auto_map" in files.tokenizer_config
        if not has_code and not any(any(files.folder.glob(name)) for name in names):
            raise SetupError(f"{files.name} has no tokenizer.json and no other tokenizer file")
    hosted = HostedTokenizer(files.name, files.folder, options.trust_remote_code)
    facts = hosted.describe()
    if facts.serialised is not None:
        hosted.close()
        return _wrap(Tokenizer.from_str(facts.serialised), facts.special_tokens)
    return ModelTokenizer(hosted, facts.special_tokens, facts.added_tokens, facts.vocab_size)


def _wrap(backend: Tokenizer, special_tokens: Mapping[str, str]) -> ModelTokenizer:
    backend.no_truncation()
    backend.no_padding()
    added = backend.get_added_tokens_decoder()
    size = max(backend.get_vocab_size(with_added_tokens=False), max(added, default=-1) + 1)
    return ModelTokenizer(backend, special_tokens, added, size, EncoderParts(backend))
