"""Writes a bfloat16 Llama or GraniteMoE checkpoint as GGUF, for comparisons with llama.cpp.

    python benchmarks/gguf_export.py FOLDER OUT.gguf [--q8-0 SMALL.gguf]

It runs in llama.cpp's environment, whose own quantiser makes the Q8_0 copy. It covers SmolLM2 and
Granite 3: one safetensors file, a byte-level BPE vocabulary and no RoPE scaling.
"""

import argparse
import json
import os
from pathlib import Path

import gguf
import numpy as np

# GGUF's name for the architecture, and for the way its tokenizer splits text.
ARCHITECTURES = {"llama": ("llama", "smollm"), "granitemoe": ("granitemoe", "refact")}
NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "block_sparse_moe.router.layer": "ffn_gate_inp",
    "block_sparse_moe.output_linear": "ffn_down_exps",
}


def read_tensors(path):
    """Yields each tensor's bits. numpy has no bfloat16, so safetensors cannot load them."""
    data = np.memmap(path, mode="r")
    start = 8 + int(data[:8].view("<u8")[0])
    header = json.loads(data[8:start].tobytes())
    header.pop("__metadata__", None)
    for name, entry in header.items():
        if entry["dtype"] != "BF16":
            raise SystemExit(f"{name} is {entry['dtype']}, not BF16")
        first, last = entry["data_offsets"]
        yield name, data[start + first : start + last].view(np.uint16).reshape(entry["shape"])


def add_tensors(writer, folder, head_dim):
    def add(name, bits):
        if bits.ndim == 1 or name.endswith("ffn_gate_inp"):
            writer.add_tensor(f"{name}.weight", (bits.astype(np.uint32) << 16).view(np.float32))
        else:
            bf16 = gguf.GGMLQuantizationType.BF16
            writer.add_tensor(f"{name}.weight", np.ascontiguousarray(bits), raw_dtype=bf16)

    for full_name, bits in read_tensors(folder / "model.safetensors"):
        name, block = full_name.removeprefix("model.").removesuffix(".weight"), ""
        if name.startswith("layers."):
            _, index, name = name.split(".", 2)
            block = f"blk.{index}."
        if name in ("self_attn.q_proj", "self_attn.k_proj"):
            # llama.cpp rotates neighbouring channels, not the two halves of a head.
            bits = (
                bits.reshape(-1, 2, head_dim // 2, bits.shape[1]).swapaxes(1, 2).reshape(bits.shape)
            )
        if name == "block_sparse_moe.input_linear":
            gate, up = np.split(bits, 2, axis=1)
            add(f"{block}ffn_gate_exps", gate)
            add(f"{block}ffn_up_exps", up)
        else:
            add(block + NAMES[name], bits)


def add_shape(writer, config, head_dim):
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_dimension_count(head_dim)
    writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
    if config["model_type"] == "granitemoe":
        writer.add_expert_count(config["num_local_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])


def add_tokenizer(writer, folder, config, splitter):
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    kinds = gguf.TokenType
    entries = {id_: (text, kinds.NORMAL) for text, id_ in tokenizer["model"]["vocab"].items()}
    for token in tokenizer["added_tokens"]:
        kind = kinds.CONTROL if token["special"] else kinds.USER_DEFINED
        entries[token["id"]] = (token["content"], kind)
    rows = [entries.get(i, (f"[unused {i}]", kinds.UNUSED)) for i in range(config["vocab_size"])]
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitter)
    writer.add_token_list([text for text, _ in rows])
    writer.add_token_types([kind for _, kind in rows])
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    settings = json.loads((folder / "tokenizer_config.json").read_bytes())
    if template := settings.get("chat_template"):
        writer.add_chat_template(template)


def export(folder, out):
    config = json.loads((folder / "config.json").read_bytes())
    if config["model_type"] not in ARCHITECTURES or config.get("rope_scaling"):
        raise SystemExit(f"only {' and '.join(ARCHITECTURES)} without RoPE scaling are covered")
    architecture, splitter = ARCHITECTURES[config["model_type"]]
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(out, architecture)
    add_shape(writer, config, head_dim)
    add_tokenizer(writer, folder, config, splitter)
    add_tensors(writer, folder, head_dim)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize(source, out):
    import llama_cpp as lib

    params = lib.llama_model_quantize_default_params()
    params.ftype = lib.LLAMA_FTYPE_MOSTLY_Q8_0
    if lib.llama_model_quantize(os.fsencode(source), os.fsencode(out), params):
        raise SystemExit(f"llama.cpp could not quantise {source}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--q8-0", type=Path, help="also write a Q8_0 copy here")
    args = parser.parse_args()
    export(args.folder, args.out)
    if args.q8_0:
        quantize(args.out, args.q8_0)
