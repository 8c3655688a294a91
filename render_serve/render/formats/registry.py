"""Chooses a model's extension."""

from collections.abc import Iterator
from importlib.metadata import entry_points

from render_serve.protocol.conversation import Json
from render_serve.protocol.errors import SetupError
from render_serve.render.formats.deepseek import DeepSeekV4, DeepSeekV32
from render_serve.render.formats.extension import Extension
from render_serve.render.formats.harmony import Harmony
from render_serve.render.formats.inkling import Inkling, Inkling2
from render_serve.render.formats.kimi_k3 import KimiK3

ENTRY_POINT_GROUP = "render_serve.formats"
_BUILT_IN: tuple[type[Extension], ...] = (
    *(Harmony, DeepSeekV32, DeepSeekV4, Inkling, Inkling2, KimiK3),
    Extension,
)


def _plug_ins() -> Iterator[type[Extension]]:
    """A broken one stops start-up: going on without it could change the IDs unnoticed."""
    for point in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda point: point.name):
        where = f"the prompt format plug-in {point.name!r} ({point.value})"
        try:
            kind = point.load()
        except Exception as error:  # Importing other people's code can raise anything.
            raise SetupError(f"cannot load {where}: {error!r}") from error
        if not (isinstance(kind, type) and issubclass(kind, Extension)):
            raise SetupError(f"{where} is not a subclass of Extension")
        yield kind


def is_plug_in(extension: Extension) -> bool:
    return type(extension) not in _BUILT_IN


def find_extension(name: str, config: Json) -> Extension:
    """`name` is an extension's name, 'none', or 'auto' to go by the model's config.json.

    A plug-in outranks a built-in format with the same name or model type.
    """
    if name == "none":
        return Extension()
    known: list[type[Extension]] = [*_plug_ins(), *_BUILT_IN]
    for kind in known:
        if kind.name == name or (name == "auto" and config.get("model_type") in kind.model_types):
            return kind()
    if name == "auto":
        return Extension()
    names = ", ".join(sorted({kind.name for kind in known}))
    raise SetupError(f"--prompt-format must be auto or one of {names}; not {name!r}")
