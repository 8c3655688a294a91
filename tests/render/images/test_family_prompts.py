"""Whole prompts of each family, against transformers' `apply_chat_template`."""

import random

import pytest
from tokenizers import AddedToken, Tokenizer

from render_serve import Renderer
from tests.support.data import shared
from tests.support.pictures import data_url, picture, user
from tests.support.replies import marker_tokens
from tests.support.vision_models import FAMILIES, SMALL, vision_folder
from tests.support.vision_references import reference

TEXTS = ["", "a", "\n", "a\n", "\n\nb", " é\n\n\n", "\n" * 7]
PUBLISHED = {
    "trl-qwen2_5_vl": "qwen2_5_vl",
    "trl-qwen3_5_think": "qwen3_vl",
    "GLM-5.2": "glm46v",
    "Kimi-K2.5": "kimi_k25",
    "trl-gemma3": "gemma3",
    "google-gemma-4-31B-it": "gemma4",
    "vllm-llama4_json": "llama4",
    "vllm-mistral3": "mistral3",
    "trl-idefics3": "idefics3",
    "trl-llava_next": "llava",
}


def chats(seed, count):
    """Each turn is a list of texts and files. Every orientation occurs."""
    rng = random.Random(seed)

    def file(orientation=None):
        size = (rng.randint(4, 60), rng.randint(61, 250))
        kind = rng.choice(["PNG", "JPEG", "WEBP"])
        return picture("red", size[:: rng.choice([1, -1])], kind, orientation)

    def turn():
        return [
            file() if rng.random() < 0.5 else rng.choice(TEXTS) for _ in range(rng.randint(1, 4))
        ]

    yield [[file(orientation) for orientation in range(1, 9)]]
    for _ in range(count):
        yield [
            [*turn(), file(rng.randint(1, 8)), *turn()],
            *(turn() for _ in range(rng.randint(0, 1))),
        ]


def messages(turns, speak):
    answer = {"role": "assistant", "content": [{"type": "text", "text": "Yes."}]}
    return [message for turn in turns for message in (answer, speak(*turn))][1:]


def transformers_user(*parts):
    from transformers.image_utils import load_image  # It applies the orientation.

    content = [
        {"type": "text", "text": p}
        if isinstance(p, str)
        else {"type": "image", "image": load_image(data_url(p))}
        for p in parts
    ]
    return {"role": "user", "content": content}


def assert_same_prompts(folder, turns_of_chats, **overrides):
    renderer = Renderer.from_pretrained(folder, mm_processor_kwargs=overrides)
    real = reference(folder)
    placeholder = real.tokenizer.convert_tokens_to_ids(renderer.image_processor.placeholder)
    for turns in turns_of_chats:
        rendered = renderer.render({"messages": messages(turns, user)})
        theirs = messages(turns, transformers_user)
        expected = real.apply_chat_template(
            theirs, add_generation_prompt=True, tokenize=True, processor_kwargs=dict(overrides)
        )
        ids = list(rendered.token_ids)
        assert ids == [int(token) for token in expected[0]]
        for span in reversed(rendered.images):
            assert list(span.unexpanded).count(placeholder) == 1
            ids[span.start : span.end] = span.unexpanded
        bare = real.apply_chat_template(theirs, add_generation_prompt=True)
        assert real.tokenizer.decode(ids) == bare


@pytest.mark.parametrize(
    ("name", "count"),
    [
        *((name, 1) for name in ("qwen2_vl", "llama4", "mistral3")),
        *(pytest.param(name, 60, marks=pytest.mark.slow) for name in FAMILIES),
    ],
)
def test_ids_equal_transformers(name, count):
    folder = vision_folder(name, image=SMALL.get(name, {}))
    assert_same_prompts(folder, chats(name, count))


@pytest.mark.parametrize(("pans", "added"), [(False, False), (False, True), (True, True)])
def test_gemma3s_newlines_join_those_beside_them(pans, added):
    folder = vision_folder("gemma3", image=SMALL["gemma3"], processor={"image_seq_length": 2})
    if added:  # Runs of newlines are added tokens, and not merges.
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.add_tokens([AddedToken("\n" * n, normalized=False) for n in range(1, 9)])
        tokenizer.save(str(folder / "tokenizer.json"))
    wide = picture(size=(90, 30))
    turns = [[[a, wide, b, wide, a]] for a in TEXTS[::2] for b in TEXTS[::2]]
    assert_same_prompts(folder, turns, do_pan_and_scan=pans, pan_and_scan_min_crop_size=20)


@pytest.mark.slow
@pytest.mark.parametrize("template", PUBLISHED)
def test_ids_equal_transformers_with_a_published_template(template):
    name, text = PUBLISHED[template], shared(f"templates/{template}.jinja").read_text()
    folder = vision_folder(
        name,
        image=SMALL.get(name, {}),
        template=text,
        tokens=marker_tokens(text),
        tokenizer={"bos_token": "<|pad|>"},
    )
    assert_same_prompts(folder, chats(template, 6))
