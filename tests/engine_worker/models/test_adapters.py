"""Adapters that PEFT writes, against the models that it merges them into."""

import copy
import gc
import json
import os
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from render_serve.engine_worker.core.loading import load_engine
from render_serve.engine_worker.engine_options import EngineOptions, LoraModule
from render_serve.engine_worker.models.loader import load_config, load_model, random_model
from render_serve.engine_worker.models.matrices import quantize
from render_serve.engine_worker.models.peft import read_adapters
from render_serve.kernels.reference import TorchKernels
from render_serve.protocol.errors import SetupError
from tests.support import tiny_idefics3
from tests.support.adapters import write_adapter
from tests.support.checkpoints import tiny_config, write_checkpoint
from tests.support.data import GRANITE, SMOL, model_folder
from tests.support.engines import request, run, tiny_engine
from tests.support.peer_models import PROMPT, real_prompt, their_logits, their_model

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
MLP = ["gate_proj", "up_proj", "down_proj"]
OUTPUT = "base_model.model.model.layers.0.self_attn.o_proj"
A, B = f"{OUTPUT}.lora_A.weight", f"{OUTPUT}.lora_B.weight"


def train(base, folder, safe=True, **settings):
    """Saves a random adapter of `base`, and returns its folder."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    model = get_peft_model(base, LoraConfig(**settings))
    for name, parameter in model.named_parameters():
        if "lora_B" in name and "vision_model" not in name:
            parameter.data.normal_(0, 0.1)
    model.save_pretrained(folder, safe_serialization=safe, save_embedding_layers=False)
    model.unload()
    return folder


def two_adapters(base, folder, targets):
    patchy = {
        "r": 3,
        "lora_alpha": 5,
        "use_rslora": True,
        "target_modules": targets[1::2],
        "layers_to_transform": [1, 2, 17],
        "rank_pattern": {r"layers\.1\..*k_proj": 5, "k_proj": 7},
        "alpha_pattern": {"o_proj": 11},
    }
    return {
        "wide": train(base, folder / "wide", r=16, lora_alpha=8, target_modules=targets),
        "patchy": train(base, folder / "patchy", safe=False, **patchy),
    }


def engine_with(folder, adapters, kernels, **flags):
    modules = tuple(LoraModule(name, str(path)) for name, path in adapters.items())
    sizes = {"kv_cache_memory_bytes": 64 << 20, "max_num_batched_tokens": 64}
    options = EngineOptions(
        device="cpu", dtype="float32", kernels=kernels, lora_modules=modules, **sizes, **flags
    )
    return load_engine(folder, options, 128)


def check(folder, load_base, adapters, prompt=PROMPT, tolerance=1e-4, tokens=6, **flags):
    """The base and the adapters share a batch. Only one model is in memory at a time."""
    from peft import PeftModel

    names, settings = [None, *adapters], {"max_tokens": tokens, "ignore_eos": True, "logprobs": 0}
    requests = [request(prompt, adapter=name, **settings) for name in names]

    def generate(kernels):
        gc.collect()
        return run(engine_with(folder, adapters, kernels, **flags), *requests)

    def merged(name):
        gc.collect()
        base = load_base()
        return PeftModel.from_pretrained(base, adapters[name]).merge_and_unload() if name else base

    plain, fast = generate("torch"), generate("auto")
    assert len({tuple(result.tokens) for result in plain}) == len(names)
    for name, *results in zip(names, plain, fast, strict=True):
        logits = their_logits(merged(name), prompt + results[0].tokens[:-1])[-tokens:]
        best = logits.log_softmax(1).max(1)
        for result in results:
            assert result.tokens == best.indices.tolist()
            ours = torch.tensor([position.chosen.logprob for position in result.logprobs])
            torch.testing.assert_close(ours, best.values, atol=tolerance, rtol=0)


@pytest.mark.parametrize("quantization", [None, pytest.param("fp8", marks=pytest.mark.slow)])
def test_two_adapters_and_the_base_in_one_batch(quantization, tmp_path):
    base = their_model(tiny_config("qwen2"))
    base.save_pretrained(tmp_path)
    for name, parameter in base.named_parameters():
        if quantization and name.endswith("_proj.weight"):
            parameter.data.copy_(quantize(name, parameter.data).expand())
    adapters = two_adapters(base, tmp_path, ATTENTION + MLP)
    check(tmp_path, partial(copy.deepcopy, base), adapters, quantization=quantization)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("name", "targets"), [(SMOL, ATTENTION + MLP), (GRANITE, ATTENTION)])
def test_real_weights(name, targets, tmp_path):
    folder = model_folder(name, weights=True)
    load = partial(AutoModelForCausalLM.from_pretrained, folder, dtype=torch.float32)
    adapters = two_adapters(load(), tmp_path, targets)
    check(folder, load, adapters, real_prompt(folder), tolerance=2e-3, tokens=24)


@pytest.mark.slow
def test_a_vision_models_decoder(tmp_path):
    """The targets also name the tower's layers, whose factors no text would have trained."""
    folder = tiny_idefics3.tiny_folder()
    load = partial(AutoModelForImageTextToText.from_pretrained, folder, dtype=torch.float32)
    train(load(), tmp_path, target_modules=["q_proj", "v_proj", "down_proj"], lora_alpha=32)
    check(folder, load, {"a": tmp_path})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"lora_bias": True}, "lora_bias"),
        ({"bias": "all"}, "bias is all"),
        ({"alora_invocation_tokens": [3], "task_type": "CAUSAL_LM"}, "activated LoRA"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights pissa"),
        ({"init_lora_weights": "olora"}, "init_lora_weights olora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
        ({"target_modules": ["lm_head"]}, "adapts lm_head"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "target_parameters"),
        ({"target_modules": ["up_proj", "gate_proj"]}, "experts"),
    ],
)
def test_what_peft_writes_and_we_cannot_compute_is_refused(settings, named, tmp_path):
    from peft import LoraConfig, get_peft_model

    base = their_model(tiny_config("qwen3_moe", attention_bias=True))
    base.config.save_pretrained(tmp_path)
    model = get_peft_model(base, LoraConfig(**{"target_modules": ["q_proj"]} | settings))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.fill_(1)
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    with pytest.raises(SetupError, match=named):
        engine_with(tmp_path, {"a": tmp_path}, "torch")


