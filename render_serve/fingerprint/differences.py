"""Says how two fingerprints or two prompts differ, and which flags would make them agree."""

import json
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from render_serve.fingerprint.manifest import Facts, Manifest, json_text

Piece: TypeAlias = Callable[[int], str]  # The text of one ID.

_BEFORE, _AFTER = 8, 4
_LONGEST_PIECE = 40
_FACTS_SHOWN = 6
_LONGEST_VALUE = 100


class Excerpt(NamedTuple):
    ids: tuple[int, ...]
    pieces: tuple[str, ...]
    length: int  # Of the whole prompt.

    def __str__(self) -> str:
        if not self.ids:
            return "(the prompt ends here)"
        return f"{' '.join(repr(piece[:_LONGEST_PIECE]) for piece in self.pieces)}  {[*self.ids]}"


class TokenDifference(NamedTuple):
    """Holds prompt text: log it for a probe, never for a user's request."""

    position: int
    before: str
    ours: Excerpt
    theirs: Excerpt

    def lines(self, names: tuple[str, str]) -> list[str]:
        width = max(map(len, names)) + 1
        place = f"after {self.before!r}" if self.position else "at the start"
        return [
            f"token {self.position}, {place}",
            f"  {names[0] + ':':<{width}} {self.ours}",
            f"  {names[1] + ':':<{width}} {self.theirs}",
        ]


def shared_prefix(a: Sequence[object], b: Sequence[object]) -> int:
    unequal = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(unequal, min(len(a), len(b)))


def shown_ids(ids: Sequence[int], at: int) -> Sequence[int]:
    """The IDs whose text is needed to show a difference at `at`."""
    return ids[max(0, at - _BEFORE) : at + _AFTER]


def first_difference(
    ours: Sequence[int], theirs: Sequence[int], our_piece: Piece, their_piece: Piece | None = None
) -> TokenDifference | None:
    at = shared_prefix(ours, theirs)
    if at == len(ours) == len(theirs):
        return None

    def excerpt(ids: Sequence[int], piece: Piece) -> Excerpt:
        shown = tuple(ids[at : at + _AFTER])
        return Excerpt(shown, tuple(map(piece, shown)), len(ids))

    before = "".join(map(our_piece, ours[max(0, at - _BEFORE) : at]))[-2 * _LONGEST_PIECE :]
    return TokenDifference(
        at, before, excerpt(ours, our_piece), excerpt(theirs, their_piece or our_piece)
    )


class Change(NamedTuple):
    fact: str
    ours: str | None  # None: that side has no such fact.
    theirs: str | None


class PartDifference(NamedTuple):
    name: str
    changes: tuple[Change, ...]


@dataclass(frozen=True)
class Explanation:
    parts: tuple[PartDifference, ...]
    flags: tuple[str, ...]  # For their command line: "--date 2025-01-31" or "drop --date".
    notes: tuple[str, ...]  # Causes that no flag mends.
    incomplete: tuple[str | None, str | None]  # Why ours, and why theirs, matches nothing.

    @property
    def equal(self) -> bool:
        return not self.parts and not any(self.incomplete)

    def findings(self, names: tuple[str, str]) -> list[str]:
        """What differs, without the advice. Safe for a log or a terminal."""
        lines = [
            f"{name}: the fingerprint is incomplete and matches nothing: {reason}"
            for name, reason in zip(names, self.incomplete, strict=True)
            if reason
        ]
        for part in self.parts:
            lines += _describe(part, names)
        return [printable(line) for line in (*lines, *self.notes)]

    def lines(self, names: tuple[str, str] = ("ours", "theirs")) -> list[str]:
        advice = [printable(f"to agree, on {names[1]}: {', '.join(self.flags)}")]
        return self.findings(names) + (advice if self.flags else [])

    def __str__(self) -> str:
        return "\n".join(self.lines())


def explain(ours: Manifest, theirs: Manifest) -> Explanation:
    """Its flags are for `theirs`. Swap the arguments to get those for `ours`."""
    parts = []
    for name in {**ours.parts, **theirs.parts}:
        if ours.hashes.get(name) != theirs.hashes.get(name):
            a, b = ours.parts.get(name, {}), theirs.parts.get(name, {})
            changes = (Change(fact, a.get(fact), b.get(fact)) for fact in {**a, **b})
            parts.append(PartDifference(name, tuple(c for c in changes if c.ours != c.theirs)))
    changed = {part.name: part.changes for part in parts}
    flags = tuple(_flags(changed, ours, theirs))
    return Explanation(
        tuple(parts),
        flags,
        tuple(_notes(changed, flags, ours.info, theirs.info)),
        (_incomplete(ours), _incomplete(theirs)),
    )


