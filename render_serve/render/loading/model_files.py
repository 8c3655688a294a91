"""Finds a model's files, in a folder or on the hub, and reads its templates and configuration."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from render_serve.protocol.conversation import Json
from render_serve.protocol.errors import SetupError

RENDER_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "preprocessor_config.json",
    "processor_config.json",
)
_LENGTH_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "max_sequence_length",
    "max_seq_length",
    "seq_length",
)
_SAMPLING_KEYS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
)
_UNSET_LENGTH = 10**9  # transformers writes 1e30 for a tokenizer with no limit.


@dataclass(frozen=True)
class ModelFiles:
    name: str
    folder: Path
    config: Json
    generation_config: Json
    tokenizer_config: Json
    templates: Mapping[str, str]  # By name; the usual one is "default".


def locate(model: str, revision: str | None, patterns: Sequence[str] = RENDER_FILES) -> Path:
    """The folder that holds `model`, after downloading the files that match `patterns`."""
    path = os.path.expanduser(model)
    if os.path.isdir(path):
        return Path(path)
    if os.path.isfile(path):
        raise SetupError(f"{model} is a file: give the model's folder or its hub name")
    if model.startswith(("/", ".", "~")):
        raise SetupError(f"there is no folder {model}")
    from render_serve.render.loading.hub import fetch

    return fetch(model, revision, patterns)


def read_json(path: Path) -> Json:
    """The object in `path`, or an empty one if there is no such file."""
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read {path}: {error}") from error
    if not isinstance(value, dict):
        raise SetupError(f"{path} does not hold a JSON object")
    return value


def load_model_files(model: str, revision: str | None = None) -> ModelFiles:
    folder = locate(model, revision)
    tokenizer_config = read_json(folder / "tokenizer_config.json")
    return ModelFiles(
        name=model,
        folder=folder,
        config=read_json(folder / "config.json"),
        generation_config=read_json(folder / "generation_config.json"),
        tokenizer_config=tokenizer_config,
        templates=_templates(folder, tokenizer_config),
    )


def choose_templates(own: Mapping[str, str], override: str | None) -> Mapping[str, str]:
    """The model's templates, or the one that `--chat-template` gives as a file, name or text."""
    if override is None:
        return own
    path = os.path.expanduser(override)
    if override in own:
        return {"default": own[override]}
    if os.path.exists(path):
        if not path.endswith(".json"):
            return {"default": _read_text(Path(path))}
        if templates := _named(read_json(Path(path)).get("chat_template"), Path(path)):
            return templates
        raise SetupError(f"{override} has no chat_template key")
    if "{{" not in override and "{%" not in override:
        names = f", one of the model's ({', '.join(own)})" if len(own) > 1 else ""
        raise SetupError(f"--chat-template {override!r} is not a file{names} or Jinja text")
    return {"default": override}


def _templates(folder: Path, tokenizer_config: Json) -> Mapping[str, str]:
    """Jinja files come first, as in transformers. chat_template.json is a processor's copy."""
    paths = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (folder / "chat_template.jinja").is_file():
        paths = {"default": folder / "chat_template.jinja", **paths}
    if paths:
        return {name: _read_text(path) for name, path in paths.items()}
    if inline := _named(tokenizer_config.get("chat_template"), folder / "tokenizer_config.json"):
        return inline
    legacy = folder / "chat_template.json"
    return _named(read_json(legacy).get("chat_template"), legacy)


def _named(value: Any, path: Path) -> dict[str, str]:
    if not value:
        return {}
    if isinstance(value, str):
        return {"default": value}
    if isinstance(value, list) and all(isinstance(entry, dict) for entry in value):
        value = {entry.get("name"): entry.get("template") for entry in value}
    if isinstance(value, dict) and all(isinstance(s, str) for s in (*value, *value.values())):
        return value
    raise SetupError(f"chat_template in {path} is neither text nor a list of named templates")


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")  # An editor's BOM must not reach the prompt.
    except (OSError, UnicodeDecodeError) as error:
        raise SetupError(f"cannot read {path}: {error}") from error


def context_length(files: ModelFiles) -> int | None:
    config = _text_config(files.config)
    length = next((config[key] for key in _LENGTH_KEYS if type(config.get(key)) is int), None)
    if length is None:
        stated = files.tokenizer_config.get("model_max_length")
        return stated if type(stated) is int and stated < _UNSET_LENGTH else None
    rope = config.get("rope_parameters") or config.get("rope_scaling")
    if isinstance(rope, dict) and rope.get("rope_type", rope.get("type")) == "yarn":
        # YaRN is often switched on by an edit that leaves the stated length as it was.
        original = rope.get("original_max_position_embeddings") or length
        length = max(length, original * (rope.get("factor") or 1))
    return int(length)


def embedding_count(files: ModelFiles) -> int:
    count = _text_config(files.config).get("vocab_size")
    return count if type(count) is int else 0


def sampling_defaults(files: ModelFiles) -> Mapping[str, Any]:
    """Values for fields of `SamplingParams`."""
    config = files.generation_config
    defaults = {key: config[key] for key in _SAMPLING_KEYS if type(config.get(key)) in (int, float)}
    if type(config.get("max_new_tokens")) is int:
        defaults["max_tokens"] = config["max_new_tokens"]
    return defaults


def eos_token_ids(files: ModelFiles, own: int | None) -> tuple[int, ...]:
    """Every ID that ends a sequence, the tokenizer's own first."""
    stated = files.generation_config.get("eos_token_id")
    if stated is None:
        stated = _text_config(files.config).get("eos_token_id")
    found = [own, *(stated if isinstance(stated, list) else [stated])]
    return tuple(dict.fromkeys(value for value in found if type(value) is int))


def _text_config(config: Json) -> Json:
    nested = config.get("text_config")
    return {**config, **nested} if isinstance(nested, dict) else config
