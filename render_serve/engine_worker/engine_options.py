"""The worker's settings. This module does not import torch."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from render_serve.protocol.flags import byte_size, option, positive_int, seconds


def _share(text: str) -> float:
    if not 0 < float(text) <= 1:
        raise ValueError(f"{text!r} is not above 0 and at most 1")
    return float(text)


def _block_size(text: str) -> int:
    if text not in ("16", "32", "64", "128"):
        raise ValueError(f"{text!r} is not 16, 32, 64 or 128")
    return int(text)


class LoraModule(NamedTuple):
    name: str
    path: str


def _lora_module(text: str) -> LoraModule:
    name, _, path = text.partition("=")
    if not (name and path):
        raise ValueError(f"{text!r} is not NAME=DIR")
    return LoraModule(name, path)


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    device: str = option("auto", "'cpu', 'cuda' or 'cuda:N'. 'auto' takes a GPU if there is one.")
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = option(
        "auto", "The type of the weights and the KV cache. 'auto' is bfloat16 where that is fast."
    )
    quantization: Literal["fp8"] | None = option(
        None, "Convert the weights to 8 bits as they load. An FP8 checkpoint needs no flag."
    )
    lora_modules: tuple[LoraModule, ...] = option(
        (),
        "A PEFT adapter to serve beside the model, under that name. Repeat it for more.",
        parse=_lora_module,
        metavar="NAME=DIR",
    )
    kernels: Literal["auto", "torch", "cpu", "triton"] = option(
        "auto", "The kernel back end. 'auto' is Triton on a GPU and the C library on a CPU."
    )
    threads: int | None = option(
        None, "CPU threads for the model. By default, one for each core.", parse=positive_int
    )
    kv_cache_memory_bytes: int | None = option(
        None,
        "The KV cache's size. By default up to 2GiB on a CPU, and what the model leaves on a GPU.",
        parse=byte_size,
    )
    gpu_memory_utilization: float = option(
        0.9, "The share of the GPU's memory that this worker may take.", parse=_share, metavar="X"
    )
    block_size: int = option(16, "Tokens in a KV block.", parse=_block_size)
    max_num_seqs: int | None = option(
        None,
        "Sequences that run at once. By default 64 on a CPU, 256 on a GPU.",
        parse=positive_int,
    )
    max_num_batched_tokens: int | None = option(
        None,
        "Tokens in one step; longer prompts run in chunks. By default 512 on a CPU, 8192 on a GPU.",
        parse=positive_int,
    )
    max_grammar_memory: int | None = option(
        None,
        "Memory for the grammars of all constrained requests. By default 32MiB for each of "
        "--max-num-seqs, and at least 1GiB.",
        parse=byte_size,
    )
    enable_prefix_caching: bool = option(True, "Reuse the KV blocks of earlier requests.")
    enforce_eager: bool = option(False, "Do not use CUDA graphs.")
    async_scheduling: bool = option(True, "On a GPU, prepare each step while the last one runs.")


@dataclass(frozen=True, kw_only=True)
class WorkerOptions:
    require_fingerprint: bool = option(False, "Refuse token IDs that carry no digest.")
    skip_tokenizer_init: bool = option(False, "Serve token IDs only. Needs --fingerprint.")
    fingerprint: tuple[str, ...] = option(
        (),
        "With --skip-tokenizer-init, an exported manifest whose IDs to accept. Repeat it for "
        "manifests with one vocabulary.",
        metavar="FILE",
    )
    max_num_queued_seqs: int = option(
        1024, "Sequences that may wait their turn. More get 429.", parse=positive_int
    )
    step_timeout: float = option(
        300.0, "Seconds that one step may take before /health fails.", parse=seconds
    )
    kv_events: bool = option(True, "Publish KV cache events over ZMQ.")
    kv_events_endpoint: str = option(
        "tcp://127.0.0.1:*",
        "Where to publish them; port '*' takes a free one. Events hold prompt tokens.",
        metavar="ADDRESS",
    )
    kv_events_replay_endpoint: str = option(
        "tcp://127.0.0.1:*", "Where subscribers ask for events that they missed.", metavar="ADDRESS"
    )
    kv_events_topic: str = option("", "The ZMQ topic of the events.")
