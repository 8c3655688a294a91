"""`render-serve worker MODEL`: an engine worker."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from render_serve.api.options import ServerOptions
from render_serve.cli.flags import flags, gather
from render_serve.engine_worker.options import EngineOptions, WorkerOptions
from render_serve.protocol.errors import SetupError
from render_serve.render.options import RenderOptions

if TYPE_CHECKING:
    from render_serve.api.service import TextSide
    from render_serve.engine_worker.service.stepper import Stepper


def require_engine_extra() -> None:
    if missing := [name for name in ("torch", "safetensors", "llguidance") if not find_spec(name)]:
        raise SetupError(f"a worker needs {', '.join(missing)}: pip install 'render-serve[engine]'")


def fetch_weights(model: str, revision: str | None) -> Path:
    """The model's folder, with weights. It imports torch only if they must be downloaded."""
    from render_serve.render.model_files import locate

    small_files = ["config.json", "generation_config.json", "tokenizer.json"]
    folder = locate(model, revision, small_files)
    if not any(folder.glob("model*.safetensors")):
        from render_serve.engine_worker.models.loader import load_config

        load_config(folder)  # Refuses an unsupported model before the long download.
    return locate(model, revision, [*small_files, "model*.safetensors*"])


@click.command("worker")
@click.argument("model")
@flags(ServerOptions, EngineOptions, WorkerOptions, RenderOptions)
def command(model: str, **values: Any) -> None:
    """Run an engine worker: token IDs or chat in, generated tokens out."""
    require_engine_extra()
    from render_serve.api.server import prepare, serve
    from render_serve.api.service import Service
    from render_serve.cli.wiring import load_text_side, model_names
    from render_serve.engine_worker.service.gate import Gate, read_manifests

    options, own = gather(ServerOptions, values), gather(WorkerOptions, values)
    rendering = gather(RenderOptions, values)
    manifests = read_manifests(own)
    listener = prepare(options)
    text = None if own.skip_tokenizer_init else load_text_side(model, rendering)
    if text is not None:
        manifests = [text.renderer.fingerprint]
    stepper, weights = _load(model, gather(EngineOptions, values), rendering, text)

    from render_serve.engine_worker.service.routes import worker_routes
    from render_serve.engine_worker.service.worker import Worker

    names = model_names(model, options)
    gate = Gate(
        digests=[manifest.digest for manifest in manifests if manifest.complete],
        require_fingerprint=own.require_fingerprint,
        accepts_text=text is not None,
        escapes_control_tokens=text is not None and manifests[0].escapes,
    )
    worker = Worker(stepper, gate, own, name=names[0], weights=weights)
    service = Service(
        role="worker",
        model_names=names,
        manifest=manifests[0],
        options=options,
        text=text,
        engine=worker,
    )
    serve(service, listener, [worker_routes(worker, options)])


def _load(
    model: str, options: EngineOptions, rendering: RenderOptions, text: "TextSide | None"
) -> "tuple[Stepper, str]":
    """The engine on its thread, and the identity of its weights."""
    from render_serve.engine_worker.core.engine import Vocabulary
    from render_serve.engine_worker.core.loading import load_engine, weights_identity
    from render_serve.engine_worker.service.stepper import Stepper

    folder = fetch_weights(model, rendering.revision)
    vocabulary = None
    if text is not None and (backend := text.renderer.tokenizer.backend) is not None:
        vocabulary = Vocabulary(backend.to_str(), text.renderer.eos_token_ids)
    elif text is None and (path := folder / "tokenizer.json").is_file():
        vocabulary = Vocabulary(path.read_text("utf-8", "replace"))
    limit = rendering.max_model_len if isinstance(rendering.max_model_len, int) else None
    stepper = Stepper(lambda: load_engine(folder, options, limit, vocabulary))
    return stepper, weights_identity(folder, stepper.engine.model.kernels.dtype)
