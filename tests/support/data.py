"""Real tokenizers and templates, from the hub or from a folder beside the checkout."""

import functools
import importlib
import os
import sys
from pathlib import Path

import pytest

from render_serve.render.loading.model_files import locate

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
GPT2 = "openai-community/gpt2"
XLM_R = "FacebookAI/xlm-roberta-base"

ROOT = Path(__file__).parents[2]
SHARED = Path(os.environ.get("RENDER_SERVE_TEST_DATA", ROOT.parent / "shared"))


@functools.cache
def model_folder(name, weights=False):
    """Downloads the model once. Tests must not write into the folder."""
    patterns = ["*config.json", "tokenizer*.json", "special_tokens_map.json", "chat_template.*"]
    return locate(name, None, [*patterns, "model*.safetensors*"] if weights else patterns)


def shared(path):
    """A file of other people's test data. Skips the test where it is absent."""
    if not (SHARED / path).exists():
        pytest.skip(f"third-party test data is absent: {path} (set RENDER_SERVE_TEST_DATA)")
    return SHARED / path


def peer_package(name, variable):
    """Skips the test where there is none. A folder that `variable` names must hold it."""
    if folder := os.environ.get(variable):
        if folder not in sys.path:
            sys.path.append(folder)
        return importlib.import_module(name)
    return pytest.importorskip(name, reason=f"{variable} is not set")
