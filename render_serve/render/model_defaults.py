"""What a model's configuration says about its context and its sampling."""

from collections.abc import Mapping
from typing import Any

from render_serve.protocol.conversation import Json
from render_serve.render.model_files import ModelFiles
from render_serve.render.tokenizer import ModelTokenizer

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


def eos_token_ids(files: ModelFiles, tokenizer: ModelTokenizer) -> tuple[int, ...]:
    """Every ID that ends a sequence, the tokenizer's own first."""
    named = tokenizer.special_tokens.get("eos_token")
    stated = files.generation_config.get("eos_token_id")
    if stated is None:
        stated = _text_config(files.config).get("eos_token_id")
    found = [named and tokenizer.token_to_id(named)]
    found += stated if isinstance(stated, list) else [stated]
    return tuple(dict.fromkeys(value for value in found if type(value) is int))


def _text_config(config: Json) -> Json:
    nested = config.get("text_config")
    return {**config, **nested} if isinstance(nested, dict) else config