@pytest.fixture
def folder(tmp_path):
    """An adapter beside a model's config.json, with no base weights that could be read first."""
    (tmp_path / "config.json").write_text(json.dumps(tiny_config()))
    return write_adapter(tmp_path / "adapter", tmp_path, seed=0)


def refused(folder, named):
    kernels = TorchKernels(torch.device("cpu"), torch.float32)
    with pytest.raises(SetupError, match=f"--lora-modules mine: .*{named}"):
        load_model(folder.parent, kernels, lora_modules=[LoraModule("mine", str(folder))])


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"peft_type": "IA3"}, "not IA3"),
        ({"use_dora": True}, "DoRA"),
        ({"init_lora_weights": "pissa_niter_4"}, "alters the base"),
        ({"init_lora_weights": ["pissa"]}, "init_lora_weights"),
        ({"use_magic": True}, "the setting use_magic"),
        ({"r": 4}, r"shape \(8, 64\), but this model and the rank 4 imply \(4, 64\)"),
        ({"r": 257}, "from 1 to 256, not 257"),
        ({"r": "8"}, "from 1 to 256"),
        ({"lora_alpha": float("nan")}, "lora_alpha"),
        ({"rank_pattern": {"(": 8}}, "malformed"),
        ({"alpha_pattern": ["o_proj"]}, "malformed"),
        ({"target_modules": ["q_proj"]}, "does not target"),
        ({"target_modules": "o_proj"}, "does not target"),
        ({"exclude_modules": r".*\.1\..*"}, r"layers\.1\.self_attn\.o_proj, which"),
        ({"layers_to_transform": 0}, r"layers\.1\.self_attn\.o_proj, which"),
    ],
)
def test_refused_settings(settings, named, folder):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    refused(folder, named)


