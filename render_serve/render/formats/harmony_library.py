"""What comes from the Harmony library: the system message, tool signatures and the vocabulary.

The library is `oss-harmony` or `openai-harmony`, which share an import name and an API.
"""

import datetime
import functools
import json
import re
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from render_serve.protocol.errors import RenderError, SetupError
from render_serve.render import budget, hurry
from render_serve.render.adapt.audit import first_lossy_tool
from render_serve.render.output.byte_level import CHAR_OF_BYTE

ORDINARY_TOKENS = 199998
_SPECIAL_TOKENS = 1090
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_O200K_SPLIT = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# The library's time is quadratic in the length of a word, and a long run of spaces crashes it.
_BLOCK = 4096
_WORD_BREAK = re.compile(r"(?<!\\)[^\W_][ \",.，。、]|[1-9]{3}")  # In JSON, so past escapes.
_MAX_CACHED_CHARS = 1 << 18
_BYTES_PER_CHAR = 64  # The library encodes the tools, and returns the IDs as a list.
_SECONDS_PER_CHAR = 4e-7


@functools.cache
def encoding() -> Any:
    import openai_harmony as harmony

    try:
        return harmony.load_harmony_encoding(harmony.HarmonyEncodingName.HARMONY_GPT_OSS)
    except harmony.HarmonyError as error:
        raise SetupError(
            f"Harmony cannot load its vocabulary ({error}): install oss-harmony in place of "
            "openai-harmony, or set TIKTOKEN_ENCODINGS_BASE to a folder with o200k_base.tiktoken"
        ) from error


@functools.lru_cache(maxsize=32)
def system_message(effort: str, date: datetime.date, has_tools: bool) -> str:
    import openai_harmony as harmony

    content = harmony.SystemContent.new().with_conversation_start_date(date.isoformat())
    content = content.with_reasoning_effort(harmony.ReasoningEffort[effort.upper()])
    messages = [harmony.Message.from_role_and_content(harmony.Role.SYSTEM, content)]
    if has_tools:  # The system message then says where calls go.
        messages.append(_developer_message([{"name": "any"}]))
    ids = encoding().render_conversation(harmony.Conversation.from_messages(messages))
    return "".join(encoding().decode_utf8(ids).partition("<|end|>")[:2])


def tools_section(
    functions: list[dict[str, Any]], cache_salt: str | None
) -> tuple[str, int | None]:
    """The tools as TypeScript, and the index of the first one that loses some of its wording."""
    source = json.dumps(functions, ensure_ascii=False)
    blocks = range(0, len(source) - _BLOCK, _BLOCK)
    if not all(_WORD_BREAK.search(source, start, start + _BLOCK) for start in blocks):
        raise RenderError(f"tools hold over {_BLOCK} characters with no word break", param="tools")
    write = _tools_section if len(source) <= _MAX_CACHED_CHARS else _tools_section.__wrapped__
    return write(source, cache_salt)


@functools.lru_cache(maxsize=32)
def _tools_section(source: str, cache_salt: str | None) -> tuple[str, int | None]:
    budget.require(len(source) * _BYTES_PER_CHAR, "the tools", "tools")
    hurry.expect(len(source) * _SECONDS_PER_CHAR)
    functions = json.loads(source)
    try:
        text: str = encoding().decode_utf8(encoding().render(_developer_message(functions)))
    except (ValueError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise RenderError(f"Harmony cannot write these tools: {cause}", param="tools") from error
    text = text.removeprefix("<|start|>developer<|message|>").removesuffix("<|end|>")
    return text, first_lossy_tool(functions, text)


def _developer_message(functions: list[dict[str, Any]]) -> Any:
    import openai_harmony as harmony

    tools = [
        harmony.ToolDescription.new(
            function.get("name", ""), function.get("description") or "", function.get("parameters")
        )
        for function in functions
    ]
    content = harmony.DeveloperContent.new().with_function_tools(tools)
    return harmony.Message.from_role_and_content(harmony.Role.DEVELOPER, content)


def build_tokenizer() -> Tokenizer:
    """The library's vocabulary as a `tokenizers` pipeline. Takes a few seconds."""
    library = encoding()
    vocabulary = {
        library.decode([rank], errors="surrogateescape")
        .encode(errors="surrogateescape")
        .decode("latin-1")
        .translate(CHAR_OF_BYTE): rank
        for rank in range(ORDINARY_TOKENS)
    }
    # tiktoken joins whichever neighbours make the token of lowest rank, so every cut is a merge.
    tokens = list(vocabulary)  # Half a million pairs share these strings, in place of new ones.
    merges = [
        (tokens[vocabulary[token[:cut]]], tokens[vocabulary[token[cut:]]])
        for token in vocabulary
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_O200K_SPLIT), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    special = range(ORDINARY_TOKENS, ORDINARY_TOKENS + _SPECIAL_TOKENS)
    tokenizer.add_special_tokens([library.decode([token_id]) for token_id in special])
    return tokenizer
