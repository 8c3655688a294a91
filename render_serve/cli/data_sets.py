"""A data set's rows as requests for a mask, and their results as rows that Arrow can load."""

import datetime
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from render_serve.cli.request_files import Record, is_batch_line, request_of
from render_serve.dialects.fields import Fields, quoted
from render_serve.dialects.messages.reader import is_anthropic
from render_serve.dialects.registry import CHAT, MESSAGES, RESPONSES
from render_serve.dialects.training import MASK, PREFIX, write_mask
from render_serve.dialects.writing import as_utf8, json_bytes
from render_serve.pipeline.field_paths import locate_error, locate_notice, locate_span
from render_serve.pipeline.renderer import Renderer
from render_serve.protocol.call import Sources
from render_serve.protocol.conversation import Json, Notice
from render_serve.protocol.errors import RenderError, refuse
from render_serve.protocol.rendered import Rendered

_HISTORIES = ("messages", "conversations", "conversation")
# Only what shapes a prompt is read: a column named `seed`, `n` or `stop` is no request's field.
_FIELDS = frozenset(
    (
        *("tools", "tool_choice", "functions", "documents", "response_format", PREFIX),
        *("chat_template", "chat_template_kwargs", "enable_thinking", "reasoning_effort"),
        *("add_generation_prompt", "continue_final_message", "add_special_tokens"),
        *("truncate_prompt_tokens", "truncation_side", "output_config", "output_format"),
    )
)
_UNLESS_TEXT = ("thinking", "reasoning", "text")  # A request has objects here, and a data set text.
_MAYBE_JSON = (*_HISTORIES, "tools", "documents", "chat_template_kwargs")
# On a reply that is not to be learnt: OpenAI's, slime's and Axolotl's.
_WEIGHTS = ("weight", "step_loss_mask", "training", "train")
_NOTHING_TO_LEARN = Notice("mask_empty", "The mask is all zeros: each reply is marked as left out.")
_SPEAKERS = {"human": "user", "gpt": "assistant", **{r: r for r in ("system", "user", "assistant")}}


class Sample(NamedTuple):
    path: str
    body: Any
    sources: Sources = Sources()  # Where the row holds the body's messages.
    unread: tuple[str, ...] = ()  # Columns.
    unweighted: frozenset[str] = frozenset()  # The paths of replies that are not to be learnt.

    def render(self, renderer: Renderer) -> list[Rendered]:
        try:
            results = renderer.render_request(self.path, self.body)
        except RenderError as error:
            raise locate_error(error, self.sources) from None
        for each in results if self.sources.messages else ():
            each.warnings = tuple(locate_notice(w, self.sources) for w in each.warnings)
            each.message_spans = [locate_span(s, self.sources) for s in each.message_spans or ()]
        for each in results if self.unweighted else ():
            if any(mask := each.assistant_tokens_mask or []):
                for path, _, start, end in each.message_spans or ():
                    if path in self.unweighted:
                        mask[start:end] = [0] * (end - start)
                each.warnings += () if any(mask) else (_NOTHING_TO_LEARN,)
        return results


def sample_of(record: Record, api: str) -> Sample:
    """Raises `RenderError`."""
    path, row = request_of(record, api)
    row = Fields(row).json
    if is_batch_line(record.value):
        key = "input" if path == RESPONSES.path else "messages"
        turns = Fields(row).children(key) if isinstance(row.get(key), list) else []
        return Sample(path, row | {MASK: True}, unweighted=_unweighted(turns, path))
    row = {key: _decoded(key, value) for key, value in row.items()}
    row = {key: value for key, value in row.items() if value is not None}
    key = next(filter(row.__contains__, _HISTORIES), "input")
    if key == "input" and not isinstance(row.get(key), list):
        columns = ", ".join(map(quoted, [*row][:16])) or "none"
        refuse("messages", f"is required: a mask needs a conversation. The columns are {columns}")
    own = (key, "instructions" if key == "input" else "system")
    body = {
        name: value
        for name, value in row.items()
        if name in _FIELDS or name in own or (name in _UNLESS_TEXT and not isinstance(value, str))
    }
    unread = tuple(name for name in row if name not in body and name != MASK)
    body[MASK] = True
    if key == "input":
        path = RESPONSES.path if api == "auto" else path
    # Many data sets in chat form have a column named `system`, so that alone is no sign.
    elif api == MESSAGES.name or (api == "auto" and is_anthropic(body | {"system": None})):
        path = MESSAGES.path
    else:
        return _as_chat(body, key)._replace(unread=unread)
    return Sample(path, body, Sources(), unread, _unweighted(Fields(body).children(key), path))


