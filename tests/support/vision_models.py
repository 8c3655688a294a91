"""Made-up folders for each family of vision models: no weights, and a tokenizer of bytes.

The values are those of a published checkpoint. The templates are our own.
"""

import functools
import json
import random
import tempfile
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer, decoders, models, pre_tokenizers


class Family(NamedTuple):
    model_type: str
    processor_class: str
    image_class: str
    shown: str  # What the template writes for an image.
    tokens: tuple[str, ...]  # The embedded one is first.
    image: dict  # The image processor's settings.
    processor: dict = {}  # noqa: RUF012
    named: dict = {}  # noqa: RUF012


def square(side):
    return {"height": side, "width": side}


def edges(least, most):
    return {"shortest_edge": least, "longest_edge": most}


def longest(edge):
    return {"longest_edge": edge}


_QWEN = Family(
    "qwen2_vl",
    "Qwen2VLProcessor",
    "Qwen2VLImageProcessor",
    "<|vision_start|><|image_pad|><|vision_end|>",
    ("<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"),
    {"patch_size": 14, "merge_size": 2, "min_pixels": 3136, "max_pixels": 12845056},
)
_GLM = Family(
    "glm4v",
    "Glm4vProcessor",
    "Glm4vImageProcessor",
    "<|begin_of_image|><|image|><|end_of_image|>",
    ("<|image|>", "<|begin_of_image|>", "<|end_of_image|>", "<|video|>"),
    {"patch_size": 14, "merge_size": 2, "temporal_patch_size": 2, "size": edges(12544, 9633792)},
)
_PLACES = tuple(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7))
_IDEFICS = Family(
    "idefics3",
    "Idefics3Processor",
    "Idefics3ImageProcessor",
    "<image>",
    ("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *_PLACES),
    {"size": longest(2048), "max_image_size": longest(512)},
    {"image_seq_len": 64},
)
_GEMMA3 = {
    "image_token": "<image_soft_token>",
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
}
_GEMMA4 = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
_GEMMA4 |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
_INTERN = {"context_image_token": "<IMG_CONTEXT>", "video_token": "<video>"}
_INTERN |= {"start_image_token": "<img>", "end_image_token": "</img>"}
_TILE_MARKERS = ("<|image_start|>", "<|image_end|>", "<|tile_x_separator|>", "<|tile_y_separator|>")

FAMILIES = {
    "qwen2_vl": _QWEN,
    "qwen2_5_vl": _QWEN._replace(model_type="qwen2_5_vl", processor_class="Qwen2_5_VLProcessor"),
    "qwen3_vl": _QWEN._replace(
        model_type="qwen3_vl",
        processor_class="Qwen3VLProcessor",
        image={"patch_size": 16, "merge_size": 2, "size": edges(65536, 16777216)},
    ),
    "glm4v": _GLM,
    "glm46v": _GLM._replace(
        model_type="glm46v", processor_class="Glm46VProcessor", image_class="Glm46VImageProcessor"
    ),
    "kimi_k25": Family(
        "kimi_k25",
        "Kimi_K25Processor",
        "Kimi_K25ImageProcessor",
        "<|media_begin|>image<|media_content|><|media_pad|><|media_end|>",
        ("<|media_pad|>", "<|media_begin|>", "<|media_content|>", "<|media_end|>"),
        {
            "patch_size": 14,
            "merge_size": 2,
            "max_patches": 16384,
            "size": {"max_height": 512, "max_width": 512},
        },
    ),
    "gemma3": Family(
        "gemma3",
        "Gemma3Processor",
        "Gemma3ImageProcessor",
        "<start_of_image>",
        tuple(_GEMMA3.values()),
        {"size": square(896), "do_pan_and_scan": None},
        {"image_seq_length": 256},
        _GEMMA3,
    ),
    "gemma4": Family(
        "gemma4",
        "Gemma4Processor",
        "Gemma4ImageProcessor",
        "<|image|>",
        (*_GEMMA4.values(), "<|video|>"),
        {"patch_size": 16, "pooling_kernel_size": 3, "max_soft_tokens": 280},
        {"image_seq_length": 280},
        _GEMMA4,
    ),
    "llama4": Family(
        "llama4",
        "Llama4Processor",
        "Llama4ImageProcessor",
        "<|image|>",
        ("<|patch|>", "<|image|>", *_TILE_MARKERS),
        {"size": square(336), "max_patches": 16, "resize_to_max_canvas": False},
        {"patch_size": 14},
    ),
    "mistral3": Family(
        "mistral3",
        "PixtralProcessor",
        "PixtralImageProcessor",
        "[IMG]",
        ("[IMG]", "[IMG_BREAK]", "[IMG_END]"),
        {"size": longest(1540), "patch_size": 14},
        {"patch_size": 14, "spatial_merge_size": 2},
    ),
    "idefics3": _IDEFICS,
    "smolvlm": _IDEFICS._replace(
        model_type="smolvlm",
        processor_class="SmolVLMProcessor",
        image_class="SmolVLMImageProcessor",
    ),
    "internvl": Family(
        "internvl",
        "InternVLProcessor",
        "GotOcr2ImageProcessor",
        "<IMG_CONTEXT>\n",
        tuple(_INTERN.values()),
        {"size": square(448), "crop_to_patches": False, "min_patches": 1, "max_patches": 12},
        {"image_seq_length": 256},
        _INTERN,
    ),
    "llava": Family(
        "llava",
        "LlavaProcessor",
        "CLIPImageProcessor",
        "<image>\n",
        ("<image>",),
        {"size": {"shortest_edge": 336}, "crop_size": square(336), "do_center_crop": True},
        {
            "patch_size": 14,
            "num_additional_image_tokens": 1,
            "vision_feature_select_strategy": "default",
        },
    ),
}
FAMILIES["gemma4_unified"] = FAMILIES["gemma4"]._replace(
    model_type="gemma4_unified",
    processor_class="Gemma4UnifiedProcessor",
    image_class="Gemma4UnifiedImageProcessor",
)
# Settings of the image processor under which transformers makes few pixels.
SMALL = {
    "gemma3": {"size": square(8)},
    "internvl": {"size": square(32)},
    "llava": {"size": {"shortest_edge": 42}, "crop_size": square(42)},
    "llama4": {"size": square(56)},
    "qwen3_vl": {"size": edges(4096, 16777216)},
    **{name: {"patch_size": 2} for name in ("gemma4", "gemma4_unified")},
    **{
        name: {"size": longest(128), "max_image_size": longest(32)}
        for name in ("idefics3", "smolvlm")
    },
}
# Kimi's files as Moonshot spells them, for `vision_folder("kimi_k25", **MOONSHOT)`.
MOONSHOT = {
    "processor": {"processor_class": None},
    "image": {
        "processor_class": None,
        "image_processor_type": None,
        "auto_map": {"AutoProcessor": "kimi_k25_processor.KimiK25Processor"},
        "media_proc_cfg": {
            "in_patch_limit": 4096,
            "patch_size": 14,
            "merge_kernel_size": 2,
            "patch_limit_on_one_side": 512,
            "fixed_output_tokens": None,
        },
    },
}

_EMBED_KEYS = ("image_token_id", "image_token_index", "media_placeholder_token_id")
_TEMPLATE = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' }}"
    "{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}"
    "{% elif part.type == 'image' %}{{ SHOWN }}{% endif %}"
    "{% endfor %}{% endif %}{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def vision_folder(
    name, *, image=(), processor=(), tokenizer=(), config=(), nested=False, template=None, tokens=()
):
    """A new folder for one of `FAMILIES`. The arguments add to its files.

    `nested` keeps the image processor inside processor_config.json, as transformers 5 saves it.
    """
    family = FAMILIES[name]
    folder = Path(tempfile.mkdtemp(dir=_scratch().name))
    backend = _tokenizer(["<|im_start|>", "<|im_end|>", "<|pad|>", *family.tokens, *tokens])
    backend.save(str(folder / "tokenizer.json"))
    template = template or _TEMPLATE.replace("SHOWN", json.dumps(family.shown))
    (folder / "chat_template.jinja").write_text(template)
    stated = {"processor_class": family.processor_class}
    image = {"image_processor_type": family.image_class, **family.image, **dict(image)}
    files = {
        "config.json": {
            "model_type": family.model_type,
            **{f"{key}_id": backend.token_to_id(token) for key, token in family.named.items()},
            **dict.fromkeys(_EMBED_KEYS, backend.token_to_id(family.tokens[0])),
            "text_config": {
                "max_position_embeddings": 131072,
                "vocab_size": backend.get_vocab_size(),
            },
            "vision_config": {},
            **dict(config),
        },
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": "<|im_end|>",
            "pad_token": "<|pad|>",
            "extra_special_tokens": family.named,
            **dict(tokenizer),
        },
        "processor_config.json": stated | family.processor | dict(processor),
    }
    if nested:
        files["processor_config.json"]["image_processor"] = image
    else:
        files["preprocessor_config.json"] = stated | image
    for file, content in files.items():
        (folder / file).write_text(json.dumps(content))
    return folder


def sizes(seed, count, most):
    """Tiny, narrow, square, on a cell's edge or middle, and in a simple proportion."""
    rng = random.Random(seed)

    def side():
        if rng.random() < 0.5:
            return round(most ** rng.random())
        unit = rng.choice([14, 16, 56, 64, 168, 224])
        return min(most, max(1, unit * round((most / unit) ** rng.random()) + rng.randint(-1, 1)))

    found = [(1, 1), (1, 201), (200, 1), (most, 1)]
    while len(found) < count:
        scale = max(1, side() // 7)
        simple = (scale * rng.randint(1, 7), scale * rng.randint(1, 7))
        found.append(simple if rng.random() < 0.3 else (side(), side()))
    return found


def _tokenizer(special):
    """Up to eight newlines are one token, so that an expansion's join those beside it."""
    runs = ["Ċ" * length for length in range(2, 9)]
    vocabulary = {t: i for i, t in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), *runs])}
    merges = [(run[:cut], run[cut:]) for run in runs for cut in range(1, len(run))]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    return tokenizer


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory(prefix="vision-models-")
