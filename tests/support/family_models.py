"""Model folders for published templates, with each family's markers and stop tokens."""

import functools
import json
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

from tokenizers import Regex, Tokenizer
from tokenizers import pre_tokenizers as pre

from render_serve.render.formats.harmony import O200K_SPLIT
from tests.support import tml
from tests.support.code_formats import DEEPSEEK_ADDED, DEEPSEEK_SPECIAL, INKLING_SPECIAL
from tests.support.data import GPT2, SHARED, SMOL, model_folder, shared
from tests.support.replies import marker_tokens
from tests.support.tokenizer_builds import LLAMA3, QWEN

SHARED_TEMPLATES = sorted(path.stem for path in SHARED.glob("templates/*.jinja"))
# Each `model_type` with a format in code, and the markers that the format writes.
CODE_FORMATS = {
    "gpt_oss": "<|return|>",
    "deepseek_v32": "".join(DEEPSEEK_SPECIAL + DEEPSEEK_ADDED),
    "deepseek_v4": "".join(DEEPSEEK_SPECIAL + DEEPSEEK_ADDED),
    "inkling_mm_model": "".join(INKLING_SPECIAL),
    "inkling2": "".join(INKLING_SPECIAL),
}


class Ends(NamedTuple):
    bos: str | None
    stops: tuple[str, ...]  # Those of generation_config.json. The first is the tokenizer's EOS.


# A family is known by the first of these markers that its template writes.
_ENDS = {
    "<|END_OF_TURN_TOKEN|>": Ends("<BOS_TOKEN>", ("<|END_OF_TURN_TOKEN|>",)),
    "[gMASK]": Ends(None, ("<|endoftext|>", "<|user|>", "<|observation|>")),
    "<|im_middle|>": Ends("[BOS]", ("<|im_end|>",)),
    "<|im_end|>": Ends("<|endoftext|>", ("<|im_end|>", "<|endoftext|>")),
    "[e~[": Ends("]~!b[", ("[e~[",)),
    "[INST]": Ends("<s>", ("</s>",)),
    "<|return|>": Ends("<|startoftext|>", ("<|return|>", "<|endoftext|>", "<|call|>")),
    "<|end|>": Ends("<s>", ("<|endoftext|>", "<|end|>")),
    "<｜User｜>": Ends("<｜begin▁of▁sentence｜>", ("<｜end▁of▁sentence｜>",)),
    "<end_of_turn>": Ends("<bos>", ("<eos>", "<end_of_turn>")),
    "<turn|>": Ends("<bos>", ("<eos>", "<turn|>", "<|tool_response>")),
    "<|end_of_role|>": Ends("<|end_of_text|>", ("<|end_of_text|>",)),
    "<|eot_id|>": Ends("<|begin_of_text|>", ("<|eot_id|>", "<|end_of_text|>", "<|eom_id|>")),
    "<|eot|>": Ends("<|begin_of_text|>", ("<|eot|>", "<|end_of_text|>", "<|eom|>")),
    "<end_of_utterance>": Ends("<|begin_of_text|>", ("<|end_of_text|>", "<end_of_utterance>")),
    "<end_of_sentence>": Ends("<beginning_of_sentence>", ("<end_of_sentence>",)),
    "<|end_message|>": Ends(None, ("<|content_model_end_sampling|>",)),
    "": Ends("<s>", ("</s>",)),
}
_MORE_MARKERS = re.compile(
    r"</?(?:think|tool_call|tool_response|arg_key|arg_value|minimax:tool_call)>|<sop>|\[gMASK\]"
    r"|<(?:start|end|begin|beginning)_of_\w+>|\]~!?b[\[\]]|\[e~\[|<\|\"\|>"
)
# The makers do not mark these as special, so they are in the text of a reply.
_ORDINARY = re.compile(
    r"</?(?:think|tool_\w+|arg_\w+|minimax:\w+)>|<｜(?!\w+▁of▁sentence).*|｜DSML｜"
    r"|<\|tool_call\w+\|>|<\|(?:START_OF_TURN|USER|CHATBOT|SYSTEM)_TOKEN\|>"
    r"|<\|(?:START|END)_(?:THINKING|ACTION|TOOL_RESULT)\|>"
)
DEEPSEEK_SPLITS = (
    r"\p{N}{1,3}",
    r"[一-龥぀-ゟ゠-ヿ]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+",
)
# The makers' vocabularies that `tml-renderers` embeds. Kimi's split is o200k's, apart from Han.
_SPLITS = {
    "Qwen3": [QWEN],
    "Qwen35": [QWEN],
    "Glm": [LLAMA3],
    "KimiK2Instruct": [r"\p{Han}+", O200K_SPLIT],
    "KimiK25": [r"\p{Han}+", O200K_SPLIT],
    "DeepSeekV3": DEEPSEEK_SPLITS,
    "DeepSeekV4": DEEPSEEK_SPLITS,
    "O200kBaseChat": [O200K_SPLIT],
}


