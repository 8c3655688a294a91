"""Render chat requests to token IDs once, and prove that the worker agrees."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from render_serve.pipeline.renderer import Renderer
    from render_serve.protocol.errors import RenderError, SetupError
    from render_serve.protocol.rendered import Rendered
    from render_serve.records.reader import read_samples

__all__ = ["RenderError", "Rendered", "Renderer", "SetupError", "read_samples"]

# Lazy, so that a bare GPU host can import the kernels without the renderer's dependencies.
_HOMES = {
    "RenderError": "protocol.errors",
    "SetupError": "protocol.errors",
    "Rendered": "protocol.rendered",
    "Renderer": "pipeline.renderer",
    "read_samples": "records.reader",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
