"""`render-serve bench`: the speed of render servers, of the engine and of its kernels."""

import json
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import click

from render_serve.bench.render import BenchOptions, compare, table_row
from render_serve.bench.throughput_options import ThroughputOptions
from render_serve.cli.flags import flags, gather
from render_serve.cli.worker import EngineCommand, fetch_weights, require_engine_extra
from render_serve.engine_worker.engine_options import EngineOptions
from render_serve.protocol.flags import option, positive_int, seconds

command = click.Group("bench", help="Measure speed on this hardware.")


@command.command("render")
@click.argument("urls", metavar="URL...", nargs=-1, required=True)
@flags(BenchOptions)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object for each row.")
def time_renders(urls: tuple[str, ...], as_json: bool, **values: Any) -> None:
    """Time render servers side by side, and compare their IDs with the first one's."""
    width = max(map(len, urls))
    for row, result in enumerate(compare(urls, gather(BenchOptions, values))):
        if row == 0 and not as_json:
            click.echo(table_row(None, width))
        click.echo(json.dumps(result._asdict()) if as_json else table_row(result, width))


@command.command("throughput", cls=EngineCommand)
@click.argument("model")
@flags(ThroughputOptions, EngineOptions)
def time_engine(model: str, **values: Any) -> None:
    """Time the engine on token IDs, with or without tokenizing and detokenizing."""
    require_engine_extra()
    from render_serve.bench.throughput import describe, measure
    from render_serve.engine_worker.core.loading import load_engine
    from render_serve.pipeline.renderer import Renderer

    options, settings = gather(ThroughputOptions, values), gather(EngineOptions, values)
    renderer = Renderer.from_pretrained(model) if options.tokenize or options.detokenize else None
    engine = load_engine(fetch_weights(model, None, settings.lora_modules), settings)
    measure(engine, replace(options, output_len=min(options.output_len, 4)), renderer, seed=0)
    runs = [measure(engine, options, renderer, seed) for seed in range(1, options.rounds + 1)]
    median = sorted(runs, key=lambda run: run.seconds)[len(runs) // 2]
    kernels, fp8 = engine.model.kernels, engine.model.config.is_fp8
    dtype = str(kernels.dtype).removeprefix("torch.")
    if options.json:
        setup = {"kernels": kernels.name, "device": str(kernels.device), "dtype": dtype, "fp8": fp8}
        click.echo(json.dumps(setup | asdict(median)))
    else:
        weights = ", with FP8 weights" if fp8 else ""
        click.echo(f"{model}: {kernels.name} kernels on {kernels.device} in {dtype}{weights}")
        click.echo(describe(median))


_USED = ("device", "dtype", "kernels", "threads")


@dataclass(frozen=True, kw_only=True)
class KernelBenchOptions:
    context_len: int = option(512, "Tokens that attention looks over.", parse=positive_int)
    duration: float = option(0.3, "Seconds to spend timing each kernel.", parse=seconds)
    json: bool = option(False, "Print JSON Lines.")


@command.command("kernels")
@click.argument("model", required=False)
@flags(
    KernelBenchOptions,
    EngineOptions,
    omit=tuple(field.name for field in fields(EngineOptions) if field.name not in _USED),
)
def time_each_kernel(model: str | None, **values: Any) -> None:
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
