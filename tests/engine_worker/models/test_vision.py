"""Pixels and logits against transformers."""

import io
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from transformers import AutoModelForImageTextToText
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from render_serve.engine_worker.models.config import parse_config
from render_serve.engine_worker.models.loader import load_config
from render_serve.engine_worker.models.pixels import load_cutter
from render_serve.protocol.errors import SetupError
from render_serve.render.loading.model_files import locate
from tests.support.data import model_folder
from tests.support.engines import run
from tests.support.pictures import SMOLVLM
from tests.support.tiny_idefics3 import asking, renderer, seeing_engine, tiny_folder


def noise(mode="RGB", size=(50, 31), format="PNG", **saving):
    """Smooth enough that shrinking leaves its features."""
    coarse = np.random.default_rng(size).integers(0, 256, (7, 9, 4), np.uint8)
    image = Image.fromarray(coarse).resize(size)
    image = image if mode == "RGBA" else image.convert("LA" if mode == "LA" else "RGB")
    image.convert(mode).save(file := io.BytesIO(), format, **saving)
    return file.getvalue()


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return noise(format="JPEG", exif=exif)


FILES = {
    **{mode: noise(mode) for mode in ("RGB", "RGBA", "L", "LA", "P", "1", "I;16")},
    "palette with a clear colour": noise("P", transparency=bytes(range(256))),
    "grey with a clear level": noise("L", transparency=128),
    "GIF": noise("P", format="GIF"),
    "CMYK": noise("CMYK", format="JPEG"),
    "turned": turned(),
    "dot": noise(size=(1, 1)),
    "tall": noise(size=(5, 333)),
    "large": noise(size=(700, 650)),
}


def their_pixels(folder, files, **settings):
    images = [ImageOps.exif_transpose(Image.open(io.BytesIO(file))) for file in files]
    processor = Idefics3ImageProcessorPil.from_pretrained(folder)
    return processor([images], return_tensors="pt", **settings).pixel_values


def check_pixels(folder, file, split, **settings):
    manifests = [renderer(folder, split).fingerprint]
    cutter = load_cutter(folder, load_config(folder).vision, manifests, settings)
    (image,) = asking(file, folder=folder, split=split).images
    ours = cutter.cut(image) * np.array(cutter.scale) + cutter.shift
    theirs = their_pixels(folder, [file], do_image_splitting=split, **settings)[0]
    assert len(ours) == cutter.count(image)
    np.testing.assert_allclose(ours, theirs.permute(0, 2, 3, 1), atol=1e-5, rtol=1e-6)


@pytest.mark.parametrize("name", FILES)
def test_pixels_equal_the_processors(monkeypatch, name):
    monkeypatch.setattr("render_serve.engine_worker.models.pixels._STRIP_PIXELS", 500)
    for split in (True, False):
        check_pixels(tiny_folder(), FILES[name], split)


def test_a_large_picture_goes_on_white_by_strips(monkeypatch):
    heights, composite = [], Image.alpha_composite
    monkeypatch.setattr(
        Image, "alpha_composite", lambda a, b: (heights.append(a.height), composite(a, b))[1]
    )
    Image.new("1", (1024, 1100)).save(file := io.BytesIO(), "PNG", transparency=0)
    (image,) = asking(file.getvalue()).images
    assert (seeing_engine().encoder.pictures.cutter.cut(image) == 255).all()
    assert heights == [1024, 76]


@pytest.mark.parametrize(
    "settings",
    [
        {"resample": 2, "image_mean": [0.0, 0.1, 1.0]},
        {"do_normalize": False},
        {"do_rescale": False},
    ],
)
def test_pixel_settings_follow_the_flag(settings):
    check_pixels(tiny_folder(), FILES["RGB"], True, **settings)


def their_logprobs(model, folder, ids, files, split):
    """For each token after the first."""
    pixels = their_pixels(folder, files, do_image_splitting=split).to(model.dtype)
    ids = torch.tensor([ids])
    with torch.inference_mode():
        logits = model(input_ids=ids, pixel_values=pixels).logits[0, :-1].float()
    return logits.log_softmax(-1)


