"""`render-serve bench kernels [MODEL]`: each kernel's speed."""

import json
from dataclasses import dataclass, fields
from typing import Any

import click

from render_serve.cli.flags import flags, gather
from render_serve.cli.worker import require_engine_extra
from render_serve.engine_worker.engine_options import EngineOptions
from render_serve.protocol.flags import option, positive_int, seconds

_USED = ("device", "dtype", "kernels", "threads")


@dataclass(frozen=True, kw_only=True)
class KernelBenchOptions:
    context_len: int = option(512, "Tokens that attention looks over.", parse=positive_int)
    duration: float = option(0.3, "Seconds to spend timing each kernel.", parse=seconds)
    json: bool = option(False, "Print JSON Lines.")


@click.command("kernels")
@click.argument("model", required=False)
@flags(
    KernelBenchOptions,
    EngineOptions,
    omit=tuple(field.name for field in fields(EngineOptions) if field.name not in _USED),
)
def command(model: str | None, **values: Any) -> None:
    """Time each kernel beside plain torch, on random weights of MODEL's shapes.

    Without MODEL, the shapes are Granite 1B's on a CPU and Mixtral's on a GPU.
    """
    require_engine_extra()
    import torch

    from render_serve.bench.kernels import CPU_SHAPES, GPU_SHAPES, time_kernels
    from render_serve.engine_worker.core.loading import open_kernels
    from render_serve.engine_worker.models.config import parse_config
    from render_serve.engine_worker.models.loader import load_config
    from render_serve.render.loading.model_files import locate

    options, engine = gather(KernelBenchOptions, values), gather(EngineOptions, values)
    config = None if model is None else load_config(locate(model, None, ["*config.json"]))
    threads = engine.threads or torch.get_num_threads()
    kernels = open_kernels(engine)
    torch.set_num_threads(threads)  # The cpu kernels leave torch one, which would not be fair.
    config = config or parse_config(CPU_SHAPES if kernels.device.type == "cpu" else GPU_SHAPES)
    if not options.json:
        dtype = str(kernels.dtype).removeprefix("torch.")
        click.echo(f"{kernels.name} kernels on {kernels.device} in {dtype}")
        click.echo(f"{'':32}{'us':>10}{'GB/s':>10}{'GFLOPS':>10}{'against torch':>16}")
    for row in time_kernels(kernels, config, options.context_len, options.duration):
        if options.json:
            click.echo(json.dumps({"kernels": kernels.name, **row._asdict()}))
        else:
            figures = "".join(f"{figure:10.1f}" for figure in row[1:4])
            click.echo(
                f"{row.kernel:32}{figures}{row.torch_microseconds / row.microseconds:15.1f}x"
            )
