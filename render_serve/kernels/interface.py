"""The operations that a model is built from. Every back end gives the reference's results.

Shapes: T tokens in the step, S sequences, H hidden size, E experts, I expert width.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from render_serve.kernels.draws import Settings, draw_batched, draw_on_host
from render_serve.kernels.edits import Edit, apply_edits
from render_serve.kernels.fp8 import Fp8


class KernelsUnavailable(RuntimeError):
    """A back end cannot run here. The message says why."""


@dataclass(slots=True, eq=False)
class Batch:
    """Where one step's tokens stand. Sequences lie end to end; prefill and decode may mix.

    Tensors are contiguous int32 on the kernels' device. A padding token, as used to fill a CUDA
    graph, has slot -1 and a sequence of its own with context length 0. The torch and Triton
    kernels also take padding tokens after the last sequence, whose rows may then hold anything,
    and sequences with no tokens and no context.
    """

    positions: Tensor  # [T]
    slots: Tensor  # [T], block * block_size + offset
    query_starts: Tensor  # [S + 1]
    context_lens: Tensor  # [S], this step's tokens included
    block_tables: Tensor  # [S, blocks]
    max_query_len: int  # An upper bound, if there is padding.
    max_context_len: int  # An upper bound.
    embeddings: Tensor | None = None  # Float32 [rows, H]. The token ID `~row` stands for a row.
    adapters: Tensor | None = None  # [T], an index into each `Lora`. -1, or no tensor: none.
    # For caches that slide. A block that lies wholly behind the window of its sequence's first
    # token in this step has been given away, and must not be read.
    window_slots: Tensor | None = None
    window_tables: Tensor | None = None

    def pages(self, cache: "KVCache") -> tuple[Tensor, Tensor]:
        """The slots and the block tables that lead into this cache."""
        if cache.slides and self.window_slots is not None and self.window_tables is not None:
            return self.window_slots, self.window_tables
        return self.slots, self.block_tables


class KVCache(NamedTuple):
    """One layer's pages. The layout belongs to the back end that allocated them."""

    keys: Tensor
    values: Tensor
    block_size: int
    slides: bool = False  # It holds only what its layer's window can still see.


@dataclass(frozen=True, slots=True, eq=False)
class Linear:
    """A weight in the layout of the back end that packed it."""

    weight: Tensor
    bias: Tensor | None
    in_features: int
    out_features: int
    scales: Tensor | None = None  # With `group`, those of an `Fp8` weight.
    group: int = 0


@dataclass(frozen=True, slots=True, eq=False)
class Experts:
    """Gated MLPs, in the layout of the back end that packed them."""

    gate_up: Tensor  # [E, 2I, H] before packing, gate rows first
    down: Tensor  # [E, H, I] before packing
    gate_up_bias: Tensor | None = None  # [E, 2I]
    down_bias: Tensor | None = None  # [E, H]
    # Set for gpt-oss: gate * sigmoid(1.702 * gate) * (up + 1), with both inputs clamped.
    swiglu_limit: float | None = None
    # Both set, with `group`, if the matrices are the values of `Fp8` weights.
    gate_up_scales: Tensor | None = None
    down_scales: Tensor | None = None
    group: int = 0


@dataclass(frozen=True, slots=True, eq=False)
class Lora:
    """What N adapters add to a `Linear` that joins P projections of one input.

    Adapter n adds `up[n, rows of p] @ down[n, p] @ x` to projection p. Before packing, R is the
    highest rank, and the rest is zeros.
    """

    down: Tensor  # [N, P, R, in]
    up: Tensor  # [N, out, R], with the adapter's scale in it.
    ranks: Tensor  # Int32 [N], the highest of each adapter here. 0: it leaves this layer alone.
    sizes: tuple[int, ...]  # The outputs of each projection.


@dataclass(frozen=True, slots=True, eq=False)
class Routing:
    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = True
    bias: Tensor | None = None  # [E]; steers which experts are chosen, not their weights.


_STACKED = ("gate_up", "down", "gate_up_bias", "down_bias", "gate_up_scales", "down_scales")

Forward = Callable[[Tensor, Batch, Sequence[KVCache]], Tensor]


