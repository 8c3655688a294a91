"""Tokenizers of every build that the encoder must be exact for, real or trained here."""

import functools
import json
import os
from pathlib import Path
from pydoc_data.topics import topics

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

from tests.support.data import GPT2, GRANITE, SMOL, XLM_R, model_folder, shared

PROSE = "\n".join(topics[name] for name in sorted(topics))

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACE = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LLAMA3 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACE}"
QWEN = LLAMA3.replace("{1,3}", "")
O200K = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACE}"
)
TEKKEN = O200K.replace(f"{_CONTRACTION}?", "").replace("{1,3}", "")
PHRASES = r"\p{L}+(?: \p{L}+)?|\p{N}+\n?|[^\p{L}\p{N}]"  # Tokens span spaces and line ends.

_CORPUS = [
    *(PROSE[i : i + 400] for i in range(0, 24_000, 400)),
    *['it\'s 12, 3 4\n\n    the cat，中文 中文。да нет é a b a b "a" 1\n'] * 60,
]


def _token(content, **flags):
    return AddedToken(content, **{"normalized": False, "special": True, **flags})


def _flagged():
    return [
        *map(_token, ("[[halt]]", "[[", "]]", "<s>", "<s>>")),
        _token("<l>", lstrip=True),
        _token("<r>", rstrip=True),
        _token("<lr>", lstrip=True, rstrip=True),
        _token("cat", single_word=True, special=False),
        _token("\t\t", special=False),
    ]


def _normalized():
    return [
        *map(_token, ("<s>", "b>")),
        _token("<N>", normalized=True, special=False),
        _token("<ab>", normalized=True, special=False),
        _token("<nr>", normalized=True, special=False, lstrip=True, rstrip=True),
        _token("a b", normalized=True, special=False),
        _token("the", normalized=True, special=False, single_word=True),
    ]


def _plain():
    return [*map(_token, ("[[halt]]", "[[", "]]", "<s>"))]


def _train(pre_tokenizer, normalizer, added, *, byte_level, across_words=False, **model):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizer
    if byte_level:
        tokenizer.decoder = decoders.ByteLevel()
    tokenizer.pre_tokenizer = pre_tokenizer if byte_level or across_words else pre.Metaspace()
    alphabet = pre.ByteLevel.alphabet() if byte_level else []
    trainer = trainers.BpeTrainer(vocab_size=700, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(_CORPUS, trainer)
    tokenizer.pre_tokenizer = pre_tokenizer
    layout = json.loads(tokenizer.to_str())
    layout["model"].update(model)
    if not byte_level:
        vocabulary = layout["model"]["vocab"]
        for name in ("<unk>", *(f"<0x{b:02X}>" for b in range(256))):
            vocabulary[name] = len(vocabulary)
        layout["model"] = {**layout["model"], "unk_token": "<unk>", "fuse_unk": True}
    tokenizer = Tokenizer.from_str(json.dumps(layout))
    tokenizer.add_tokens(added)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A <s>", special_tokens=[("<s>", tokenizer.token_to_id("<s>"))]
    )
    return tokenizer


def _split(*patterns, added=_plain, normalizer=None, **model):
    steps = [pre.Split(Regex(pattern), "isolated") for pattern in patterns]
    steps.append(pre.ByteLevel(add_prefix_space=False, use_regex=False))
    return _train(pre.Sequence(steps), normalizer, added(), byte_level=True, **model)


def _pieces(pre_tokenizer, normalizer, added, **options):
    options = {"byte_fallback": True, **options}
    return _train(pre_tokenizer, normalizer, added(), byte_level=False, **options)


def _prepend():
    return norm.Sequence([norm.Prepend("▁"), norm.Replace(" ", "▁")])


def _first(split=False):
    return pre.Metaspace(prepend_scheme="first", split=split)


def _file(folder):
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


BUILDS = {
    "smol": lambda: _file(model_folder(SMOL)),
    "granite": lambda: _file(model_folder(GRANITE)),
    "gpt2": lambda: _file(model_folder(GPT2)),
    "xlm-roberta": lambda: _file(model_folder(XLM_R)),
    "phi-3-mini": lambda: _file(shared("tokenizers/phi-3-mini")),
    "phi-3-vision": lambda: _file(shared("tokenizers/phi-3-vision")),
    "llama3": lambda: _split(LLAMA3, ignore_merges=True),
    "qwen": lambda: _split(QWEN, normalizer=norm.NFC()),
    "o200k-flagged": lambda: _split(O200K, added=_flagged),
    "tekken-normalized": lambda: _split(TEKKEN, added=_normalized),
    "three-splits": lambda: _split(r"\p{N}{1,3}", "[一-龥]+", LLAMA3),
    "phrases": lambda: _split(PHRASES),
    "lowercase-normalized": lambda: _split(
        LLAMA3, added=_normalized, normalizer=norm.Sequence([norm.NFKC(), norm.Lowercase()])
    ),
    "strip": lambda: _split(LLAMA3, normalizer=norm.Strip()),
    "prefix-space": lambda: _train(pre.ByteLevel(), None, _flagged(), byte_level=True),
    "prepend-flagged": lambda: _pieces(None, _prepend(), _flagged),
    "prepend-normalized": lambda: _pieces(None, _prepend(), _normalized),
    "prepend-phrases": lambda: _pieces(None, _prepend(), _plain, across_words=True),
    "prepend-unk": lambda: _pieces(None, _prepend(), _plain, byte_fallback=False),
    "metaspace-first": lambda: _pieces(_first(), None, _flagged),
    "metaspace-first-normalized": lambda: _pieces(_first(split=True), None, _normalized),
    "metaspace-always": lambda: _pieces(pre.Metaspace(split=False), None, _plain),
    "replace": lambda: _pieces(
        pre.Split(" ", "merged_with_previous"), norm.Replace(" ", "▁"), _plain
    ),
}


# More folders with a tokenizer.json, such as conversions of Llama's, Qwen's and Mistral's.
OTHERS = list(filter(None, os.environ.get("RENDER_SERVE_TEST_TOKENIZERS", "").split(os.pathsep)))
BUILDS.update({folder: functools.partial(_file, Path(folder)) for folder in OTHERS})


@functools.cache
def build(name):
    return BUILDS[name]()
