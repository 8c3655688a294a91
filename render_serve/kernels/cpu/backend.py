"""The kernel interface on the C library. Activations are float32; `dtype` is what is stored."""

import ctypes
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from render_serve.kernels.cpu.arena import Arena
from render_serve.kernels.cpu.build import cache_folder, load_library
from render_serve.kernels.cpu.host import choose_isa, default_threads
from render_serve.kernels.cpu.packing import Packer
from render_serve.kernels.cpu.program import Argument, Runner, address
from render_serve.kernels.cpu.recording import Replay, active_recording
from render_serve.kernels.fp8 import Fp8
from render_serve.kernels.interface import (
    Batch,
    Experts,
    Forward,
    Kernels,
    KernelsUnavailable,
    KVCache,
    Linear,
    Lora,
    Routing,
)

_PAGE = 16  # As in src/cache.h.


def _rows(x: Tensor, *shape: int) -> tuple[Tensor, int]:
    """`x` as float32 with each token's numbers side by side, and the stride between tokens."""
    if x.shape[1:] != shape or not x.is_cpu:
        raise ValueError(f"expected rows of shape {shape} on the CPU, not {tuple(x.shape[1:])}")
    if x.dtype is not torch.float32 or not (x.is_contiguous() or x[:1].is_contiguous()):
        x = x.float().contiguous()
    return x, x.stride(0)


def _floats(vector: Tensor | None, count: int) -> int | None:
    return None if vector is None else address(vector, torch.float32, count)


def _cache(cache: KVCache) -> tuple[Argument, ...]:
    pages, heads, _, head_dim = cache.keys.shape
    return cache.keys, cache.values, pages * _PAGE, heads, head_dim, cache.slides


def _matrix(
    weight: Tensor, bias: Tensor | None, scales: Tensor | None, group: int
) -> tuple[Argument, ...]:
    return weight, bias, weight.shape[-2], scales, group


