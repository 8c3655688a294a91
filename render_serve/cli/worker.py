"""`render-serve worker MODEL`: an engine worker."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from render_serve.api.server_options import ServerOptions
from render_serve.cli.flags import flags, gather
from render_serve.engine_worker.engine_options import EngineOptions, WorkerOptions
from render_serve.protocol.errors import SetupError
from render_serve.render.options import RenderOptions

if TYPE_CHECKING:
    from render_serve.engine_worker.service.engine_thread import EngineThread
    from render_serve.fingerprint.manifest import Manifest
    from render_serve.pipeline.model import ServedModel


def require_engine_extra() -> None:
    if missing := [name for name in ("torch", "safetensors", "llguidance") if not find_spec(name)]:
        raise SetupError(
            f"a worker needs {', '.join(missing)}: in the checkout, run pip install '.[engine]'"
        )


def fetch_weights(model: str, revision: str | None) -> Path:
    """The model's folder, with weights. It imports torch only if they must be downloaded."""
    from render_serve.render.loading.model_files import locate

    small_files = ["config.json", "generation_config.json", "tokenizer.json"]
    small_files += ["preprocessor_config.json", "processor_config.json"]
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
    from render_serve.api.server import serve, set_up
    from render_serve.api.service import Service
    from render_serve.cli.served_model import load_model
    from render_serve.engine_worker.service.gate import Gate, read_manifests
    from render_serve.pipeline.model import ModelIdentity

    options, own = gather(ServerOptions, values), gather(WorkerOptions, values)
    rendering = gather(RenderOptions, values)
    manifests = read_manifests(own)
    listener = set_up(options)
    served = None if own.skip_tokenizer_init else load_model(model, options, rendering)
    identity = served or ModelIdentity(options.served_model_name or (model,), manifests[0])
    manifests = manifests or [identity.manifest]
    thread, weights = _load(model, gather(EngineOptions, values), rendering, served, manifests)

    from render_serve.engine_worker.service.routes import worker_routes
    from render_serve.engine_worker.service.worker import Worker

    gate = Gate(
        digests=[manifest.digest for manifest in manifests if manifest.complete],
        require_fingerprint=own.require_fingerprint,
        accepts_text=served is not None,
        escapes_control_tokens=served is not None and manifests[0].escapes,
    )
    worker = Worker(thread, gate, own, name=identity.names[0], weights=weights)
    service = Service(role="worker", options=options, models=[identity], engine=worker)
    serve(service, listener, [worker_routes(worker, options)])


def _load(
    model: str,
    options: EngineOptions,
    rendering: RenderOptions,
    served: "ServedModel | None",
    manifests: "list[Manifest]",
) -> "tuple[EngineThread, str]":
    """The engine on its thread, and the identity of its weights."""
    from render_serve.engine_worker.core.engine import TokenizerInfo
    from render_serve.engine_worker.core.loading import load_engine, weights_identity
    from render_serve.engine_worker.models.loader import load_config
    from render_serve.engine_worker.service.engine_thread import EngineThread

    folder = fetch_weights(model, rendering.revision)
    vocabulary = None
    if served is not None and (backend := served.renderer.tokenizer.backend) is not None:
        vocabulary = TokenizerInfo(backend.to_str(), served.renderer.eos_token_ids)
    elif served is None and (path := folder / "tokenizer.json").is_file():
        vocabulary = TokenizerInfo(path.read_text("utf-8", "replace"))
    limit = rendering.max_model_len if isinstance(rendering.max_model_len, int) else None
    cutter = None
    if tower := load_config(folder).vision:
        from render_serve.engine_worker.models.pixels import load_cutter

        cutter = load_cutter(folder, tower, manifests, rendering.mm_processor_kwargs or {})
    thread = EngineThread(lambda: load_engine(folder, options, limit, vocabulary, cutter))
    return thread, weights_identity(folder, thread.engine.model.kernels.dtype)
