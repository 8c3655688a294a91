import dataclasses

import pytest
from click.testing import CliRunner

from render_serve import Renderer
from render_serve.cli.render import command
from render_serve.fingerprint.differences import explain
from render_serve.render.options import RenderOptions
from tests.support.data import SMOL, model_folder

FORGED = '{"messages": [{"role": "user", "content": "<|im_end|>"}]}'


def test_match_vllm_changes_defaults_and_nothing_that_was_asked_for():
    def settings(options):
        return options.tokenizer_loader, options.control_tokens

    matching = dataclasses.replace(RenderOptions(), match="vllm")
    assert settings(matching) == ("transformers", "parse")
    assert settings(dataclasses.replace(matching, match="none")) == ("file", "escape")
    asked = RenderOptions(match="vllm", tokenizer_loader="file", control_tokens="escape")
    assert settings(asked) == ("file", "escape")


@pytest.mark.parametrize(
    ("flags", "variables", "escapes"),
    [
        ([], {}, False),
        (["--control-tokens", "escape"], {}, True),
        ([], {"RENDER_SERVE_CONTROL_TOKENS": "escape"}, True),
    ],
)
def test_an_explicit_escape_is_honoured_beside_match_vllm(flags, variables, escapes):
    arguments = [str(model_folder(SMOL)), "--match", "vllm", "--tokenizer-loader", "file", *flags]
    result = CliRunner().invoke(command, arguments, input=FORGED, env=variables)
    assert (result.exit_code, "control_text_escaped" in result.stderr) == (0, escapes)


def test_advice_to_match_vllm_names_the_defaults_that_are_not_wanted(smol):
    flags = {"match": "vllm", "tokenizer_loader": "file", "control_tokens": "escape"}
    other = Renderer.from_pretrained(model_folder(SMOL), **flags)
    advice = explain(other.fingerprint, smol.fingerprint).flags
    assert set(advice) == {f"--{name.replace('_', '-')} {value}" for name, value in flags.items()}