class Kernels(ABC):
    """Activations pass from one operation to the next in whatever dtype the back end returns.

    The methods that are not abstract suit a back end that leaves a `Linear`'s rows in place.
    """

    name: str
    # The most that sampling holds at once, in float32 rows of logits: here a sort's scratch too.
    logit_copies = 12

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype

    @abstractmethod
    def pack_linear(self, weight: Tensor | Fp8, bias: Tensor | None = None) -> Linear:
        """Takes a [out, in] weight of any dtype and device. An `Fp8` one stays 8-bit."""

    @abstractmethod
    def pack_lora(self, lora: Lora) -> Lora: ...

    @abstractmethod
    def add_lora(self, out: Tensor, x: Tensor, lora: Lora, batch: Batch) -> Tensor:
        """Adds each token's adapter to `out`, which `linear` made of `x`, in place. Returns it."""

    @abstractmethod
    def pack_experts(self, experts: Experts) -> Experts:
        """The expert stays the first axis of every tensor."""

    @abstractmethod
    def new_cache(self, num_blocks: int, block_size: int, kv_heads: int, head_dim: int) -> KVCache:
        """Takes two elements of `dtype` for each slot, head and channel."""

    @abstractmethod
    def linear(self, x: Tensor, layer: Linear) -> Tensor: ...

    @abstractmethod
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Normalises the last axis. `weight` is float32."""

    @abstractmethod
    def add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float, scale: float = 1.0
    ) -> Tensor:
        """Adds `scale * x` to the float32 `residual` in place and returns its norm."""

    @abstractmethod
    def add_layer_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float
    ) -> Tensor:
        """As `add_rms_norm`, but the mean is taken out first, and the float32 `bias` added last."""

    @abstractmethod
    def gelu_linear(self, x: Tensor, layer: Linear) -> Tensor:
        """`linear`, then GELU in its tanh form."""

    @abstractmethod
    def swiglu(self, gate_up: Tensor) -> Tensor:
        """[T, 2I], gate first, to silu(gate) * up."""

    @abstractmethod
    def rope_and_cache(
        self, q: Tensor, k: Tensor, v: Tensor, cos_sin: Tensor, cache: KVCache, batch: Batch
    ) -> Tensor:
        """Rotates `q` and `k`, writes `k` and `v` to their slots and returns the rotated `q`.

        Inputs are [T, heads, head_dim] and may be strided over T. `cos_sin` is float32
        [positions, head_dim], cosines first. Channel i pairs with i + head_dim / 2.
        """

    @abstractmethod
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
        """Attention over the pages, shaped like `q`.

        A token sees the last `window` positions, its own included. Without `causal` it sees its
        whole sequence, and there may be no window. `sinks` is a float32 logit for each head that
        takes part in the softmax and has no value.
        """

    @abstractmethod
    def route(self, logits: Tensor, routing: Routing, batch: Batch) -> tuple[Tensor, Tensor]:
        """[T, E] to float32 weights and int32 experts, both [T, top_k]. Padding gets expert -1."""

    @abstractmethod
    def moe(self, x: Tensor, experts: Experts, weights: Tensor, chosen: Tensor) -> Tensor:
        """The weighted sum of each token's chosen experts, [T, H]."""

    def pack_gated(self, gate_up: Tensor | Fp8, bias: Tensor | None = None) -> Linear:
        """Packs a [2I, H] weight, gate rows first, for `gated_linear`."""
        return self.pack_linear(gate_up, bias)

    def gated_linear(self, x: Tensor, layer: Linear) -> Tensor:
        return self.swiglu(self.linear(x, layer))

    def embed(
        self, token_ids: Tensor, table: Linear, scale: float = 1.0, batch: Batch | None = None
    ) -> Tensor:
        """Rows of a packed weight, scaled, in float32. A tied output layer needs no second copy.

        The weight is never 8-bit. A negative ID takes its row from the batch's `embeddings`,
        unscaled.
        """
        if batch is not None and batch.embeddings is not None:
            given = batch.embeddings.index_select(0, (~token_ids).clamp(min=0))
            found = self.embed(token_ids.clamp(min=0), table, scale)
            return torch.where(token_ids[:, None] < 0, given, found)
        rows = table.weight.index_select(0, token_ids).float()
        return rows if scale == 1.0 else rows * scale

    def edit_logits(self, logits: Tensor, edits: Sequence[Edit]) -> None:
        """Applies bias, penalties and bans to contiguous float32 [rows, V], in place."""
        apply_edits(logits, edits)

    def draw(self, logits: Tensor, settings: Settings) -> Tensor:
        """A token for each row, as `kernels.draws` describes. Never waits for the device."""
        return (draw_on_host if logits.is_cpu else draw_batched)(logits, settings)

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Uninitialised memory for something large and long-lived."""
        return torch.empty(shape, device=self.device, dtype=dtype)

    def stack_experts(self, count: int, read: Callable[[int], Experts]) -> Experts:
        """Packs experts read one at a time (E = 1), so that a layer is never held twice."""
        stacked: dict[str, Tensor] = {}
        for index in range(count):
            one = self.pack_experts(read(index))
            for name in _STACKED:
                if (tensor := getattr(one, name)) is not None:
                    if index == 0:
                        stacked[name] = self.allocate((count, *tensor.shape[1:]), tensor.dtype)
                    stacked[name][index] = tensor[0]
            one = replace(one, **stacked)  # type: ignore[arg-type]
        return one

    def fuse(self, forward: Forward) -> Forward:
        """Returns `forward` or a faster equivalent.

        `forward` may only call these kernels and take views of their results that keep the token
        axis, and must make the same calls for every batch.
        """
        return forward
