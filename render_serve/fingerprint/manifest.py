"""A render fingerprint: named parts, each with its own hash, under one digest.

The format is specified in docs/fingerprint.md. Files that any release wrote must keep opening.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeAlias

import msgspec

from render_serve.protocol.errors import SetupError

FORMAT_VERSION = 1

Facts: TypeAlias = Mapping[str, str]


def json_text(value: Any, *, sort_keys: bool = True) -> str:
    """Compact JSON with the fewest escapes. Half a surrogate pair stays a `\\uXXXX` escape."""
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), sort_keys=sort_keys)
    return text.encode("utf-8", "backslashreplace").decode()


def hash_value(value: Any) -> str:
    return hashlib.sha256(json_text(value).encode()).hexdigest()


class Samples(msgspec.Struct, frozen=True):
    ids: dict[str, list[int]]  # By probe. One that was refused has no entry.
    pieces: dict[int, str]  # The text of each ID that occurs.


class ManifestError(SetupError):
    """A manifest is damaged, or too new to read. The message is one line."""


class _StoredPart(msgspec.Struct):
    hash: str
    facts: dict[str, str]


class _Stored(msgspec.Struct):
    digest: str
    complete: bool
    parts: dict[str, _StoredPart]
    info: dict[str, Any] = {}
    samples: Samples | None = None


@dataclass(frozen=True)
class Manifest:
    parts: Mapping[str, Facts]
    complete: bool = True  # False: equality cannot be established, so it matches nothing.
    # The rest is outside the digest, and serves only to explain a difference.
    info: Facts = field(default_factory=dict, compare=False)
    samples: Samples | None = field(default=None, compare=False, repr=False)

    @cached_property
    def hashes(self) -> Mapping[str, str]:
        return {name: hash_value(dict(facts)) for name, facts in self.parts.items()}

    @cached_property
    def digest(self) -> str:
        return hash_value(
            {"complete": self.complete, "parts": self.hashes, "version": FORMAT_VERSION}
        )

    @property
    def vocabulary(self) -> str:
        """Equal for two manifests when every ID stands for the same token in both."""
        return self.hashes["vocabulary"]

    @property
    def escapes(self) -> bool:
        """Whether this renderer is known never to turn users' text into control tokens."""
        return self.parts.get("options", {}).get("control_tokens") in ("escape", "reject")

    def matches(self, other: "Manifest") -> bool:
        return self.accepts(other.digest)

    def accepts(self, digest: str) -> bool:
        """Whether IDs that carry `digest` are those that this renderer would have made."""
        return self.complete and digest == self.digest

    def to_json(self, *, samples: bool = False) -> dict[str, Any]:
        """The value of `render_fingerprint` in `/server_info`; with `samples`, an export."""
        value = {
            "version": FORMAT_VERSION,
            "digest": self.digest,
            "complete": self.complete,
            "parts": {
                name: {"hash": self.hashes[name], "facts": dict(facts)}
                for name, facts in self.parts.items()
            },
            "info": dict(self.info),
        }
        if samples and self.samples is not None:
            value["samples"] = msgspec.to_builtins(self.samples, str_keys=True)
        return value

    @classmethod
    def from_json(cls, value: Any, source: str = "the manifest") -> Self:
        """Reads `to_json`'s value, or a `/server_info` reply, and checks every hash.

        Raises `ManifestError`, naming `source`.
        """
        if isinstance(value, dict) and "render_fingerprint" in value:
            value = value["render_fingerprint"]
        if not isinstance(value, dict) or not value.keys() & {"digest", "parts"}:
            raise ManifestError(f"{source} is not a render fingerprint")
        version = value.get("version")
        if type(version) is not int or version < 1:
            raise ManifestError(f"{source} is damaged: it has no valid format version")
        if version > FORMAT_VERSION:
            raise ManifestError(
                f"{source} has fingerprint format {version}, and this release reads up to "
                f"{FORMAT_VERSION}: upgrade render-serve"
            )
        try:
            stored = msgspec.convert(value, _Stored, str_keys=True)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise ManifestError(f"{source} is damaged: {error}") from error
        manifest = cls(
            {name: part.facts for name, part in stored.parts.items()},
            stored.complete,
            {name: text for name, text in stored.info.items() if isinstance(text, str)},
            stored.samples,
        )
        if (fault := _fault(manifest, stored)) is not None:
            raise ManifestError(f"{source} is damaged: {fault}")
        return manifest

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        """Raises `ManifestError`."""
        try:
            value = json.loads(Path(path).read_bytes())
        except OSError as error:
            raise ManifestError(f"cannot read {path}: {error.strerror}") from error
        except (ValueError, RecursionError) as error:
            raise ManifestError(f"{path} is damaged: it is not valid JSON ({error})") from error
        return cls.from_json(value, os.fspath(path))


def _fault(manifest: Manifest, stored: _Stored) -> str | None:
    if "vocabulary" not in stored.parts:
        return "it has no vocabulary part"
    for name, part in stored.parts.items():
        if part.hash != manifest.hashes[name]:
            return f"the part {name!r} does not match its hash"
    if stored.digest != manifest.digest:
        return "its parts do not match its digest"
    behaviour = manifest.parts.get("behaviour", {})
    for name, ids in stored.samples.ids.items() if stored.samples else ():
        if behaviour.get(name) != hash_value(ids):
            return f"the sample {name!r} does not match its hash"
    return None