def errors(model, engine, folder, parts, split, new=3):
    """Of our 20 best at each position of the prompt and the output."""
    one = asking(*parts, folder=folder, split=split, max_tokens=new, logprobs=20)
    (result,) = run(engine, replace(one, sampling=replace(one.sampling, prompt_logprobs=20)))
    ours = [*result.deltas[0].prompt_logprobs[1:], *result.logprobs]
    files = [part for part in parts if isinstance(part, bytes)]
    theirs = their_logprobs(model, folder, [*one.token_ids.tolist(), *result.tokens], files, split)
    ids, values = (torch.tensor([[x[at] for x in item.top] for item in ours]) for at in (0, 1))
    return (theirs.gather(1, ids) - values).abs()


@pytest.mark.parametrize("family", ["idefics3", "smolvlm"])
def test_logprobs_equal_transformers(family):
    folder = tiny_folder(family)
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    parts = ["a", FILES["RGBA"], FILES["tall"], "b", FILES["RGBA"], "c"]
    for kernels, split, budget in [("torch", True, 512), ("auto", True, 7), ("auto", False, 1)]:
        engine = seeing_engine(folder, split=split, kernels=kernels, max_num_batched_tokens=budget)
        assert errors(model, engine, folder, parts, split).max() < 1e-4


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "qwen2_vl"}, "architecture qwen2_vl"),
        ({"text_config": {"model_type": "gemma"}}, "architecture gemma"),
        ({"vision_config": {"hidden_act": "relu"}}, "relu in a vision tower"),
        ({"vision_config": [1]}, "vision_config"),
        ({"scale_factor": 4}, "multiple of scale_factor"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
    ],
)
def test_other_vision_models_are_refused_by_name(change, named):
    config = json.loads((tiny_folder() / "config.json").read_text())
    with pytest.raises(SetupError, match=named):
        parse_config(config | change)


def test_the_end_token_is_not_the_nested_one_if_there_is_another():
    config = json.loads((tiny_folder() / "config.json").read_text())
    assert parse_config(config, {"eos_token_id": 9}).eos_token_ids == (9,)
    assert parse_config(config).eos_token_ids == (2,)


def test_settings_that_the_tower_cannot_follow_stop_the_worker():
    folder = tiny_folder()
    tower, split = load_config(folder).vision, renderer(folder).fingerprint
    with pytest.raises(SetupError, match=r"max_image_size of 24 .* takes 48 pixels"):
        load_cutter(folder, replace(tower, image_size=48), [split], {})
    with pytest.raises(SetupError, match="different settings for images"):
        load_cutter(folder, tower, [split, renderer(folder, split=False).fingerprint], {})
    for bad in ({"image_std": 0}, {"image_mean": [1, 2]}, {"images_kwargs": {"resample": 9}}):
        with pytest.raises(SetupError, match="has a bad"):
            load_cutter(folder, tower, [split], bad)


@pytest.fixture(scope="module")
def smolvlm():
    locate(SMOLVLM, None)
    folder = model_folder(SMOLVLM, weights=True)
    return folder, AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)


@pytest.mark.slow
def test_smolvlms_pixels_at_1080p(smolvlm):
    check_pixels(smolvlm[0], noise(size=(1920, 1080), format="JPEG"), True)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("parts", "split"),
    [
        ([FILES["RGBA"], FILES["palette with a clear colour"], "And", FILES["L"], "?"], False),
        ([noise(size=(900, 200)), "Describe it."], True),
    ],
    ids=["three unsplit", "five tiles"],
)
def test_smolvlm_equals_transformers(smolvlm, parts, split):
    folder, model = smolvlm
    options = {"split": split, "kernels": "auto", "max_num_batched_tokens": 50}
    assert errors(model, seeing_engine(folder, **options), folder, parts, split).max() < 5e-3


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_in_bfloat16_smolvlm_is_closer_to_float32_than_transformers_is(smolvlm):
    (folder, exact), parts = smolvlm, [FILES["RGB"], "Describe it."]
    engine = seeing_engine(folder, split=False, kernels="auto", dtype=torch.bfloat16)
    ours = errors(exact, engine, folder, parts, False).mean()
    rounded = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.bfloat16)
    ids = asking(*parts, folder=folder, split=False).token_ids.tolist()
    wanted, got = (their_logprobs(x, folder, ids, parts[:1], False) for x in (exact, rounded))
    best = wanted.topk(20)
    theirs = (got.gather(1, best.indices) - best.values).abs().mean()
    assert ours < theirs