def elsewhere(module):
    name = f"base_model.model.{module}"
    return {f"{name}.lora_A.weight": torch.ones(8, 64), f"{name}.lora_B.weight": torch.ones(64, 8)}


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({B: None}, "only the lora_A"),
        ({B: torch.ones(65, 8)}, r"lora_B of .* has the shape \(65, 8\)"),
        ({A: torch.full((8, 64), torch.nan)}, "NaN"),
        ({A: torch.ones((8, 64), dtype=torch.int8)}, "int8"),
        ({"base_model.model.lm_head.weight": torch.ones(3)}, "lm_head.weight, which is not"),
        (elsewhere("model.layers.2.self_attn.o_proj"), "in the 2 layers"),
        (elsewhere("model.layers.0.mlp.experts.0.up_proj"), r"adapts .*experts\.0"),
        (elsewhere("model.vision_model.encoder.layers.0.self_attn.q_proj"), "adapts .*vision"),
    ],
)
def test_refused_tensors(changes, named, folder):
    path = folder / "adapter_model.safetensors"
    tensors = load_file(path) | changes
    save_file({name: x.clone() for name, x in tensors.items() if x is not None}, path)
    refused(folder, named)


def test_broken_and_missing_files(folder):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(folder / "made"),)

    safe, pickled = folder / "adapter_model.safetensors", folder / "adapter_model.bin"
    safe.write_bytes(safe.read_bytes()[:-100])
    refused(folder, "cannot read the weights")
    save_file({}, safe)
    refused(folder, "no tensors")
    safe.unlink()
    refused(folder, "has neither")
    for content in ({A: MakesAFolder()}, [torch.ones(1)]):
        torch.save(content, pickled)
        refused(folder, "more than named tensors")
    assert not (folder / "made").exists()
    for content in (pickled.read_bytes()[:-100], b"", b"version https://git-lfs"):
        pickled.write_bytes(content)
        refused(folder, "is damaged")
    (folder / "adapter_config.json").unlink()
    refused(folder, "no adapter_config.json")
    refused(folder.with_name("gone"), "no folder")


@pytest.mark.parametrize(
    ("names", "named"),
    [
        (["a", "b", "a"], "names a twice"),
        *(([name], "printable") for name in ("a b", "a,b", "a\x1b", "a" * 257)),
        (list(map(str, range(65))), "the most is 64"),
    ],
)
def test_refused_names(names, named, folder):
    modules = [LoraModule(name, str(folder)) for name in names]
    with pytest.raises(SetupError, match=named):
        read_adapters(modules, load_config(folder.parent))


def test_only_the_layers_that_an_adapter_touches_change(folder):
    calls = []

    class Noting(TorchKernels):
        def add_lora(self, *args):
            calls.append("add_lora")
            return super().add_lora(*args)

        def gated_linear(self, *args):
            calls.append("gated_linear")
            return super().gated_linear(*args)

    kernels, modules = Noting(torch.device("cpu"), torch.float32), [LoraModule("a", str(folder))]
    engine = tiny_engine(
        model=load_model(write_checkpoint(folder.parent), kernels, lora_modules=modules)
    )
    calls.clear()
    run(engine, request([1], max_tokens=1, adapter="a"))
    assert calls == ["add_lora", "gated_linear"] * 2


def test_random_adapters_leave_the_base_as_it_is():
    def tokens(name, adapters):
        kernels = TorchKernels(torch.device("cpu"), torch.float32)
        engine = tiny_engine(model=random_model(tiny_config(), kernels, adapters=adapters))
        return tuple(run(engine, request(PROMPT, adapter=name))[0].tokens)

    base, *adapted = (tokens(name, {"a": 4, "b": 4}) for name in (None, "a", "b"))
    assert base == tokens(None, None)
    assert len({base, *adapted}) == 3