def printable(text: str) -> str:
    """Text from a file or a server, made unable to break a line or drive a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def abridge(value: str | None) -> str:
    if value is None:
        return "(not set)"
    if re.fullmatch(r"[0-9a-f]{64}", value):
        return value[:12]
    return value if len(value) <= _LONGEST_VALUE else value[: _LONGEST_VALUE - 3] + "..."


def _incomplete(manifest: Manifest) -> str | None:
    return None if manifest.complete else manifest.info.get("incomplete") or "no reason is given"


def _describe(part: PartDifference, names: tuple[str, str]) -> list[str]:
    shown, more = part.changes[:_FACTS_SHOWN], len(part.changes) - _FACTS_SHOWN
    rest = f"and {more} more" if more > 0 else ""
    if part.name == "behaviour":
        return [f"behaviour differs on: {', '.join(c.fact for c in shown)} {rest}".rstrip()]
    lines = [f"{part.name}:"]
    for fact, ours, theirs in shown:
        a, b = map(abridge, _from_difference(ours, theirs))
        sides = [f"{names[0]} {a}", f"{names[1]} {b}"]
        if sum(map(len, sides)) < 70:
            lines.append(f"  {fact}: {', '.join(sides)}")
        else:
            lines += [f"  {fact}:", *(f"    {side}" for side in sides)]
    return [*lines, f"  {rest}"] if rest else lines


def _from_difference(a: str | None, b: str | None) -> tuple[str | None, str | None]:
    """Long values lose a shared start, which would otherwise be all that is shown of them."""
    if a is None or b is None or max(len(a), len(b)) <= _LONGEST_VALUE:
        return a, b
    skip = shared_prefix(a, b) - _LONGEST_VALUE // 3
    return (f"...{a[skip:]}", f"...{b[skip:]}") if skip > 0 else (a, b)


def _set(name: str, value: str | None) -> str:
    flag = name.replace("_", "-")
    if value is None or value == "false":
        return f"drop --{flag}"
    return f"--{flag}" if value == "true" else f"--{flag} {shlex.quote(value)}"


def _flags(
    changed: dict[str, tuple[Change, ...]], ours: Manifest, theirs: Manifest
) -> Iterator[str]:
    def differs(key: str) -> bool:
        return ours.info.get(key) != theirs.info.get(key)

    options = {change.fact: change.ours for change in changed.get("options", ())}
    from_files = changed.keys() & {"vocabulary", "encoding", "templates", "variables"}
    by_commit = not differs("model") and differs("commit") and "commit" in ours.info
    if from_files and by_commit:
        yield _set("revision", ours.info["commit"])
    # A match profile changes two defaults, so where it is not followed that has to be said.
    match, loader = options.get("match"), ours.info.get("tokenizer_loader")
    if match == "vllm" and ours.parts["options"].get("control_tokens") == "escape":
        options["control_tokens"] = "escape"
    if match is None:
        by_loader = bool(from_files - {"templates"}) and differs("tokenizer_loader")
    else:
        by_loader = (match == "vllm") != (loader == "transformers")
    if by_loader:
        yield _set("tokenizer_loader", loader)
    if "templates" in changed:
        if "chat_template" in theirs.info and "chat_template" not in ours.info:
            yield "drop --chat-template"
        elif "chat_template" in ours.info or not by_commit:
            yield "--chat-template FILE (the other side's template)"
    if "kwargs" in changed:
        yield _set("default_chat_template_kwargs", _kwargs_text(ours.parts.get("kwargs", {})))
    for name, value in options.items():
        yield _set(name, value)
    for change in changed.get("extension", ()):
        if change.fact == "name":
            yield _set("prompt_format", change.ours)


def _kwargs_text(facts: Facts) -> str | None:
    try:
        values: dict[str, Any] = {name: json.loads(text) for name, text in facts.items()}
    except (ValueError, RecursionError):
        return "JSON"
    return json_text(values, sort_keys=False) if values else None


def _notes(
    changed: dict[str, tuple[Change, ...]], flags: tuple[str, ...], ours: Facts, theirs: Facts
) -> Iterator[str]:
    explained = any("--revision" in flag or "--tokenizer-loader" in flag for flag in flags)
    if "vocabulary" in changed and not explained:
        yield "IDs mean other tokens on the two sides: load the same model files on both"
    elif changed.keys() & {"encoding", "variables"} and not flags:
        yield "the tokenizer files differ: load the same model files on both sides"
    images = {change.fact for change in changed.get("images", ())}
    if "tokens" in images:
        yield "only one side renders these images: compare the releases, --media and the files"
    elif images - {"rules", "roles", "expansions"}:
        yield "the image processors differ: compare --mm-processor-kwargs and the processor's files"
    versions = [
        f"{key.removeprefix('version.')} {value} against {theirs.get(key, 'none')}"
        for key, value in ours.items()
        if key.startswith("version.") and theirs.get(key) != value
    ]
    of_format = {change.fact for change in changed.get("extension", ())}
    if "package" in of_format:
        yield "a plug-in writes the prompt: install the same plug-ins on both sides"
    by_code = (
        "rules" in changed
        or of_format == {"version"}
        or "rules" in images
        or images == {"expansions"}
    )
    if by_code or changed.keys() == {"behaviour"}:
        detail = f" ({', '.join(versions)})" if versions else ""
        yield f"the code that renders differs: install the same versions on both sides{detail}"
