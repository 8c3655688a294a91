"""Works out a renderer's fingerprint."""

from typing import TYPE_CHECKING

from render_serve.fingerprint.manifest import Manifest, hash_value

if TYPE_CHECKING:
    from render_serve.render.renderer import Renderer


def build_manifest(renderer: "Renderer") -> Manifest:
    """Called last while a renderer is built: all of it works but `fingerprint`."""
    templates = {name: template.source for name, template in renderer.templates.items()}
    parts = {
        "encoding": hash_value(renderer.tokenizer.backend.to_str()),
        "templates": hash_value(templates),
    }
    return Manifest(parts)