def _check_scales(weight: Tensor, scales: Tensor | None, group: int) -> None:
    if (weight.dtype is torch.float8_e4m3fn) != (scales is not None):
        raise ValueError("a weight has scales if it is float8_e4m3fn, and only then")
    if group < 0 or group % 32:
        raise ValueError(f"a scale must cover a multiple of 32 inputs, not {group}")
    shape = (*weight.shape[:-1], -(-weight.shape[-1] // group) if group else 1)
    if scales is not None and scales.shape != shape:
        raise ValueError(f"expected scales of shape {shape}, not {tuple(scales.shape)}")


def _new(shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    if recording := active_recording.get():
        return recording.activations.allocate(shape, dtype)
    return torch.empty(shape, dtype=dtype)


class CpuKernels(Kernels):
    """`isa` names an instruction set in `host.ISAS`. The default is the CPU's fastest."""

    name = "cpu"

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        threads: int | None = None,
        isa: str | None = None,
    ) -> None:
        super().__init__(device, dtype)
        if device.type != "cpu" or dtype not in (torch.bfloat16, torch.float32):
            raise KernelsUnavailable(
                f"the cpu kernels run bfloat16 or float32 on the CPU, not {dtype} on {device}"
            )
        self.isa = choose_isa(isa)
        self.threads = default_threads() if threads is None else max(threads, 1)
        library = load_library(self.isa, dtype is torch.bfloat16, cache_folder())
        self._runner = Runner(library, self.threads)
        panel, interleaved = (
            ctypes.c_int64.in_dll(library, name).value
            for name in ("panel_width", "fp8_interleaved")
        )
        self._packer = Packer(panel, dtype, bool(interleaved))
        self._arena = Arena()

    def _call(
        self,
        name: str,
        out: Tensor,
        *arguments: Argument,
        batch: Batch | None = None,
        token_ids: Tensor | None = None,
    ) -> Tensor:
        operation = self._runner.encode(name, (out, *arguments))
        if recording := active_recording.get():
            recording.operations.append(operation)
        else:
            self._runner.run(operation, out.shape[0], batch, token_ids)
        return out

    def fuse(self, forward: Forward) -> Forward:
        return Replay(forward, self._runner)

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self._arena.allocate(shape, dtype)

    def _pack(self, weight: Tensor | Fp8, bias: Tensor | None, parts: int) -> Linear:
        values, scales, group = weight if isinstance(weight, Fp8) else (weight, None, 0)
        _check_scales(values, scales, group)
        packer, (outputs, inputs) = self._packer, values.shape
        packed = packer.weight(values, parts, self.allocate), packer.bias(bias, parts)
        return Linear(*packed, inputs, outputs, packer.scales(scales, parts), group)

    def pack_linear(self, weight: Tensor | Fp8, bias: Tensor | None = None) -> Linear:
        return self._pack(weight, bias, 1)

    def pack_gated(self, gate_up: Tensor | Fp8, bias: Tensor | None = None) -> Linear:
        return self._pack(gate_up, bias, 2)

    def pack_lora(self, lora: Lora) -> Lora:
        return self._packer.lora(lora, self.allocate)

    def add_lora(self, out: Tensor, x: Tensor, lora: Lora, batch: Batch) -> Tensor:
        rows, stride = _rows(out, sum(lora.sizes))
        if rows is not out or len(x) != len(out):
            raise ValueError("an adapter adds to the float32 rows that `linear` made of `x`")
        inputs = lora.down.shape[1]
        down = (*_rows(x, inputs), inputs, lora.down, lora.down.stride(0))
        parts = (lora.ranks, len(lora.ranks), len(lora.sizes))
        return self._call("lora", out, stride, *down, lora.up, *parts, batch=batch)

    def pack_experts(self, experts: Experts) -> Experts:
        def pack(weights: Tensor, parts: int) -> Tensor:
            packed = [self._packer.weight(weight, parts, _new) for weight in weights]
            return torch.stack(packed) if len(packed) > 1 else packed[0][None]

        _check_scales(experts.gate_up, experts.gate_up_scales, experts.group)
        _check_scales(experts.down, experts.down_scales, experts.group)
        return replace(
            experts,
            gate_up=pack(experts.gate_up, 2),
            down=pack(experts.down, 1),
            gate_up_bias=self._packer.bias(experts.gate_up_bias, 2),
            down_bias=self._packer.bias(experts.down_bias, 1),
            gate_up_scales=self._packer.scales(experts.gate_up_scales, 2),
            down_scales=self._packer.scales(experts.down_scales, 1),
        )

    def new_cache(self, num_blocks: int, block_size: int, kv_heads: int, head_dim: int) -> KVCache:
        slots = -(-num_blocks * block_size // _PAGE) * _PAGE
        count, spare = slots * kv_heads * head_dim, self._packer.panel * 4 // self.dtype.itemsize
        keys, values = (
            self.allocate([count + spare], self.dtype)[:count].view(-1, kv_heads, _PAGE, head_dim)
            for _ in range(2)
        )
        return KVCache(keys, values, block_size)

    def embed(
        self, token_ids: Tensor, table: Linear, scale: float = 1.0, batch: Batch | None = None
    ) -> Tensor:
        if table.scales is not None:
            raise ValueError("embeddings cannot be 8-bit")
        out = _new((len(token_ids), table.in_features))
        arguments = (table.weight, table.in_features, table.out_features, float(scale))
        return self._call("embed", out, *arguments, batch=batch, token_ids=token_ids.int())

    def _linear(self, x: Tensor, layer: Linear, gated: bool = False, gelu: bool = False) -> Tensor:
        inputs, outputs = layer.in_features, layer.out_features // (2 if gated else 1)
        matrix = _matrix(layer.weight, layer.bias, layer.scales, layer.group)
        arguments = (*_rows(x, inputs), *matrix, inputs, outputs, gated, gelu)
        return self._call("linear", _new((x.shape[0], outputs)), *arguments)

    def linear(self, x: Tensor, layer: Linear) -> Tensor:
        return self._linear(x, layer)

    def gated_linear(self, x: Tensor, layer: Linear) -> Tensor:
        return self._linear(x, layer, gated=True)

    def gelu_linear(self, x: Tensor, layer: Linear) -> Tensor:
        return self._linear(x, layer, gelu=True)

    def _norm(
        self,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        eps: float,
        scale: float,
        bias: Tensor | None = None,
    ) -> Tensor:
        groups, width = x.shape[1:-1].numel(), x.shape[-1]
        inputs = (*_rows(x, *x.shape[1:]), _floats(residual, x.numel()), _floats(weight, width))
        options = (_floats(bias, width), groups, width, float(eps), float(scale))
        return self._call("norm", _new(x.shape), *inputs, *options)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._norm(x, None, weight, eps, 1.0)

    def add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float, scale: float = 1.0
    ) -> Tensor:
        return self._norm(x, residual, weight, eps, scale)

    def add_layer_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float
    ) -> Tensor:
        return self._norm(x, residual, weight, eps, 1.0, bias)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        tokens, width = gate_up.shape[0], gate_up.shape[1] // 2
        return self._call("swiglu", _new((tokens, width)), *_rows(gate_up, 2 * width), width)

    def rope_and_cache(
        self, q: Tensor, k: Tensor, v: Tensor, cos_sin: Tensor, cache: KVCache, batch: Batch
    ) -> Tensor:
        heads, (_, kv_heads, _, size) = q.shape[1], cache.keys.shape
        inputs = (*_rows(q, heads, size), *_rows(k, kv_heads, size), *_rows(v, kv_heads, size))
        table = (_floats(cos_sin, len(cos_sin) * size), len(cos_sin))
        return self._call(
            "rope", _new(q.shape), *inputs, *table, heads, *_cache(cache), batch=batch
        )

    def attention(
        self,
        q: Tensor,
        cache: KVCache,
        batch: Batch,
        scale: float,
        window: int | None = None,
        sinks: Tensor | None = None,
        causal: bool = True,
    ) -> Tensor:
        heads = q.shape[1]
        inputs = (*_rows(q, heads, cache.keys.shape[3]), heads, *_cache(cache), cache.block_size)
        options = (window, causal, _floats(sinks, heads), float(scale))
        return self._call("attention", _new(q.shape), *inputs, *options, batch=batch)

    def route(self, logits: Tensor, routing: Routing, batch: Batch) -> tuple[Tensor, Tensor]:
        tokens, experts = logits.shape
        weights, chosen = _new((tokens, routing.top_k)), _new((tokens, routing.top_k), torch.int32)
        inputs = (*_rows(logits, experts), _floats(routing.bias, experts), experts)
        options = (routing.top_k, routing.scoring == "sigmoid", routing.renormalize)
        return self._call("route", weights, chosen, *inputs, *options, batch=batch), chosen

    def moe(self, x: Tensor, experts: Experts, weights: Tensor, chosen: Tensor) -> Tensor:
        (tokens, hidden), top_k = x.shape, chosen.shape[1]
        count, gated_panels, words, _ = experts.gate_up.shape
        per_word = 4 // self.dtype.itemsize if experts.gate_up_scales is None else 2
        if words != -(-hidden // per_word):
            raise ValueError(f"these experts do not take rows of {hidden}")
        return self._call(
            "moe",
            _new(x.shape),
            *_rows(x, hidden),
            _floats(weights, tokens * top_k),
            address(chosen, torch.int32, tokens * top_k),
            *_matrix(experts.gate_up, experts.gate_up_bias, experts.gate_up_scales, experts.group),
            *_matrix(experts.down, experts.down_bias, experts.down_scales, experts.group),
            *(count, top_k, hidden, gated_panels),
            float(experts.swiglu_limit or 0),
        )
