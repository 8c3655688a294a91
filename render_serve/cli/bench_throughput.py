"""`render-serve bench throughput MODEL`: the engine's speed, with no HTTP."""

import json
from dataclasses import asdict, replace
from typing import Any

import click

from render_serve.bench.throughput_options import ThroughputOptions
from render_serve.cli.flags import flags, gather
from render_serve.cli.worker import fetch_weights, require_engine_extra
from render_serve.engine_worker.engine_options import EngineOptions


@click.command("throughput")
@click.argument("model")
@flags(ThroughputOptions, EngineOptions)
def command(model: str, **values: Any) -> None:
    """Time the engine on token IDs, with or without tokenizing and detokenizing."""
    require_engine_extra()
    from render_serve.bench.throughput import describe, measure
    from render_serve.engine_worker.core.loading import load_engine
    from render_serve.pipeline.renderer import Renderer

    options = gather(ThroughputOptions, values)
    renderer = Renderer.from_pretrained(model) if options.tokenize or options.detokenize else None
    engine = load_engine(fetch_weights(model, None), gather(EngineOptions, values))
    measure(engine, replace(options, output_len=min(options.output_len, 4)), renderer, seed=0)
    runs = [measure(engine, options, renderer, seed) for seed in range(1, options.rounds + 1)]
    median = sorted(runs, key=lambda run: run.seconds)[len(runs) // 2]
    kernels = engine.model.kernels
    dtype = str(kernels.dtype).removeprefix("torch.")
    if options.json:
        setup = {"kernels": kernels.name, "device": str(kernels.device), "dtype": dtype}
        click.echo(json.dumps(setup | asdict(median)))
    else:
        click.echo(f"{model}: {kernels.name} kernels on {kernels.device} in {dtype}")
        click.echo(describe(median))
