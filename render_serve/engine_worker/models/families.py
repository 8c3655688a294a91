"""What sets each supported architecture apart. They share every layer."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True, slots=True)
class Family:
    model_type: str
    # What config.json means when it leaves a key out.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    # Keys that the architecture has whatever config.json says.
    fixed: Mapping[str, Any] = field(default_factory=dict)
    # Which layers slide when config.json has no `layer_types`.
    sliding: Literal["none", "all", "late", "even"] = "none"
    qk_norm: bool = False
    sinks: bool = False
    moe: bool = False


_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "use_sliding_window": False}
_GPT_OSS_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}

# Each has a vision tower, and a decoder that its `text_config` describes.
VISION_ARCHITECTURES = {
    "idefics3": "Idefics3ForConditionalGeneration",
    "smolvlm": "SmolVLMForConditionalGeneration",
}

FAMILIES = {
    "LlamaForCausalLM": Family("llama"),
    "MistralForCausalLM": Family(
        "mistral",
        {"max_position_embeddings": 131072, "sliding_window": 4096, "num_key_value_heads": 8},
        sliding="all",
    ),
    "Qwen2ForCausalLM": Family(
        "qwen2", _QWEN, {"attention_bias": True, "output_bias": False}, sliding="late"
    ),
    "Qwen3ForCausalLM": Family("qwen3", {**_QWEN, "head_dim": 128}, sliding="late", qk_norm=True),
    "GraniteForCausalLM": Family("granite", {"attention_multiplier": 1.0}),
    "GraniteMoeForCausalLM": Family(
        "granitemoe", {"attention_multiplier": 1.0}, {"norm_topk_prob": True}, moe=True
    ),
    "MixtralForCausalLM": Family(
        "mixtral",
        {
            "max_position_embeddings": 131072,
            "num_key_value_heads": 8,
            "rms_norm_eps": 1e-5,
            "rope_theta": 1e6,
        },
        {"norm_topk_prob": True},
        sliding="all",
        moe=True,
    ),
    "Qwen3MoeForCausalLM": Family(
        "qwen3_moe", {**_QWEN, "num_key_value_heads": 4}, sliding="all", qk_norm=True, moe=True
    ),
    "GptOssForCausalLM": Family(
        "gpt_oss",
        {
            "attention_bias": True,
            "head_dim": 64,
            "max_position_embeddings": 131072,
            "num_key_value_heads": 8,
            "rms_norm_eps": 1e-5,
            "rope_theta": 150000.0,
            "rope_fallback": _GPT_OSS_ROPE,
            "sliding_window": 128,
            "swiglu_limit": 7.0,
        },
        {"norm_topk_prob": True, "expert_bias": True},
        sliding="even",
        sinks=True,
        moe=True,
    ),
}
