"""What a tokenizer and a chat template do, however their files are written."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import jinja2
import msgspec
import numpy as np
import orjson
from tokenizers import Tokenizer

from render_serve.fingerprint.manifest import Facts, hash_value, json_text

_ADDED_TOKEN_FLAGS = ("lstrip", "normalized", "rstrip", "single_word", "special")
_LONGEST_FACT = 1000
_LEXER = jinja2.Environment(trim_blocks=True, lstrip_blocks=True).lexer
_DELIMITERS = {"block_begin": "{%", "block_end": "%}", "variable_begin": "{{", "variable_end": "}}"}
_DRAWS = re.compile(
    r"""
    (\||\bfilter)\ random\b
    | (\||\bfilter)\ map\ \(\ (?!''\ [,)]|\w+\ =\ )  # Its filter is, or may be, `random`.
    | (?<!\.\ )\blipsum\b
    | \.\ (keys|items)\ \(\ \)\ -  # This makes a set, which each process orders anew.
    """,
    re.VERBOSE,
)


class _Serialised(msgspec.Struct):
    # Left as bytes: as objects, the merges of a large model would take 50 MB.
    model: dict[str, msgspec.Raw]
    normalizer: dict[str, Any] | None
    pre_tokenizer: dict[str, Any] | None
    post_processor: dict[str, Any] | None


class Encoding(NamedTuple):
    facts: Facts
    gap: str | None = None  # Why these facts do not settle the IDs.


def vocabulary_facts(backend: Tokenizer) -> Facts:
    added = {(i, token.content) for i, token in backend.get_added_tokens_decoder().items()}
    size = backend.get_vocab_size(with_added_tokens=False)
    tokens = list(map(backend.model.id_to_token, range(size)))
    entries: Iterable[tuple[int, str]]
    # The usual layout has no gaps, and needs neither a dictionary nor sorting.
    if None not in tokens and all(tokens[i] == text for i, text in added if i < size):
        later = sorted(entry for entry in added if entry[0] >= size)
        entries, count = chain(enumerate(tokens), later), size + len(later)
    else:
        own = backend.get_vocab(with_added_tokens=False)
        entries = sorted(added | {(i, text) for text, i in own.items()})
        count = len(entries)
    return {"size": str(count), "tokens": _hash_array(iter(entries))}


def encoding_facts(backend: Tokenizer) -> Encoding:
    try:
        text = backend.to_str()
    except Exception as error:  # noqa: BLE001  tokenizers raises nothing narrower.
        return Encoding({}, f"the tokenizer cannot be serialised ({error})")
    serialised = msgspec.json.decode(text, type=_Serialised)
    raw = serialised.model
    settings = {
        name: value
        for name in raw.keys() - {"vocab", "merges"}
        if (value := msgspec.json.decode(raw[name])) or (name == "unk_id" and value is not None)
    }
    added = [
        [i, token.content, [flag for flag in _ADDED_TOKEN_FLAGS if getattr(token, flag)]]
        for i, token in sorted(backend.get_added_tokens_decoder().items())
    ]
    facts = {
        "model": _fact({**settings, "size": backend.get_vocab_size(with_added_tokens=False)}),
        "normalizer": _fact(_steps(serialised.normalizer)),
        "pre_tokenizer": _fact(_steps(serialised.pre_tokenizer)),
        "post_processor": _fact(_wrapping(_steps(serialised.post_processor))),
        "added_tokens": hash_value(added),
    }
    if "merges" in raw:
        # tokenizers writes them by rank, as pairs, in what is already canonical JSON.
        facts["merges"] = hashlib.sha256(raw["merges"]).hexdigest()
    if settings.get("type") == "Unigram":
        scored = msgspec.json.decode(raw["vocab"], type=list[tuple[msgspec.Raw, float]])
        scores = np.array([score for _, score in scored], dtype="<f8")
        facts["scores"] = hashlib.sha256(scores.tobytes()).hexdigest()
    if backend.encode_special_tokens:
        facts["split_special_tokens"] = "true"
    random = settings.get("dropout") or getattr(backend.model, "alpha", None)
    return Encoding(facts, "the tokenizer splits words at random" if random else None)


def _hash_array(items: Iterator[Any]) -> str:
    """`hash_value(list(items))`, in bounded memory."""
    state, separator = hashlib.sha256(b"["), b""
    while chunk := list(islice(items, 512)):
        state.update(separator + orjson.dumps(chunk)[1:-1])
        separator = b","
    state.update(b"]")
    return state.hexdigest()


def _fact(value: Any) -> str:
    text = json_text(value)
    return text if len(text.encode()) <= _LONGEST_FACT else hash_value(value)


def flatten_steps(node: dict[str, Any] | None) -> list[dict[str, Any]]:
    """A normaliser, a pre-tokenizer, a post-processor or a decoder, as a list of its steps."""
    if node is None or node["type"] != "Sequence":
        return [node] if node else []
    (children,) = (value for value in node.values() if isinstance(value, list))
    return [step for child in children for step in flatten_steps(child)]


def _steps(node: dict[str, Any] | None) -> list[dict[str, Any]]:
    """Without switches that are off, so that a library which gains one keeps the digest."""
    return [
        {k: v for k, v in step.items() if v is not None and v is not False and k != "trim_offsets"}
        for step in flatten_steps(node)
    ]


def _wrapping(steps: Sequence[dict[str, Any]]) -> list[Any]:
    """What the post-processor makes of one sequence, which is written as "$"."""
    result: list[Any] = ["$"]
    for step in steps:
        if step["type"] in ("BertProcessing", "RobertaProcessing"):
            result = [step["cls"][1], *result, step["sep"][1]]
        elif step["type"] == "TemplateProcessing":
            inner, result = result, []
            for item in step["single"]:
                token = item.get("SpecialToken")
                result += step["special_tokens"][token["id"]]["ids"] if token else inner
        elif step["type"] != "ByteLevel":
            result = [{**step, "input": result}]
    return result


class TemplateIdentity(NamedTuple):
    hash: str
    repeatable: bool  # False if its output may be random.


def template_tokens(source: str) -> list[tuple[str, str]]:
    """Raises `jinja2.TemplateSyntaxError`."""
    tokens: list[tuple[str, str]] = []
    for _, kind, value in _LEXER.tokenize(source):
        if kind == "data":
            # A comment splits the text around it in two.
            earlier = tokens.pop()[1] if tokens and tokens[-1][0] == "text" else ""
            if earlier or value:
                tokens.append(("text", earlier + value))
        elif kind in ("name", "string", "integer", "float"):
            tokens.append((kind, str(value)))
        else:
            tokens.append(("symbol", _DELIMITERS.get(kind, value)))
    return tokens


def identify_template(source: str, *, like_vllm: bool = False) -> TemplateIdentity:
    tokens = template_tokens(source)
    code = (
        text if kind not in ("text", "string") else "'random'" if text == "random" else "''"
        for kind, text in tokens
    )
    repeatable = _DRAWS.search(" ".join(code)) is None
    # vLLM keeps developer turns if it finds this in the source, even in a comment.
    if like_vllm and ("'developer'" in source or '"developer"' in source):
        tokens.append(("mention", "developer"))
    return TemplateIdentity(hash_value(tokens), repeatable)
