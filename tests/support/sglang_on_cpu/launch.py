"""SGLang's own server on a CPU. It takes the flags of `sglang serve`.

Run it in an environment made from `requirements.txt`. SGLang's model code does the forward pass,
with its own torch fallbacks. Its child processes import this file too.
"""

import importlib.abc
import importlib.machinery
import os
import sys
import types

# All that is replaced: an audio reader, and the compiled kernels. Only seeded sampling needs one.
# torchvision's are built for CUDA's torch, and its image transforms use none.
ABSENT = (
    "sgl_kernel",
    "soundfile",
    "torchvision._meta_registrations",
    "sglang.srt.multimodal.exact_gpu_image_preprocess",
)
# Its processor for Qwen-VL imports Qwen3.5's model, which names these kernels. None can be called.
NAMED = (
    "sigmoid_mul",
    "qk_gemma_rmsnorm",
    "qk_gemma_rmsnorm_with_gate",
    "qkvzba_split_reshape_cat_contiguous",
)
FLAGS = "--host 127.0.0.1 --device cpu --attention-backend torch_native --dtype float32"


class Nothing(type):
    """Can be imported, subclassed or named in an annotation, and fails if it is called."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Nothing(f"{cls.__name__}.{name}", (), {})

    def __call__(cls, *args, **kwargs):
        raise NotImplementedError(f"{cls.__name__} is not installed")


class Empty(types.ModuleType):
    def __getattr__(self, name):
        return getattr(Nothing(self.__name__, (), {}), name)


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if name.startswith(ABSENT):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return Empty(spec.name)

    def exec_module(self, module):
        pass


def prepare():
    os.environ.update(SGLANG_USE_CPU_ENGINE="1", CUDA_VISIBLE_DEVICES="", TORCHDYNAMO_DISABLE="1")
    sys.meta_path.insert(0, Finder())
    import torch

    for name in NAMED:
        torch.library.define(f"sgl_kernel::fused_{name}_cpu", "() -> ()")
    # Its LoRA layers ask for pinned memory, which takes a GPU.
    for name in ("tensor", "zeros", "empty"):
        setattr(torch, name, unpinned(getattr(torch, name)))
    torch.Tensor.pin_memory = lambda tensor: tensor


def unpinned(make):
    return lambda *args, pin_memory=False, **kwargs: make(*args, **kwargs)


async def use_files(folder: str):
    """Makes /tokenize use another folder's tokenizer and template, as a slow restart would."""
    from sglang.srt.entrypoints import http_server as server
    from sglang.srt.hf_transformers.tokenizer import get_tokenizer
    from sglang.srt.parser.template_manager import TemplateManager

    manager, templates = server.get_global_state().tokenizer_manager, TemplateManager()
    manager.tokenizer = get_tokenizer(folder)
    manager.model_config.vocab_size = len(manager.tokenizer)  # /detokenize refuses higher IDs.
    templates.initialize_templates(manager, manager.model_path)
    server.app.state.openai_serving_tokenize = server.OpenAIServingTokenize(manager, templates)


prepare()
if __name__ == "__main__":
    from sglang.launch_server import run_server
    from sglang.srt.server_args import prepare_server_args

    args = prepare_server_args([*FLAGS.split(), *sys.argv[1:]])
    args.resolve_once()
    from sglang.srt.entrypoints.http_server import app

    app.post("/test/use_files")(use_files)
    run_server(args)
