"""Reads config.json, in the spellings of transformers 4 and 5, into one checked form."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from render_serve.engine_worker.models.families import FAMILIES, VISION_ARCHITECTURES, Family
from render_serve.engine_worker.models.quantization import STORAGE_KEYS, Storage, read_storage
from render_serve.engine_worker.models.rope import Rope, read_rope
from render_serve.protocol.errors import SetupError

Settings = Mapping[str, Any]

# What transformers assumes. It leaves such values out when it saves a nested configuration.
_TEXT_DEFAULTS = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_attention_heads": 32,
    "num_hidden_layers": 32,
}


@dataclass(frozen=True, slots=True)
class MoeConfig:
    num_experts: int
    top_k: int
    width: int
    renormalize: bool
    bias: bool
    swiglu_limit: float | None
    layers: frozenset[int]


@dataclass(frozen=True, slots=True)
class VisionConfig:
    num_layers: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    image_size: int  # A tile's side, in pixels.
    patch_size: int
    norm_eps: float
    scale_factor: int  # A token joins this many patches a side.
    image_token_id: int

    @property
    def side(self) -> int:
        """A tile's side, in patches."""
        return self.image_size // self.patch_size

    @property
    def tile_tokens(self) -> int:
        return (self.side // self.scale_factor) ** 2


@dataclass(frozen=True)
class ModelConfig:
    architecture: str
    family: Family
    num_layers: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    vocab_size: int
    max_model_len: int
    eos_token_ids: tuple[int, ...]
    norm_eps: float
    rope: Rope
    windows: tuple[int | None, ...]  # One for each layer.
    moe: MoeConfig | None
    tied_embeddings: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    attention_scale: float
    embedding_scale: float
    residual_scale: float
    logit_scale: float
    storage: Storage
    vision: VisionConfig | None = None
    # Set to convert projections and experts to FP8 as they load: the `group` of their scales.
    fp8_group: int | None = None

    @property
    def prefix(self) -> str:
        """How the names of the decoder's tensors start."""
        return "model.text_model" if self.vision else "model"

    @property
    def is_fp8(self) -> bool:
        """Whether the weights are 8-bit in memory, as stored or by conversion."""
        return self.fp8_group is not None or self.storage.kind == "fp8"

    @cached_property
    def projections(self) -> Mapping[str, tuple[int, int]]:
        """The outputs and inputs of the decoder's dense matrices, by their modules' names."""
        hidden, width = self.hidden_size, self.intermediate_size
        q, kv = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        attention = {"q": (q, hidden), "k": (kv, hidden), "v": (kv, hidden), "o": (hidden, q)}
        mlp = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
        shapes: dict[str, tuple[int, int]] = {}
        for index in range(self.num_layers):
            layer = f"{self.prefix}.layers.{index}"
            shapes |= {f"{layer}.self_attn.{x}_proj": shape for x, shape in attention.items()}
            if not (self.moe and index in self.moe.layers):
                shapes |= {f"{layer}.mlp.{x}_proj": shape for x, shape in mlp.items()}
        return shapes

    @property
    def token_work(self) -> int:
        """The multiply-adds of one token's pass through the weights."""
        width = self.moe.top_k * self.moe.width if self.moe else self.intermediate_size
        heads = self.num_heads + self.num_kv_heads
        return self.num_layers * self.hidden_size * (2 * heads * self.head_dim + 3 * width)


def parse_config(config: Settings, generation: Settings | None = None) -> ModelConfig:
    """Raises `SetupError`, naming the cause, for a model that would not be computed exactly."""
    architecture = _architecture(config)
    if architecture not in FAMILIES:
        return _with_tower(architecture, config, generation or {})
    family = FAMILIES[architecture]
    settings = {**family.defaults, **config, **family.fixed}
    storage = read_storage(settings, family.model_type)
    _refuse_unsupported(settings)
    hidden, heads = _count(settings, "hidden_size"), _count(settings, "num_attention_heads")
    kv_heads = _count(settings, "num_key_value_heads", heads)
    head_dim = _count(settings, "head_dim", hidden // heads)
    if heads % kv_heads or head_dim % 2:
        raise SetupError(
            f"config.json has {heads} query heads and {kv_heads} KV heads of size {head_dim}: "
            "the KV heads must divide the query heads, and the size must be even"
        )
    layers = _count(settings, "num_hidden_layers")
    rope = read_rope(settings, head_dim, _count(settings, "max_position_embeddings", 2048))
    bias = bool(settings.get("attention_bias"))
    return ModelConfig(
        architecture=architecture,
        family=family,
        num_layers=layers,
        hidden_size=hidden,
        intermediate_size=_count(settings, "intermediate_size"),
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_dim=head_dim,
        vocab_size=_count(settings, "vocab_size"),
        max_model_len=rope.positions,
        eos_token_ids=_eos_token_ids(config, generation or {}),
        norm_eps=_factor(settings, "rms_norm_eps", 1e-6),
        rope=rope,
        windows=_windows(settings, family, layers),
        moe=_moe(settings, layers) if family.moe else None,
        tied_embeddings=bool(settings.get("tie_word_embeddings")),
        qkv_bias=bias,
        output_bias=settings.get("output_bias", bias),
        mlp_bias=bool(settings.get("mlp_bias")),
        attention_scale=_factor(settings, "attention_multiplier", head_dim**-0.5),
        embedding_scale=_factor(settings, "embedding_multiplier", 1.0),
        residual_scale=_factor(settings, "residual_multiplier", 1.0),
        logit_scale=1 / _factor(settings, "logits_scaling", 1.0),
        storage=storage,
    )


def _with_tower(architecture: str, config: Settings, generation: Settings) -> ModelConfig:
    text, tower = (config.get(key) or {} for key in ("text_config", "vision_config"))
    if not (isinstance(text, dict) and isinstance(tower, dict)):
        raise SetupError("config.json needs objects for text_config and vision_config")
    # The nested `architectures` is stale, and so may the end token be.
    text = _TEXT_DEFAULTS | text | {"architectures": None}
    text["tie_word_embeddings"] = config.get("tie_word_embeddings")
    text |= {key: value for key, value in config.items() if key in STORAGE_KEYS and value}
    decoder = parse_config(text)
    _refuse_unsupported(config)
    if (activation := tower.get("hidden_act", "gelu_pytorch_tanh")) != "gelu_pytorch_tanh":
        raise SetupError(f"the worker does not support hidden_act {activation} in a vision tower")
    vision = VisionConfig(
        num_layers=_count(tower, "num_hidden_layers", 12),
        hidden_size=_count(tower, "hidden_size", 1152),
        intermediate_size=_count(tower, "intermediate_size", 3072),
        num_heads=_count(tower, "num_attention_heads", 16),
        image_size=_count(tower, "image_size", 224),
        patch_size=_count(tower, "patch_size", 32),
        norm_eps=_factor(tower, "layer_norm_eps", 1e-6),
        scale_factor=_count(config, "scale_factor", 2),
        image_token_id=_count(config, "image_token_id", 128257),
    )
    uneven = vision.hidden_size % (2 * vision.num_heads) or vision.side % vision.scale_factor
    if uneven or not vision.side:
        raise SetupError(
            "config.json needs a vision tower whose heads have an even size, and whose patches a "
            "side are a multiple of scale_factor"
        )
    ends = _eos_token_ids(config, generation) or decoder.eos_token_ids
    return replace(decoder, architecture=architecture, eos_token_ids=ends, vision=vision)


def _architecture(config: Settings) -> str:
    by_type = {family.model_type: name for name, family in FAMILIES.items()} | VISION_ARCHITECTURES
    model_type = str(config.get("model_type", "(not named)"))
    names = config.get("architectures") or [by_type.get(model_type, model_type)]
    name = str(names[0] if isinstance(names, list) else names)
    if name not in by_type.values():
        raise SetupError(
            f"the worker does not support the architecture {name}. It supports "
            f"{', '.join(by_type.values())}. "
            "Serve other models with vLLM or SGLang behind the router"
        )
    return name


def _refuse_unsupported(settings: Settings) -> None:
    for key, allowed in (("hidden_act", ("silu", "swish")), ("swiglu_alpha", (1.702,))):
        if settings.get(key, allowed[0]) not in allowed:
            raise SetupError(f"the worker does not support {key} {settings[key]}")


def _count(settings: Settings, key: str, default: int | None = None) -> int:
    value = default if settings.get(key) is None else settings[key]
    if type(value) is not int or value < 1:
        raise SetupError(f"config.json needs a positive whole number for {key}, not {value!r}")
    return value


def _factor(settings: Settings, key: str, default: float) -> float:
    value = default if settings.get(key) is None else settings[key]
    if type(value) not in (int, float) or not value > 0:
        raise SetupError(f"config.json needs a positive number for {key}, not {value!r}")
    return float(value)


def _eos_token_ids(*sources: Settings) -> tuple[int, ...]:
    found: list[int] = []
    for source in sources:
        value = source.get("eos_token_id")
        found += [id_ for id_ in (value if isinstance(value, list) else [value]) if id_ is not None]
    if any(type(id_) is not int for id_ in found):
        raise SetupError(f"the model's eos_token_id must hold whole numbers, not {found!r}")
    return tuple(dict.fromkeys(found))


def _windows(settings: Settings, family: Family, layers: int) -> tuple[int | None, ...]:
    used = family.sliding != "none" and settings.get("use_sliding_window", True)
    window = _count(settings, "sliding_window") if used and settings.get("sliding_window") else None
    if kinds := settings.get("layer_types"):
        if not isinstance(kinds, list) or len(kinds) != layers:
            raise SetupError(f"config.json needs {layers} layer_types, one for each layer")
        if unknown := set(map(str, kinds)) - {"full_attention", "sliding_attention"}:
            raise SetupError(f"the worker does not support the layer type {min(unknown)}")
        return tuple(window if kind == "sliding_attention" else None for kind in kinds)
    first = settings.get("max_window_layers", 28) if window and family.sliding == "late" else 0
    sliding = range(first, layers, 2 if family.sliding == "even" else 1)
    return tuple(window if layer in sliding else None for layer in range(layers))


def _moe(settings: Settings, layers: int) -> MoeConfig:
    experts = _count(settings, "num_local_experts", settings.get("num_experts"))
    top_k = _count(settings, "num_experts_per_tok", settings.get("experts_per_token"))
    if top_k > experts:
        raise SetupError(f"config.json picks {top_k} experts for each token out of {experts}")
    step = _count(settings, "decoder_sparse_step", 1)
    return MoeConfig(
        num_experts=experts,
        top_k=top_k,
        width=_count(settings, "moe_intermediate_size", settings.get("intermediate_size")),
        renormalize=bool(settings.get("norm_topk_prob")),
        bias=bool(settings.get("expert_bias")),
        swiglu_limit=settings.get("swiglu_limit"),
        layers=frozenset(range(step - 1, layers, step))
        - set(settings.get("mlp_only_layers") or ()),
    )
