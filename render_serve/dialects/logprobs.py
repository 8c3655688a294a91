"""Logprobs in the shapes of vLLM's token routes, and of OpenAI's chat and completions."""

from collections.abc import Callable, Sequence
from typing import Any

from render_serve.dialects.fields import INT32_MAX, Fields, whole_number, wrong_type
from render_serve.protocol.conversation import Json
from render_serve.protocol.engine import IMPOSSIBLE, Logprob, PositionLogprobs
from render_serve.protocol.errors import refuse
from render_serve.protocol.reply import Step
from render_serve.render import budget

_TEXT_COPIES = 8
_AS_ID = "token_id:"


def _finite(logprob: float) -> float:
    return logprob if logprob > IMPOSSIBLE else IMPOSSIBLE


def _candidates(position: PositionLogprobs) -> list[Logprob]:
    """vLLM's order: the chosen token, then the others by rank."""
    chosen = position.chosen
    return [chosen, *(entry for entry in position.top if entry.token_id != chosen.token_id)]


def _position(chosen: Logprob, candidates: list[Logprob], count: int | None) -> PositionLogprobs:
    # The chosen token is listed whether or not it is among the best `count`.
    if count is not None and len(candidates) > count:
        candidates = [entry for entry in candidates if entry.token_id != chosen.token_id]
    return PositionLogprobs(chosen, sorted(candidates, key=lambda entry: entry.rank)[:count])


def _write_entry(entry: Logprob) -> Json:
    rank = entry.rank or None  # 0: the engine did not say.
    return {"token_id": entry.token_id, "logprob": _finite(entry.logprob), "rank": rank}


def _read_logprob(fields: Fields, key: str) -> float:
    logprob = fields.number(key, -1e300, 1e300)
    if logprob is None:
        wrong_type(fields.param(key), "a number", None)
    return logprob


def _read_entry(entry: Fields, token_id: Any) -> Logprob:
    logprob = _read_logprob(entry, "logprob")
    token_id = whole_number(token_id, entry.param("token_id"), 0, INT32_MAX)
    return Logprob(token_id, logprob, entry.integer("rank", 0) or 0)


def write_token_logprobs(positions: Sequence[PositionLogprobs]) -> Json:
    content = [
        {
            **_write_entry(position.chosen),
            "top_logprobs": [*map(_write_entry, _candidates(position))],
        }
        for position in positions
    ]
    return {"content": content}


def chosen_logprobs(positions: Sequence[PositionLogprobs]) -> list[float]:
    return [_finite(position.chosen.logprob) for position in positions]


def read_token_logprobs(logprobs: Fields, count: int | None) -> list[PositionLogprobs]:
    """`count` is how many alternatives were asked for; None keeps all that are listed."""
    return [
        _position(
            _read_entry(entry, entry.json.get("token_id")),
            [_read_entry(top, top.json.get("token_id")) for top in entry.children("top_logprobs")],
            count,
        )
        for entry in logprobs.children("content")
    ]


def read_completion_logprobs(
    logprobs: Fields, ids: Sequence[int], count: int
) -> list[PositionLogprobs]:
    """From a completion whose tokens are named by ID. Only the best `count` have a known rank."""
    tables = logprobs.children("top_logprobs")
    if len(tables) != len(ids):
        refuse(logprobs.param("top_logprobs"), "must have one entry for each token")
    positions = []
    for token_id, table in zip(ids, tables, strict=True):
        found = {}
        for name in table.json:
            number = name.removeprefix(_AS_ID)
            if number == name or not number.isdecimal() or len(number) > 10:
                refuse(table.path, "must have token IDs as its keys")
            found[int(number)] = _read_logprob(table, name)
        if token_id not in found:
            refuse(table.path, "must hold the chosen token")
        chosen = Logprob(token_id, found[token_id], 0)
        if len(found) > count:  # It is listed whether or not it is among the best.
            del found[token_id]
        best = sorted(found.items(), key=lambda item: -item[1])[:count]
        top = [Logprob(*item, rank) for rank, item in enumerate(best, 1)]
        chosen = next((entry for entry in top if entry.token_id == token_id), chosen)
        positions.append(PositionLogprobs(chosen, top))
    return positions


