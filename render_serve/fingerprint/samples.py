"""The probes' IDs, kept in an exported manifest so that a difference can be shown as text."""

import msgspec


class Samples(msgspec.Struct, frozen=True):
    ids: dict[str, list[int]]  # By probe. One that was refused has no entry.
    pieces: dict[int, str]  # The text of each ID that occurs.
