"""Each family's expansion against transformers' own."""

import importlib
import math
from types import SimpleNamespace

import pytest
from PIL import Image

from tests.support.vision_models import FAMILIES, edges, longest, sizes, square, vision_folder
from tests.support.vision_references import installed_functions, llama4_grid, ours, reference

pytestmark = pytest.mark.filterwarnings("ignore:Passing `min_pixels`")


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except (ValueError, RuntimeError, IndexError):
        return "refused"


def assert_same_ids(folder, overrides, tried):
    mine, real = ours(folder, **overrides), reference(folder)

    def expected(size):
        # Rows of 1 or 3 pixels would be taken for channels.
        options = {"input_data_format": "channels_first"} | overrides
        batch = real(images=[Image.new("RGB", size)], text=[f"a\n{mine.placeholder}\nb"], **options)
        return [int(token) for token in batch["input_ids"][0]]

    def actual(size):
        return real.tokenizer(f"a\n{mine.expand(*size)}\nb")["input_ids"]

    outcomes = {size: outcome(expected, size) for size in tried}
    assert [size for size in tried if outcome(actual, size) != outcomes[size]] == []
    assert sum(ids != "refused" for ids in outcomes.values()) > len(tried) / 2


PAN = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20}
TILES = {"size": longest(128), "max_image_size": longest(32)}
SMALL_CLIP = {"size": {"shortest_edge": 42}, "crop_size": square(42)}
UNCROPPED = {"size": square(56), "do_center_crop": None}
# The family, what its files add, and the overrides. All are small, since transformers makes pixels.
CASES = [
    ("qwen2_vl", {"image": {"max_pixels": 20000}}, {}),
    ("qwen2_vl", {"image": {"max_pixels": 20000, "size": edges(784, 9000)}}, {}),
    ("qwen2_vl", {"image": {"min_pixels": None, "max_pixels": None}}, {}),
    ("qwen2_5_vl", {"tokenizer": {"min_pixels": 7000, "max_pixels": 9000}}, {}),
    ("qwen2_5_vl", {}, {"size": edges(784, 9000)}),
    ("qwen2_5_vl", {"tokenizer": {"image_token": "<picture>"}}, {"max_pixels": 9000}),
    ("qwen3_vl", {"image": {"size": edges(4096, 30000)}, "nested": True}, {}),
    ("qwen3_vl", {}, {"min_pixels": 2000, "max_pixels": 16000}),
    ("glm4v", {"image": {"size": edges(12544, 50000)}}, {}),
    ("glm46v", {"image": {"temporal_patch_size": 1}}, {"size": edges(3000, 20000)}),
    ("kimi_k25", {"image": {"size": {"max_height": 12, "max_width": 12}}}, {"max_patches": 60}),
    ("gemma3", {"image": {"size": square(8), "do_pan_and_scan": True}}, {}),
    ("gemma3", {"image": {"size": square(8)}, "processor": {"image_seq_length": 4}}, PAN),
    (
        "gemma3",
        {"image": {"size": square(8)}, "tokenizer": PAN},
        {"pan_and_scan_max_num_crops": 7, "pan_and_scan_min_ratio_to_activate": 2.0},
    ),
    ("gemma4", {"image": {"patch_size": 2}}, {}),
    ("gemma4_unified", {"image": {"patch_size": 2}, "nested": True}, {"max_soft_tokens": 70}),
    ("llama4", {"image": {"size": square(56)}}, {}),
    ("llama4", {"image": {"size": square(56)}}, {"max_patches": 6, "resize_to_max_canvas": True}),
    ("llama4", {"image": {"size": square(56)}, "processor": {"pixel_shuffle_ratio": 0.25}}, {}),
    ("mistral3", {"image": {"size": longest(200)}}, {}),
    ("mistral3", {"processor": {"patch_size": 16, "spatial_merge_size": 1}}, {"size": longest(99)}),
    ("idefics3", {"image": TILES}, {}),
    ("idefics3", {"image": TILES, "nested": True}, {"size": longest(75)}),
    ("idefics3", {"image": TILES, "processor": {"image_seq_len": 3}}, {"size": longest(250)}),
    ("smolvlm", {"image": TILES}, {"do_image_splitting": False}),
    ("smolvlm", {"image": TILES}, {"size": longest(32)}),
    ("internvl", {"image": {"size": square(32)}, "processor": {"image_seq_length": 4}}, {}),
    ("internvl", {"image": {"size": square(32)}}, {"min_patches": 2, "max_patches": 6}),
    ("internvl", {"image": {"size": square(32)}}, {"crop_to_patches": False}),
    ("llava", {"image": SMALL_CLIP}, {}),
    ("llava", {"image": SMALL_CLIP, "processor": {"vision_feature_select_strategy": "full"}}, {}),
    ("llava", {"image": UNCROPPED | {"image_processor_type": "SiglipImageProcessor"}}, {}),
]


