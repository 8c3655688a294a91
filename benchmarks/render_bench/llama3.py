"""A model folder around Meta's Llama 3 vocabulary, which the llama-models package ships."""

import base64
import json
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Both families' markers, so that either template can be used.
_SPECIAL = (
    *("begin_of_text", "end_of_text", "start_header_id", "end_header_id", "eom_id", "eot_id"),
    *("python_tag", "im_start", "im_end", *(f"reserved_special_token_{i}" for i in range(241))),
)
_TAGS = ("think", "tool_call", "tool_response")
_CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "max_position_embeddings": 131_072,
    "vocab_size": 128_256,
}


def _tokenizer(vocabulary: Path) -> Tokenizer:
    spelling = bytes_to_unicode()
    lines = (line.split() for line in vocabulary.read_text().splitlines())
    ranks = {"".join(spelling[b] for b in base64.b64decode(t)): int(rank) for t, rank in lines}
    pairs = ((word[:at], word[at:]) for word in ranks for at in range(1, len(word)))
    merges = [(left, right) for left, right in pairs if left in ranks and right in ranks]
    merges.sort(key=lambda pair: (ranks[pair[0] + pair[1]], ranks[pair[0]], ranks[pair[1]]))
    tokenizer = Tokenizer(models.BPE(ranks, merges, ignore_merges=True))
    split = pre_tokenizers.Split(Regex(_PATTERN), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([f"<|{name}|>" for name in _SPECIAL])
    tags = (f"<{slash}{name}>" for name in _TAGS for slash in ("", "/"))
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in tags])
    return tokenizer


def write_folder(vocabulary: Path, template: Path, folder: Path) -> Path:
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|begin_of_text|>",
        "eos_token": "<|eot_id|>",
        "chat_template": template.read_text(),
    }
    _tokenizer(vocabulary).save(str(folder / "tokenizer.json"), pretty=False)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps(_CONFIG))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 128_005}))
    return folder
