"""Which processor a folder has, and what becomes of settings that we cannot follow."""

import contextlib
import json

import pytest

from render_serve.protocol.errors import SetupError
from render_serve.render.images.processor import UnknownProcessor
from tests.support.vision_models import FAMILIES, MOONSHOT, vision_folder
from tests.support.vision_references import ours

UNNAMED = {"processor": {"processor_class": None}, "image": {"processor_class": None}}
AREAS = {"shortest_edge": 3136, "longest_edge": 9000}
NO_PIXELS = {"min_pixels": None, "max_pixels": None}


@pytest.mark.parametrize("name", FAMILIES)
def test_the_layout_and_the_models_type_lead_to_one_processor(name):
    flat = ours(vision_folder(name))
    assert flat.name == FAMILIES[name].processor_class
    assert json.loads(json.dumps(flat.settings)) == flat.settings
    for files in ({"nested": True}, UNNAMED):
        other = ours(vision_folder(name, **files))
        assert (other.name, other.settings) == (flat.name, flat.settings)


def test_the_nested_image_processor_outranks_a_stale_file():
    folder = vision_folder("qwen2_vl", image={"max_pixels": 9000}, nested=True)
    (folder / "preprocessor_config.json").write_text('{"max_pixels": 5000}')
    assert ours(folder).settings["max_pixels"] == 9000


@pytest.mark.parametrize(
    ("files", "overrides"),
    [
        ({"image": {"size": AREAS, **NO_PIXELS}}, {}),
        ({"image": {"max_pixels": 9000, "size": {"min_pixels": 1, "max_pixels": 2}}}, {}),
        ({"image": {"max_pixels": 9000, "image_processor_type": "Qwen2VLImageProcessorFast"}}, {}),
        ({"tokenizer": {"max_pixels": 9000}}, {}),
        ({"tokenizer": {"max_pixels": 5000}}, {"max_pixels": 9000.0, "min_pixels": None}),
        ({}, {"size": {"longest_edge": 9000}}),
        ({}, {"max_pixels": 5000, "images_kwargs": {"max_pixels": 9000}}),
        ({}, {"max_pixels": 9000, "patch_size": 14, "fps": 2, "videos_kwargs": {"max_pixels": 1}}),
    ],
)
def test_spellings_of_one_configuration_have_equal_settings(files, overrides):
    settings = ours(vision_folder("qwen2_vl", **files), **overrides).settings
    assert json.dumps(settings) == '{"cell": 28, "min_pixels": 3136, "max_pixels": 9000}'


def test_an_override_may_give_part_of_a_size():
    settings = ours(vision_folder("glm4v"), size={"longest_edge": 50000}).settings
    assert (settings["min_pixels"], settings["max_pixels"]) == (12544, 50000)


def test_moonshots_spelling_equals_transformers():
    own = ours(vision_folder("kimi_k25", **MOONSHOT))
    converted = ours(vision_folder("kimi_k25"), max_patches=4096)
    assert (own.settings, own.modality) == (converted.settings, "vision_chunk")


def _moonshot(**more):
    own = MOONSHOT["image"]["media_proc_cfg"] | more
    return MOONSHOT | {"image": MOONSHOT["image"] | {"media_proc_cfg": own}}


