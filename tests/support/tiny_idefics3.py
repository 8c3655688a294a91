"""A random Idefics3 whose tiles have 24 pixels a side and 9 tokens, and engines that run it."""

import functools
import json
from dataclasses import replace

import torch

from render_serve import Renderer
from render_serve.engine_worker.core.engine import Engine
from render_serve.engine_worker.core.sizing import block_bytes
from render_serve.engine_worker.engine_options import EngineOptions
from render_serve.engine_worker.models.loader import load_model
from render_serve.engine_worker.models.pixels import load_cutter
from render_serve.kernels.select import select_kernels
from tests.support.checkpoints import tiny_config, write_weights
from tests.support.engines import request
from tests.support.pictures import user
from tests.support.vision_models import vision_folder

_TOWER = {
    "hidden_size": 40,
    "intermediate_size": 50,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 24,
    "patch_size": 4,
}


@functools.cache
def tiny_folder(family="idefics3"):
    sizes = {"size": {"longest_edge": 72}, "max_image_size": {"longest_edge": 24}}
    values = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.5, 0.2]}
    folder = vision_folder(family, image=sizes | values, processor={"image_seq_len": 9})
    config = json.loads((folder / "config.json").read_text())
    text = tiny_config(vocab_size=config["text_config"]["vocab_size"])
    config |= {"text_config": text, "vision_config": _TOWER, "scale_factor": 2, "pad_token_id": 0}
    return write_weights(folder, config)


@functools.cache
def renderer(folder, split=True):
    settings = None if split else {"do_image_splitting": False}
    return Renderer.from_pretrained(folder, encoder="tokenizers", mm_processor_kwargs=settings)


@functools.cache
def _model(folder, kernels, dtype):
    return load_model(folder, select_kernels(kernels, "cpu", dtype, threads=1))


def seeing_engine(
    folder=None, *, split=True, kernels="torch", dtype=torch.float32, blocks=256, **options
):
    folder = folder or tiny_folder()
    model, clock = _model(folder, kernels, dtype), options.pop("clock", lambda: 0.0)
    options = {"block_size": 4} | options
    size = blocks * block_bytes(model, options["block_size"])
    cutter = load_cutter(folder, model.config.vision, [renderer(folder, split).fingerprint], {})
    return Engine(model, EngineOptions(kv_cache_memory_bytes=size, **options), None, clock, cutter)


def asking(*parts, folder=None, split=True, **sampling):
    """A request for one message of texts and files."""
    rendered = renderer(folder or tiny_folder(), split).render({"messages": [user(*parts)]})
    one = request(rendered.token_ids, **{"ignore_eos": True, "logprobs": 0} | sampling)
    return replace(one, images=rendered.images)
