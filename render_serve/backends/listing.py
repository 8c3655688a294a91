"""What a server lists at /v1/models: the names of its base model, and its LoRA adapters."""

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from render_serve.protocol.conversation import Json

MOST_CARDS = 4096
_LONGEST_TEXT = 1024  # Of a name or a path.


class Listing(NamedTuple):
    names: tuple[str, ...]
    adapters: Mapping[str, str | None]  # Each one's path, if it reports one.


def cards_in(reply: Json) -> list[Json]:
    """Those of base models come first."""
    listed = reply.get("data")
    cards = [c for c in listed[:MOST_CARDS] if isinstance(c, dict)] if type(listed) is list else []
    return sorted(cards, key=_is_adapter)


def read_listing(cards: Sequence[Json], takes_adapters: bool = True) -> Listing:
    named = [(name, card) for card in cards if (name := _text(card.get("id")))]
    roots = {name: card.get("root") for name, card in named if not _is_adapter(card)}
    # An engine has one base model, whatever `parent` calls it. A gateway that lists several could
    # have the adapter on any of them, so each of its cards is a model like another.
    if not takes_adapters or len({str(root or name) for name, root in roots.items()}) > 1:
        return Listing(tuple(dict(named)), {})
    adapters = {name: _text(card.get("root")) for name, card in named if _is_adapter(card)}
    # vLLM looks among its adapters first, so one may hide a name of the base.
    names = tuple(name for name in roots if name not in adapters)
    return Listing(names, adapters)


def adapters_in(reported: Json) -> Mapping[str, str | None]:
    """From names and paths, within the bounds of a listing."""
    items = islice(reported.items(), MOST_CARDS)
    return {name: _text(path) for name, path in items if _text(name)}


def _is_adapter(card: Json) -> bool:
    return bool(card.get("parent"))


def _text(value: object) -> str | None:
    return value if isinstance(value, str) and 0 < len(value) <= _LONGEST_TEXT else None