def _decoded(key: str, value: Any) -> Any:
    """Arrow needs one type for a column, so the Hub's data sets often hold these as JSON text."""
    if key not in _MAYBE_JSON or not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError) as error:
        refuse(key, f"is text that is not JSON: {error}")


def _as_chat(body: Json, key: str) -> Sample:
    row = Fields(body)
    turns = row.children(key)
    messages, paths = [*map(_message, turns)], [turn.path for turn in turns]
    system = body.get("system")
    repeats = messages[:1] and (messages[0].get("role"), messages[0].get("content"))
    if system and repeats != ("system", system):
        messages, paths = [{"role": "system", "content": system}, *messages], ["system", *paths]
    chat = body | {"messages": messages}
    if tools := row.optional("tools", list):
        chat["tools"] = [*map(_tool, tools)]
    is_moved = key != "messages" or len(messages) > len(turns)
    sources = Sources(paths if is_moved else (), fields=[("messages", key)])
    return Sample(CHAT.path, chat, sources, unweighted=_unweighted(turns, CHAT.path))


def _unweighted(turns: Sequence[Fields], path: str) -> frozenset[str]:
    marked = [turn.path for turn in turns if _is_unweighted(turn)]
    if marked and path != CHAT.path:
        refuse(marked[0], "is marked as left out of the mask, which needs a row in chat form")
    return frozenset(marked)


def _is_unweighted(turn: Fields) -> bool:
    marks = {key: turn.json[key] for key in _WEIGHTS if turn.json.get(key) is not None}
    for key, value in marks.items():
        if value not in (0, 1):
            refuse(turn.param(key), "must be 0, 1, true or false: a mask has nothing between")
    return not all(marks.values())


def _message(turn: Fields) -> Json:
    message = {key: value for key, value in turn.json.items() if key not in _WEIGHTS}
    if message.get("role") is not None or message.get("from") is None:
        return message
    if (speaker := turn.required("from", str)) not in _SPEAKERS:
        why = "write calls and results as tool_calls and tool messages"
        refuse(turn.param("from"), f"is {quoted(speaker)}, not human, gpt or system: {why}")
    said = {"role": _SPEAKERS[speaker], "content": turn.required("value", str)}
    return {key: value for key, value in message.items() if key not in ("from", "value")} | said


def _tool(tool: Any) -> Any:
    """A bare function gets the form in which a server would see it."""
    tool = _decoded("tools", tool)
    if isinstance(tool, dict) and "name" in tool and "function" not in tool:
        return {"type": "function", "function": {k: v for k, v in tool.items() if k != "type"}}
    return tool


def write_row(index: int, line: int, result: Rendered | RenderError, today: datetime.date) -> bytes:
    """Every row has every column, and no null.

    Readers take the types from the first rows, so what few rows have is text and never an array.
    """
    row: Json = {"index": index, "line": line}
    row |= {"token_ids": [], "assistant_tokens_mask": [], "message_spans": []}
    row |= {"fingerprint": "", "date": today.isoformat(), "warnings": "", "error": ""}
    if isinstance(result, RenderError):
        row["error"] = as_utf8(result.message)
    else:
        row |= {"token_ids": result.ids, **write_mask(result), "date": result.date.isoformat()}
        row["fingerprint"] = result.fingerprint or ""
        row["warnings"] = as_utf8("\n".join(f"{code}: {why}" for code, why in result.warnings))
    return json_bytes(row) + b"\n"