def ends_of(text):
    return next(ends for marker, ends in _ENDS.items() if marker in text)


def family_folder(name, vocabulary="smol", more=()):
    """A model for one of `SHARED_TEMPLATES` or `CODE_FORMATS`. See `folder_with`."""
    if name in CODE_FORMATS:
        return folder_with(CODE_FORMATS[name], vocabulary, more, name)
    return folder_with(shared(f"templates/{name}.jinja").read_text(), vocabulary, more)


@functools.cache
def folder_with(template, vocabulary="smol", more=(), model_type="llama"):
    """A model whose tokenizer has the template's markers, and `more`. Do not write into it.

    `vocabulary` is "smol", "phi-3-mini", "phi-3-vision", one of `_SPLITS`, "modern" (SmolLM2's
    tokens with Llama 3's split) or "bare" (GPT-2's, with no marker and only its own stop token).
    """
    folder = Path(tempfile.mkdtemp(dir=_scratch().name))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    if model_type == "gpt_oss":
        stops = {"eos_token_id": [200002, 199999, 200012]}
        (folder / "generation_config.json").write_text(json.dumps(stops))
        return folder  # Harmony brings its vocabulary.
    layout = json.loads(_base(vocabulary).read_text())
    if vocabulary == "bare":
        bos, stops = "<|endoftext|>", ("<|endoftext|>",)
    else:
        bos, stops = ends_of(template)
        markers = [*marker_tokens(template), *_MORE_MARKERS.findall(template), *more]
        _add(layout, [*filter(None, [bos]), *stops, *markers])
    ids = {token["content"]: token["id"] for token in layout["added_tokens"]}
    settings = {"bos_token": bos, "eos_token": stops[0]}
    if model_type not in CODE_FORMATS:
        settings["chat_template"] = template
    for name, content in {
        "tokenizer.json": layout,
        "tokenizer_config.json": settings,
        "generation_config.json": {"eos_token_id": [ids[stop] for stop in stops]},
    }.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def _add(layout, markers):
    added = {token["content"]: token for token in layout["added_tokens"]}
    known = layout["model"]["vocab"] | {content: token["id"] for content, token in added.items()}
    size = max(known.values()) + 1
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    for marker in markers:
        if marker not in known:
            known[marker], size = size, size + 1
        added.setdefault(marker, {"id": known[marker], "content": marker, **flags})
        added[marker]["special"] = not _ORDINARY.fullmatch(marker)
    layout["added_tokens"] = sorted(added.values(), key=lambda token: token["id"])


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory(prefix="family-models-")


@functools.cache
def _base(vocabulary):
    if vocabulary in ("smol", "bare"):
        return model_folder(SMOL if vocabulary == "smol" else GPT2) / "tokenizer.json"
    if vocabulary.startswith("phi"):
        return shared(f"tokenizers/{vocabulary}/tokenizer.json")
    folder = Path(tempfile.mkdtemp(dir=_scratch().name))
    if vocabulary == "modern":
        tokenizer = Tokenizer.from_file(str(_base("smol")))
        tokenizer.pre_tokenizer = pre.Sequence(
            [pre.Split(Regex(LLAMA3), "isolated"), pre.ByteLevel(False, use_regex=False)]
        )
        tokenizer.save(str(folder / "tokenizer.json"))
        return folder / "tokenizer.json"
    theirs = getattr(tml.package().tokenizers, f"{vocabulary}Tokenizer")()
    tml.renderer_with(theirs, _SPLITS[vocabulary], "llama", folder)
    return folder / "tokenizer.json"
