"""Chooses a model's extension."""

from importlib.metadata import entry_points

from render_serve.protocol.conversation import Json
from render_serve.protocol.errors import SetupError
from render_serve.render.formats.extension import Extension

ENTRY_POINT_GROUP = "render_serve.formats"


def find_extension(name: str, config: Json) -> Extension:
    """`name` is an extension's name, 'none', or 'auto' to go by the model's config.json."""
    known: list[type[Extension]] = [point.load() for point in entry_points(group=ENTRY_POINT_GROUP)]
    known.append(Extension)
    for kind in known:
        if kind.name == name or (name == "auto" and config.get("model_type") in kind.model_types):
            return kind()
    if name == "auto":
        return Extension()
    raise SetupError(f"no prompt format is named {name!r}")
