"""gpt-oss, in the Harmony format.

The library writes the system message and the tools. The turns are written here as text, so that
they go through the same cache and the same escaping as every other prompt.

The library is `oss-harmony` or `openai-harmony`, which share an import name and an API.
"""

import datetime
import functools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from render_serve.protocol.conversation import Conversation, Message, Notices
from render_serve.protocol.errors import RenderError, SetupError, refuse
from render_serve.render import budget, deadline
from render_serve.render.adapt.audit import first_lossy_tool
from render_serve.render.adapt.efforts import fit_effort
from render_serve.render.adapt.tool_calls import to_json
from render_serve.render.adapt.traits import texts_of
from render_serve.render.encoding.byte_level import CHAR_OF_BYTE
from render_serve.render.formats.checks import REASONING_DROPPED, check
from render_serve.render.formats.extension import SEAM, Draft, Extension

_ROLES = ("system", "developer", "user", "assistant", "tool")
_EFFORTS = ("low", "medium", "high")
_START_ID = 200006
ORDINARY_TOKENS = 199998
_SPECIAL_TOKENS = 1090
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
O200K_SPLIT = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# The library's time is quadratic in the length of a word, and a long run of spaces crashes it.
_BLOCK = 4096
_WORD_BREAK = re.compile(r"(?<!\\)[^\W_][ \",.，。、]|[1-9]{3}")  # In JSON, so past escapes.
_MAX_CACHED_CHARS = 1 << 18
_BYTES_PER_CHAR = 64  # The library encodes the tools, and returns the IDs as a list.
_SECONDS_PER_CHAR = 4e-7


class Harmony(Extension):
    name = "harmony"
    model_types = ("gpt_oss",)
    builds_prompt = True
    escapes_all_roles = True  # As the library does.

    def make_tokenizer(self, own: Tokenizer | None) -> Tokenizer | None:
        encoding()  # So that a missing vocabulary stops start-up, not the first request.
        if own is not None and own.token_to_id("<|start|>") == _START_ID:
            return None
        return build_tokenizer()

    def build(self, conversation: Conversation, date: datetime.date) -> Draft:
        notes = check(conversation, "Harmony", _ROLES)
        effort = _effort(conversation, notes)
        out = [system_message(effort, date, bool(conversation.tools))]
        messages = conversation.messages
        sections = []
        if messages and messages[0].role in ("system", "developer"):
            if messages[0].content is not None and (conversation.tools or _text(messages[0])):
                sections.append(_instructions(messages[0]))
            messages = messages[1:]
        if conversation.tools:
            functions = [tool.get("function", tool) for tool in conversation.tools]
            section, lossy = tools_section(functions, conversation.cache_salt)
            sections.append(section)
            if lossy is not None:
                message = f"Harmony does not show all of tools[{lossy}]."
                notes.add("tool_text_dropped", message, f"tools[{lossy}]")
        if sections:
            out.append(_frame("developer", "\n\n".join(sections)))
        if conversation.continue_final_message:
            out += [*_turns(messages[:-1], notes), _unfinished(messages[-1])]
        else:
            out += _turns(messages, notes)
        if conversation.opens_reply:
            out.append("<|start|>assistant")
        return Draft("".join(out), tuple(notes.values()))


def _effort(conversation: Conversation, notes: Notices) -> str:
    effort = conversation.reasoning_effort or "medium"
    if conversation.thinking is False:
        effort = "none"
    nearest = fit_effort(effort, _EFFORTS, "Harmony", notes)
    if nearest is None or nearest not in _EFFORTS:
        refuse("reasoning_effort", f"must be low, medium or high for Harmony, not {effort!r}")
    return nearest


def _frame(header: str, body: str, end: str = "<|end|>") -> str:
    return f"<|start|>{header}<|message|>{body}{end}"


def _text(message: Message) -> str:
    return "".join(texts_of(message))


def _parts(message: Message) -> str:
    """Harmony encodes each part of a question or an answer by itself."""
    return SEAM.join(texts_of(message))


def _instructions(message: Message) -> str:
    return f"# Instructions\n\n{_text(message)}"


def _turns(messages: Sequence[Message], notes: Notices) -> Iterator[str]:
    answers = (
        index
        for index, message in enumerate(messages)
        if message.role == "assistant" and not message.tool_calls and _text(message)
    )
    last_answer = max(answers, default=-1)
    names: dict[str | None, str] = {}
    for index, message in enumerate(messages):
        if message.role == "user":
            yield _frame("user", _parts(message))
        elif message.role == "assistant":
            names.update((call.id, call.name) for call in message.tool_calls)
            # The model is trained to see no analysis that has already led to an answer.
            if message.reasoning and index <= last_answer:
                notes.add(*REASONING_DROPPED)
            yield from _assistant(message, with_analysis=index > last_answer)
        elif message.role == "tool":
            name = names.get(message.tool_call_id, message.name or "")
            budget.spend(len(name) * budget.CHAR_BYTES, "a tool's name, repeated for each result")
            if not name:
                notes.add("tool_result_unmatched", "A tool result answers no call.")
            yield _frame(f"functions.{name}<|channel|>commentary to=assistant", _text(message))
        elif message.content is not None:
            yield _frame("developer", _instructions(message))


def _assistant(message: Message, with_analysis: bool) -> Iterator[str]:
    text = _text(message)
    if text and message.tool_calls:
        yield _frame("assistant<|channel|>commentary", text)
    if message.reasoning and with_analysis:
        yield _frame("assistant<|channel|>analysis", message.reasoning)
    if text and not message.tool_calls:
        yield _frame("assistant<|channel|>final", _parts(message))
    for call in message.tool_calls:
        arguments = call.arguments
        if not isinstance(arguments, str):
            arguments = "" if arguments is None else to_json(arguments)
        # Library versions differ on this header. This is the form in the model's own template.
        header = f"assistant to=functions.{call.name}<|channel|>commentary json"
        yield _frame(header, arguments, "<|call|>")


def _unfinished(message: Message) -> str:
    written = "".join(_assistant(message, with_analysis=True))
    return written.removesuffix("<|end|>") or _frame("assistant<|channel|>final", "", "")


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
    deadline.expect(len(source) * _SECONDS_PER_CHAR)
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
            pre_tokenizers.Split(Regex(O200K_SPLIT), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    special = range(ORDINARY_TOKENS, ORDINARY_TOKENS + _SPECIAL_TOKENS)
    tokenizer.add_special_tokens([library.decode([token_id]) for token_id in special])
    return tokenizer