@pytest.mark.parametrize("case", range(len(CASES)), ids=[case[0] for case in CASES])
def test_ids_equal_those_of_the_whole_processor(case):
    name, files, overrides = CASES[case]
    assert_same_ids(vision_folder(name, **files), overrides, sizes(case, 12, 300))


@pytest.mark.slow
@pytest.mark.parametrize("case", range(len(CASES)), ids=[case[0] for case in CASES])
def test_ids_are_equal_over_many_sizes(case):
    name, files, overrides = CASES[case]
    assert_same_ids(vision_folder(name, **files), overrides, sizes(100 + case, 200, 700))


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_ids_are_equal_with_published_settings(name):
    screens = [(1920, 1080), (1170, 2532), (5120, 2880)]
    assert_same_ids(vision_folder(name), {}, [*screens, *sizes(name, 20, 3000)])


@pytest.mark.parametrize("name", FAMILIES)
def test_what_save_pretrained_writes_gives_the_same_settings(name, tmp_path):
    folder = vision_folder(name)
    real = reference(folder)
    if not hasattr(real.image_processor, "to_dict") or name == "gemma4_unified":
        pytest.skip("its image processor needs torchvision")
    for part in ("video_processor", "feature_extractor"):
        vars(real).pop(part, None)
    real.to_json_file(tmp_path / "processor_config.json")
    real.tokenizer.save_pretrained(tmp_path)
    before, after = ours(folder), ours(tmp_path)
    assert (after.settings, after.expand(640, 480)) == (before.settings, before.expand(640, 480))


def qwen_cells(width, height):
    sides = installed_functions("qwen2_vl").smart_resize(height, width, 28, 3136, 12845056)
    return math.prod(sides) // 28**2


def glm_cells(width, height):
    sides = installed_functions("glm4v").smart_resize(2, height, width, 2, 28, 12544, 9633792)
    return math.prod(sides) // 28**2


def kimi_cells(width, height):
    _, sides = installed_functions("kimi_k25").navit_resize(height, width, 14, 2, 16384, 512)
    return math.prod(sides) // 28**2


def gemma4_cells(width, height):
    resize = installed_functions("gemma4").get_aspect_ratio_preserving_size
    return math.prod(resize(height, width, 16, 280 * 9, 3)) // 48**2


def llama4_patches(width, height):
    tiles = math.prod(llama4_grid(width, height, 336, 16, False))
    return 144 * (tiles + (tiles > 1))


def pixtral_cells(width, height):
    real = importlib.import_module("transformers.models.pixtral.image_processing_pil_pixtral")
    image = SimpleNamespace(shape=(3, height, width))
    sides = real.get_resize_output_image_size(image, 1540, 28, "channels_first")
    return math.prod(sides) // 28**2 or "refused"


def idefics3_embeds(width, height):
    from transformers import Idefics3ImageProcessorPil

    real = Idefics3ImageProcessorPil(**FAMILIES["idefics3"].image)
    return 64 * real.get_number_of_image_patches(height, width)[0]


def internvl_embeds(width, height):
    canvas = installed_functions("got_ocr2").get_optimal_tiled_canvas
    tiles = math.prod(canvas((height, width), (448, 448), 1, 12))
    return 256 * (tiles + (tiles > 1))


GEOMETRY = {
    "qwen2_vl": qwen_cells,
    "glm4v": glm_cells,
    "kimi_k25": kimi_cells,
    "gemma4": gemma4_cells,
    "llama4": llama4_patches,
    "mistral3": pixtral_cells,
    "idefics3": idefics3_embeds,
    "internvl": internvl_embeds,
}


@pytest.mark.parametrize("count", [60, pytest.param(20_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", GEOMETRY)
def test_counts_equal_transformers_arithmetic_at_sizes_too_large_for_pixels(name, count):
    mine = ours(vision_folder(name))

    def embeds(*size):
        return mine.expand(*size).count(mine.embed)

    tried = [*sizes(name, count, 9000), *sizes(name, count, 2**31)]
    tried += [(3 * 2**24 + 1, 2**24), (2**26 + 1, 3 * 2**24)]  # Scales tie only in float32.
    assert [s for s in tried if outcome(embeds, *s) != outcome(GEOMETRY[name], *s)] == []


@pytest.mark.parametrize("name", FAMILIES)
def test_any_size_has_a_bounded_expansion_or_a_reason(name):
    mine = ours(vision_folder(name))
    for size in [(2**31, 2**31), (2**31, 1), (1, 2**31), (2**31, 2**24), (1, 1)]:
        text = outcome(mine.expand, *size)
        if text == "refused":
            with pytest.raises(ValueError, match=r"^(has one side over 200|is too narrow)"):
                mine.expand(*size)
        else:
            assert 0 < text.count(mine.embed) <= 16384


def test_an_override_cannot_make_an_expansion_of_any_length():
    mine = ours(vision_folder("qwen2_vl"), max_pixels=2**62)
    with pytest.raises(ValueError, match="one image may take 1048576"):
        mine.expand(2**30, 2**30)
