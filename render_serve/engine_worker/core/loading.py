"""From settings and a model folder to an engine that is ready to step."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from xxhash import xxh3_128

from render_serve.engine_worker.core.engine import Engine, TokenizerInfo
from render_serve.engine_worker.core.out_of_memory import is_out_of_memory, remedy
from render_serve.engine_worker.core.pictures import Cutter
from render_serve.engine_worker.core.sizing import cache_bytes
from render_serve.engine_worker.core.sliding_pool import SlidingPool
from render_serve.engine_worker.engine_options import EngineOptions
from render_serve.engine_worker.models.loader import load_config, load_model
from render_serve.kernels.interface import Kernels, KernelsUnavailable
from render_serve.kernels.select import select_kernels
from render_serve.protocol.errors import SetupError

logger = logging.getLogger(__name__)


def open_kernels(options: EngineOptions) -> Kernels:
    """Call it on the thread that will step: the current GPU and thread pools belong to threads."""
    device = _device(options.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if options.threads is not None:
        torch.set_num_threads(options.threads)

    def select(dtype: torch.dtype) -> Kernels:
        try:
            return select_kernels(options.kernels, device, dtype, options.threads)
        except KernelsUnavailable as error:
            raise SetupError(f"--kernels {options.kernels}: {error}") from error

    if options.dtype != "auto":
        return select(getattr(torch, options.dtype))
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return select(torch.bfloat16 if native else torch.float16)
    kernels = select(torch.bfloat16)
    if kernels.name == "torch" and torch.backends.cpu.get_cpu_capability() != "AVX512":
        return select(torch.float32)  # Here torch's bfloat16 GEMM is several times slower.
    return kernels


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    kind, _, index = name.partition(":")
    if kind != "cuda" or not (index or "0").isdecimal():
        raise SetupError(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if int(index or 0) >= (count := torch.cuda.device_count()):
        raise SetupError(f"--device {name}: torch {torch.__version__} sees {count} GPUs")
    return torch.device("cuda", int(index or 0))


def load_engine(
    folder: Path,
    options: EngineOptions,
    max_model_len: int | None = None,
    vocabulary: TokenizerInfo | None = None,
    cutter: Cutter | None = None,
) -> Engine:
    """Raises `SetupError`."""
    with _fitting("the weights", f"use {_smaller(options)}, or a --device with more free memory"):
        model = load_model(
            folder,
            open_kernels(options),
            max_model_len,
            quantization=options.quantization,
            lora_modules=options.lora_modules,
        )
    with _fitting("the KV cache and a step", remedy(options, model.kernels.device)):
        engine = Engine(model, options, vocabulary, cutter=cutter)
    config, pool, limit = model.config, engine.pool, engine.max_model_len
    if max_model_len is not None and limit < max_model_len:
        cause = "the KV cache" if limit < config.max_model_len else "the model's context"
        raise SetupError(f"--max-model-len is {max_model_len}, but {cause} holds {limit} tokens")
    # If every layer slides, only pages have memory. Otherwise there are as many as blocks.
    blocks = pool.num_pages if isinstance(pool, SlidingPool) else pool.num_blocks
    logger.info(
        "The KV cache holds %d tokens in %.0f MiB",
        blocks * pool.block_size,
        cache_bytes(engine.caches) / (1 << 20),
    )
    if limit < config.max_model_len:
        logger.warning(
            "The context is cut from %d to %d tokens to fit the KV cache; "
            "--kv-cache-memory-bytes raises it",
            config.max_model_len,
            limit,
        )
    return engine


def _smaller(options: EngineOptions) -> str:
    ways = {
        "--dtype bfloat16": options.dtype == "float32",
        "--quantization fp8 if the checkpoint is not FP8": options.quantization is None,
        "fewer --lora-modules": bool(options.lora_modules),
        "a smaller model": True,
    }
    return ", ".join(way for way, helps in ways.items() if helps)


@contextmanager
def _fitting(what: str, advice: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise SetupError(f"{what} do not fit in memory: {advice}. {error}".strip()) from error


def weights_identity(
    folder: Path, dtype: torch.dtype, quantization: Literal["fp8"] | None = None
) -> str:
    """Equal on hosts that hold the same files. It samples them, so that it takes no time."""
    digest = xxh3_128((folder / "config.json").read_bytes())
    for path in sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("*.safetensors")):
        with path.open("rb", buffering=0) as file:
            header = int.from_bytes(file.read(8), "little")
            digest.update(text := file.read(min(header, 100 << 20)))
            # A fine-tune may change any one tensor and no other, so each gets its samples.
            for start, end in _tensor_spans(text):
                for offset in np.linspace(start, max(start, end - 4096), 3, dtype=np.int64):
                    file.seek(8 + header + int(offset))
                    digest.update(file.read(min(4096, end - start)))
    converted = quantization and load_config(folder, quantization).fp8_group is not None
    return f"{digest.hexdigest()}-{str(dtype).removeprefix('torch.')}{'-fp8' if converted else ''}"


def _tensor_spans(header: bytes) -> list[list[int]]:
    tensors = json.loads(header)
    return sorted(info["data_offsets"] for name, info in tensors.items() if name != "__metadata__")
