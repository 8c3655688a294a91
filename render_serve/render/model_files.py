"""Finds a model's files, in a folder or on the hub, and reads the small ones."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from render_serve.protocol.conversation import Json
from render_serve.protocol.errors import SetupError

RENDER_FILES = ("*config.json", "tokenizer*", "special_tokens_map.json", "*.jinja")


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
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(model, revision=revision, allow_patterns=list(patterns)))
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise SetupError(f"{model!r} is neither a folder nor a hub model: {cause}") from error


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
    template = tokenizer_config.get("chat_template")
    return ModelFiles(
        name=model,
        folder=folder,
        config=read_json(folder / "config.json"),
        generation_config=read_json(folder / "generation_config.json"),
        tokenizer_config=tokenizer_config,
        templates={"default": template} if isinstance(template, str) else {},
    )
