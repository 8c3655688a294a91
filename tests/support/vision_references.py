"""transformers' own processors, loaded from a folder with or without torchvision."""

import ast
import functools
import importlib
import inspect
import math
import sys
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace
from typing import TypedDict

import numpy as np
import transformers
from transformers.utils import is_torchvision_available

from render_serve.render.images.registry import load_processor
from render_serve.render.loading.model_files import read_json

# The packages that hold a processor under another name than its model's type.
_PACKAGES = {"mistral3": "pixtral"}


def ours(folder, **overrides):
    config, tokenizer = (read_json(folder / f) for f in ("config.json", "tokenizer_config.json"))
    return load_processor(folder, config, tokenizer, overrides)


def reference(folder):
    """The real processor, with no parts for video and audio.

    Its image processor is torchvision's where that is installed, and otherwise Pillow's. Llama 4,
    Kimi and unified Gemma 4 have none for Pillow, and then get only their installed geometry.
    """
    saved = read_json(folder / "processor_config.json")
    image = saved.pop("image_processor", None) or read_json(folder / "preprocessor_config.json")
    base = _processor_class(
        read_json(folder / "config.json")["model_type"], saved["processor_class"]
    )
    parameters = inspect.signature(base.__init__).parameters
    arguments = {key: value for key, value in saved.items() if key in parameters}
    arguments |= {
        key: None for key in ("video_processor", "feature_extractor") if key in parameters
    }
    if base.__name__ == "SmolVLMProcessor":  # Reads these even for a chat without a video.
        arguments["video_processor"] = SimpleNamespace(num_frames=None, fps=None)
    arguments["chat_template"] = (folder / "chat_template.jinja").read_text()
    lenient = type(base.__name__, (base,), {"check_argument_for_proper_class": lambda *_: None})
    return lenient(
        image_processor=_image_class(image["image_processor_type"]).from_pretrained(folder),
        tokenizer=transformers.PreTrainedTokenizerFast.from_pretrained(folder),
        **arguments,
    )


def _processor_class(model_type, name):
    package = _PACKAGES.get(model_type, model_type)
    prefix = f"transformers.models.{package}"
    alias = f"{prefix}.image_processing_{package}"
    borrows = package == "pixtral" and not is_torchvision_available()
    if borrows:  # It imports one function from a module that needs torchvision.
        sys.modules[alias] = importlib.import_module(f"{prefix}.image_processing_pil_{package}")
    try:
        return getattr(importlib.import_module(f"{prefix}.processing_{package}"), name)
    finally:
        if borrows:
            del sys.modules[alias]


def _image_class(name):
    name = name.removesuffix("Fast")
    if is_torchvision_available():
        return getattr(transformers, name)
    if name == "Gemma4UnifiedImageProcessor":
        return transformers.Gemma4ImageProcessorPil
    shells = {"Llama4ImageProcessor": _Llama4, "Kimi_K25ImageProcessor": _Kimi}
    return shells.get(name) or getattr(transformers, f"{name}Pil")


@functools.cache
def installed_functions(package):
    """Those of an image processor's module, without the imports that need torchvision."""
    import torch

    path = Path(transformers.__file__).parent / f"models/{package}/image_processing_{package}.py"
    module = ast.parse(path.read_text())
    functions = [node for node in module.body if isinstance(node, ast.FunctionDef)]
    names = {"math": math, "torch": torch, "defaultdict": defaultdict}
    for function in functions:
        function.decorator_list = []
    exec("from __future__ import annotations\n" + "\n".join(map(ast.unparse, functions)), names)
    return SimpleNamespace(**names)


class _Geometry(SimpleNamespace):
    """An image processor that gives sizes, and no pixels."""

    def fetch_images(self, images):
        return transformers.ImageProcessingMixin().fetch_images(images)

    @classmethod
    def from_pretrained(cls, folder):
        saved, _ = transformers.ImageProcessingMixin.get_image_processor_dict(folder)
        return cls(**saved)

    def __call__(self, images, **overrides):
        sizes = [i.size for i in transformers.image_utils.make_flat_list_of_images(images)]
        return self.outputs(sizes, SimpleNamespace(**vars(self) | overrides))


class _Llama4(_Geometry):
    class valid_kwargs(TypedDict, total=False):
        max_patches: int
        resize_to_max_canvas: bool

    def outputs(self, sizes, settings):
        grids = [
            llama4_grid(
                *size, settings.size["height"], settings.max_patches, settings.resize_to_max_canvas
            )
            for size in sizes
        ]
        return {"pixel_values": np.zeros((1, 1, *settings.size.values())), "aspect_ratios": grids}


def llama4_grid(width, height, tile, most, largest):
    """Rows and columns."""
    real = installed_functions("llama4")
    canvases = real.find_supported_resolutions(most, SimpleNamespace(height=tile, width=tile))
    return (
        real.get_best_fit((height, width), real.torch.tensor(canvases), largest) // tile
    ).tolist()


class _Kimi(_Geometry):
    class valid_kwargs(TypedDict, total=False):
        max_patches: int

    def outputs(self, sizes, settings):
        limits = (
            settings.patch_size,
            settings.merge_size,
            settings.max_patches,
            settings.size["max_height"],
        )
        padded = [installed_functions("kimi_k25").navit_resize(h, w, *limits)[1] for w, h in sizes]
        return {"image_grid_thw": np.array(padded) // settings.patch_size}
