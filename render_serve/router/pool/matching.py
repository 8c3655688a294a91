"""Which of the router's models a worker serves, by the names that it lists."""

from collections.abc import Sequence
from typing import NamedTuple

from render_serve.backends.listing import Listing
from render_serve.pipeline.model import ServedModel


class Match(NamedTuple):
    model: ServedModel
    own_adapter: str | None  # Set if the worker has this model only as an adapter.


def matches(models: Sequence[ServedModel], listing: Listing) -> list[Match]:
    """The worker is used for the first: its base model's, and else an adapter's."""
    as_base = [Match(m, None) for m in models if not set(m.names).isdisjoint(listing.names)]
    taken = {match.model.base for match in as_base}
    return as_base + [
        Match(model, adapter)
        for model in models
        if model.base not in taken
        and (adapter := next((name for name in model.names if name in listing.adapters), None))
    ]