@pytest.mark.parametrize(
    ("name", "files", "said"),
    [
        ("llava", {"processor": {"processor_class": "LlavaNextProcessor"}}, "LlavaNextProcessor,"),
        ("llava", {"processor": {"processor_class": ["a"]}}, "not one whose tokens"),
        ("llava", UNNAMED | {"config": {"model_type": "mllama"}}, "type, mllama,"),
        ("llava", {"processor": {"auto_map": {"AutoProcessor": "a.Tuned"}}}, "processor, Tuned,"),
        ("llava", {"image": {"image_processor_type": "PixtralImageProcessor"}}, "holds Pixtral"),
        ("llava", {"processor": {"patch_size": None}}, "LlavaProcessor, has patch_size null"),
        ("llava", {"image": {"do_center_crop": False}}, "has size"),
        ("internvl", {"config": {"model_type": "internvl_chat"}}, "internvl_chat.*-hf"),
        ("internvl", {"image": {"min_patches": 13}}, "min_patches 13"),
        ("qwen2_vl", {"image": {"do_resize": False}}, "do_resize false"),
        ("qwen2_vl", {"image": {"max_pixels": "many"}}, 'max_pixels "many"'),
        ("qwen3_vl", {"image": {"size": 512}}, "size 512"),
        ("kimi_k25", _moonshot(fixed_output_tokens=64), "fixed_output_tokens 64"),
        ("llama4", {"image": {"size": {"height": 336, "width": 448}}}, "a square"),
        ("idefics3", {"image": {"size": {"height": 512, "width": 512}}}, "longest_edge"),
    ],
)
def test_what_we_cannot_count_is_refused_by_name(name, files, said):
    with pytest.raises(UnknownProcessor, match=said):
        ours(vision_folder(name, **files))


@pytest.mark.parametrize("content", [None, "{", "[]"])
def test_a_missing_or_damaged_file_does_not_stop_the_model_from_loading(content):
    path = vision_folder("gemma3") / "preprocessor_config.json"
    path.unlink() if content is None else path.write_text(content)
    with pytest.raises(UnknownProcessor, match=r"preprocessor_config\.json"):
        ours(path.parent)


ODD_VALUES = [None, True, -1, 0, 0.5, 10**30, float("nan"), "x", [], [[]], {}, {"a": []}]


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_no_value_in_a_file_or_an_override_raises_anything_else(name):
    folder, family = vision_folder(name, nested=True), FAMILIES[name]
    path = folder / "processor_config.json"
    saved = json.loads(path.read_text())
    for key in {**family.image, **family.processor}:
        for value in ODD_VALUES:
            with contextlib.suppress(SetupError):
                assert ours(folder, **{key: value}).expand(640, 480)
    for key in [*family.image, *saved]:
        for value in ODD_VALUES:
            image = {"image_processor": saved["image_processor"] | {key: value}}
            path.write_text(json.dumps(saved | image | {key: value}))
            with contextlib.suppress(UnknownProcessor):
                assert ours(folder).expand(640, 480)


@pytest.mark.parametrize(
    ("name", "overrides", "said"),
    [
        ("qwen2_vl", {"max_pixel": 9000}, "'max_pixel' is not a setting of Qwen2VLProcessor"),
        ("qwen2_vl", {"max_pixels": "9000"}, "max_pixels must be a whole number"),
        ("qwen2_vl", {"max_pixels": 0}, "max_pixels must be a whole number"),
        ("qwen2_vl", {"size": {"longest_edge": 9000, "height": 5}}, "size must be"),
        ("qwen2_vl", {"patch_size": 16}, "the model's own 14"),
        ("qwen2_vl", {"do_resize": False}, "do_resize must be true"),
        ("qwen2_vl", {"images_kwargs": 3}, "images_kwargs must be a JSON object"),
        ("glm4v", {"max_pixels": 9000}, "'max_pixels' is not a setting"),
        ("gemma3", {"do_pan_and_scan": 1}, "true or false"),
        ("gemma4", {"max_soft_tokens": 300}, "70 or 140 or 280 or 560 or 1120"),
        ("llama4", {"max_patches": 10**6}, "from 1 to 256"),
        ("idefics3", {"size": 512}, "size must be an object"),
        ("internvl", {"min_patches": 13}, "min_patches must be"),
    ],
)
def test_a_bad_override_names_the_flag_and_the_cause(name, overrides, said):
    with pytest.raises(SetupError, match=f"^--mm-processor-kwargs: .*{said}"):
        ours(vision_folder(name), **overrides)


def test_moonshots_spelling_takes_no_override_as_in_vllm():
    with pytest.raises(SetupError, match="'max_patches' is not a setting"):
        ours(vision_folder("kimi_k25", **MOONSHOT), max_patches=64)
