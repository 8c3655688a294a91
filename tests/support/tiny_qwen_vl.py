"""A Qwen-VL checkpoint with random weights, small enough for a stock engine on a CPU."""

import torch
import transformers

from tests.support.vision_models import vision_folder

_TEXT = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 8192,
    "initializer_range": 0.2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]},
}
_VISION = {
    "depth": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_heads": 2,
    "out_hidden_size": 64,
    "initializer_range": 0.2,
}
_OWN = {
    "qwen2_5_vl": {"fullatt_block_indexes": [0]},
    "qwen3_vl": {"deepstack_visual_indexes": [0]},
}


def tiny_qwen_vl(family):
    folder = vision_folder(family, processor={"video_processor_type": "Qwen2VLVideoProcessor"})
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    named = {"image": "image_pad", "video": "video_pad"}
    named |= {name: name for name in ("vision_start", "vision_end")}
    ids = {f"{k}_token_id": tokenizer.convert_tokens_to_ids(f"<|{v}|>") for k, v in named.items()}
    ends = {"bos_token_id": None, "eos_token_id": tokenizer.convert_tokens_to_ids("<|im_end|>")}
    config = transformers.AutoConfig.for_model(
        family,
        text_config=_TEXT | ends | {"vocab_size": len(tokenizer)},
        vision_config=_VISION | _OWN[family],
        **ids,
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    return folder
