"""`render-serve worker MODEL`: an engine worker."""

import dataclasses
import signal
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from render_serve.api.server_options import ServerOptions
from render_serve.cli.flags import flags, gather
from render_serve.engine_worker.engine_options import EngineOptions, LoraModule, WorkerOptions
from render_serve.protocol.errors import SetupError
from render_serve.render.options import RenderOptions

if TYPE_CHECKING:
    from render_serve.engine_worker.service.engine_process import Loaded
    from render_serve.fingerprint.manifest import Manifest
    from render_serve.pipeline.model import ModelIdentity

_LORA = "--lora-modules"


@dataclasses.dataclass(frozen=True, kw_only=True)
class EnginePlan:
    """What the engine's process needs in order to load."""

    model: str
    values: Mapping[str, Any]  # Of the flags.
    manifests: "Sequence[Manifest]"
    tokenizer_json: str | None
    eos_token_ids: tuple[int, ...]


class EngineCommand(click.Command):
    """Takes vLLM's `--lora-modules a=x b=y` too."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        spelled: list[str] = []
        for word in args:
            follows = spelled[-2:-1] == [_LORA] or "".join(spelled[-1:]).startswith(f"{_LORA}=")
            is_another = follows and "=" in word and not word.startswith("-")
            spelled += [_LORA, word] if is_another else [word]
        return super().parse_args(ctx, spelled)


def require_engine_extra() -> None:
    if missing := [name for name in ("torch", "safetensors", "llguidance") if not find_spec(name)]:
        raise SetupError(
            f"a worker needs {', '.join(missing)}: in the checkout, run pip install '.[engine]'"
        )


def fetch_weights(model: str, revision: str | None, adapters: Sequence[LoraModule] = ()) -> Path:
    """The model's folder, with weights. It imports torch only if they must be downloaded."""
    from render_serve.render.loading.model_files import locate

    small_files = ["config.json", "generation_config.json", "tokenizer.json"]
    small_files += ["preprocessor_config.json", "processor_config.json"]
    folder = locate(model, revision, small_files)
    if not any(folder.glob("model*.safetensors")):
        from render_serve.engine_worker.models.loader import load_config
        from render_serve.engine_worker.models.peft import read_adapters

        read_adapters(adapters, load_config(folder))  # Each may refuse, before the long download.
    return locate(model, revision, [*small_files, "model*.safetensors*"])


def load_planned(plan: EnginePlan) -> "Loaded":
    """In the engine's process."""
    from render_serve.engine_worker.core.engine import TokenizerInfo
    from render_serve.engine_worker.core.loading import load_engine, weights_identity
    from render_serve.engine_worker.models.loader import load_config
    from render_serve.engine_worker.models.peft import adapter_identity
    from render_serve.engine_worker.service.engine_process import Loaded

    options, rendering = gather(EngineOptions, plan.values), gather(RenderOptions, plan.values)
    folder = fetch_weights(plan.model, rendering.revision, options.lora_modules)
    text = plan.tokenizer_json
    if plan.values.get("skip_tokenizer_init") and (path := folder / "tokenizer.json").is_file():
        text = path.read_text("utf-8", "replace")
    vocabulary = None if text is None else TokenizerInfo(text, plan.eos_token_ids)
    limit = rendering.max_model_len if isinstance(rendering.max_model_len, int) else None
    cutter = None
    if tower := load_config(folder).vision:
        from render_serve.engine_worker.models.pixels import load_cutter

        cutter = load_cutter(folder, tower, plan.manifests, rendering.mm_processor_kwargs or {})
    engine = load_engine(folder, options, limit, vocabulary, cutter)
    weights = weights_identity(folder, engine.model.kernels.dtype, options.quantization)
    adapters = {name: adapter_identity(path) for name, path in options.lora_modules}
    return Loaded(engine, weights, adapters)


@click.command("worker", cls=EngineCommand)
@click.argument("model")
@flags(ServerOptions, EngineOptions, WorkerOptions, RenderOptions)
def command(model: str, **values: Any) -> None:
    """Run an engine worker: token IDs or chat in, generated tokens out."""
    run(model, values)


def run(
    model: str,
    values: Mapping[str, Any],
    load: "Callable[[EnginePlan], Loaded]" = load_planned,
    *,
    supervised: bool = False,
) -> None:
    """`load` is pickled. If `supervised`, the worker ends with its engine, to be started again."""
    require_engine_extra()
    from render_serve.engine_worker.service.engine_process import EngineProcess

    options, own = gather(ServerOptions, values), gather(WorkerOptions, values)
    check_adapter_names(model, values)
    with EngineProcess(options, own) as process:
        from render_serve.api.server import serve, set_up
        from render_serve.api.service import Service
        from render_serve.cli.served_model import load_model
        from render_serve.engine_worker.service.gate import Gate, read_manifests
        from render_serve.engine_worker.service.routes import worker_routes
        from render_serve.engine_worker.service.worker import Worker
        from render_serve.pipeline.model import ModelIdentity

        manifests = read_manifests(own)
        listener = set_up(options)
        rendering = gather(RenderOptions, values)
        served = None if own.skip_tokenizer_init else load_model(model, options, rendering)
        base = served or ModelIdentity(options.served_model_name or (model,), manifests[0])
        manifests = manifests or [base.manifest]
        facts = process.load(partial(load, _plan(model, values, base, manifests)))
        gate = Gate(
            digests=[manifest.digest for manifest in manifests if manifest.complete],
            require_fingerprint=own.require_fingerprint,
            accepts_text=served is not None,
            escapes_control_tokens=served is not None and manifests[0].escapes,
        )
        worker = Worker(process, facts, gate, own, name=base.base)
        if supervised:
            worker.on_failure = partial(signal.raise_signal, signal.SIGTERM)
        paths = dict(gather(EngineOptions, values).lora_modules)
        models = [dataclasses.replace(base, root=model)] + [
            dataclasses.replace(base, names=(name,), parent=base.base, root=paths[name])
            for name in facts.adapters
        ]
        service = Service(role="worker", options=options, models=models, engine=worker)
        serve(service, listener, [worker_routes(worker, options)])
    if supervised and worker.failure:
        raise SetupError(worker.failure)


def check_adapter_names(model: str, values: Mapping[str, Any]) -> None:
    names = gather(ServerOptions, values).served_model_name or (model,)
    for name, _ in gather(EngineOptions, values).lora_modules:
        if name in names:
            raise SetupError(f"--lora-modules: {name!r} is the model's own name, so choose another")


def _plan(
    model: str, values: Mapping[str, Any], base: "ModelIdentity", manifests: "Sequence[Manifest]"
) -> EnginePlan:
    from render_serve.pipeline.model import ServedModel

    renderer = base.renderer if isinstance(base, ServedModel) else None
    backend = renderer.tokenizer.backend if renderer else None
    return EnginePlan(
        model=model,
        values=values,
        manifests=manifests,
        tokenizer_json=None if backend is None else backend.to_str(),
        eos_token_ids=renderer.eos_token_ids if renderer else (),
    )