def write_prompt_logprobs(
    positions: Sequence[PositionLogprobs | None], name: Callable[[int], str] | None = None
) -> list[Json | None]:
    return [
        position
        and {
            str(entry.token_id): {
                "logprob": _finite(entry.logprob),
                "rank": entry.rank,
                "decoded_token": name and name(entry.token_id),
            }
            for entry in _candidates(position)
        }
        for position in positions
    ]


def read_prompt_logprobs(
    body: Fields, count: int | None, prompt: Sequence[int] = ()
) -> list[PositionLogprobs | None] | None:
    """Without the `prompt`, its token must come first in each table, as in Python's vLLM."""
    items = body.optional("prompt_logprobs", list)
    if items is None:
        return None
    if prompt and len(items) != len(prompt):
        refuse(body.param("prompt_logprobs"), "must have one entry for each token")
    positions: list[PositionLogprobs | None] = []
    for i, item in enumerate(items):
        if item is None or item == {}:
            positions.append(None)
            continue
        table = Fields(item, f"{body.param('prompt_logprobs')}[{i}]")
        if not all(key.isdecimal() and len(key) <= 10 for key in item):
            refuse(table.path, "must have token IDs as its keys")
        entries = [_read_entry(table.child(key), int(key)) for key in item]
        chosen = next((e for e in entries if not prompt or e.token_id == prompt[i]), None)
        if chosen is None:
            refuse(table.path, "must hold the prompt's token")
        positions.append(_position(chosen, entries, count))
    return positions


class TokenNames:
    """Writes logprobs with each token's text."""

    def __init__(self, token_bytes: Callable[[int], bytes], as_ids: bool = False) -> None:
        self._bytes = token_bytes
        self._as_ids = as_ids

    def name(self, token_id: int) -> str:
        if self._as_ids:
            return f"{_AS_ID}{token_id}"
        return self._bytes(token_id).decode(errors="replace")

    def cost(self, step: Step) -> int:
        """The memory that a step takes in a reply that is written whole."""
        size = sum(map(len, map(self._bytes, step.token_ids))) * _TEXT_COPIES
        for position in filter(None, (*(step.logprobs or ()), *(step.prompt_logprobs or ()))):
            for entry in (position.chosen, *position.top):
                size += budget.LOGPROB_BYTES + len(self._bytes(entry.token_id)) * 2 * _TEXT_COPIES
        return size + len(step.token_ids) * 2 * budget.TOKEN_BYTES

    def chat(self, positions: Sequence[PositionLogprobs]) -> list[Json]:
        return [
            {**self._entry(position.chosen), "top_logprobs": [*map(self._entry, position.top)]}
            for position in positions
        ]

    def completion(
        self, ids: Sequence[int], positions: Sequence[PositionLogprobs | None], offset: int
    ) -> tuple[Json, int]:
        """Also returns the text offset that follows these tokens."""
        offsets = []
        for token_id in ids:
            offsets.append(offset)
            # A character that is split between tokens counts once, at its first byte.
            offset += sum(byte & 0xC0 != 0x80 for byte in self._bytes(token_id))
        return {
            "text_offset": offsets,
            "tokens": [*map(self.name, ids)],
            "token_logprobs": [entry and _finite(entry.chosen.logprob) for entry in positions],
            "top_logprobs": [entry and self._table(entry) for entry in positions],
        }, offset

    def _entry(self, entry: Logprob) -> Json:
        return {
            "token": self.name(entry.token_id),
            "logprob": _finite(entry.logprob),
            "bytes": list(self._bytes(entry.token_id)),
        }

    def _table(self, position: PositionLogprobs) -> dict[str, float]:
        table: dict[str, float] = {}
        for entry in _candidates(position):  # Broken bytes share a name; the first one keeps it.
            table.setdefault(self.name(entry.token_id), _finite(entry.logprob))
        return table
