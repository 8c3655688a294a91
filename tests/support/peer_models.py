"""Models in transformers, and our logits beside theirs."""

import json

import torch
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM

from render_serve.engine_worker.models.loader import load_model
from render_serve.kernels.select import select_kernels
from tests.support.forward import prompt_logits

PROMPT = torch.randint(256, (45,), generator=torch.Generator().manual_seed(0)).tolist()


def real_prompt(folder):
    text = (
        "A lighthouse keeper counts the ships that pass each night. On Monday she sees 3, on "
        "Tuesday 5 and on Wednesday 7.\n\ndef total(ships):\n    return sum(ships)\n"
    )
    return Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids


def their_model(config):
    torch.manual_seed(0)
    settings = AutoConfig.for_model(**json.loads(json.dumps(config)))
    model = AutoModelForCausalLM.from_config(settings, attn_implementation="eager").eval()
    # Fresh models have zero biases and unit norms, which would hide a tensor that we misread.
    for name, parameter in model.named_parameters():
        parameter.data.normal_(1 if "norm" in name else 0, 0.15)
    return model


@torch.inference_mode()
def their_logits(model, prompt=PROMPT):
    return model(torch.tensor([prompt])).logits[0].float()


def our_logits(folder, backend="auto", dtype=torch.float32, prompt=PROMPT, **flags):
    model = load_model(folder, select_kernels(backend, "cpu", dtype), **flags)
    return prompt_logits(model, [prompt], chunks=(20, 1, 1, 12))[0]


def check(folder, expected, **flags):
    for backend in ("torch", "auto"):
        ours = our_logits(folder, backend, **flags)
        torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)
