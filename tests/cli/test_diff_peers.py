"""`diff` against the real vLLM servers finds their known departures by its general probes."""

import re

import pytest

from tests.support.data import GRANITE, SMOL, model_folder
from tests.support.processes import run
from tests.support.stock_servers import vllm_render_server

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def diff(model, url, *flags):
    result = run("diff", model_folder(model), url, *flags)
    print(result.stdout, result.stderr)
    return result.returncode, result.stdout


def differing(output):
    return set(re.findall(r"^(\w+): \d+ of \d+ differ", output, re.MULTILINE))


def test_the_python_server_splits_smollm2s_digits_another_way():
    with vllm_render_server("vllm", model_folder(SMOL)) as url:
        code, output = diff(SMOL, url)
        assert diff(SMOL, url, "--match", "vllm")[0] == 0
    assert code == 1
    assert "(vllm, no fingerprint)" in output
    assert re.search(r"In 'digits', token 1, .*\n.*\[1116, 35, .*\n.*\[198, 198, 35, ", output)
    assert output.endswith("With --match vllm on A, none do.\n")


def test_the_python_server_equals_the_match_profile_on_granite():
    with vllm_render_server("vllm", model_folder(GRANITE)) as url:
        code, output = diff(GRANITE, url)
        assert diff(GRANITE, url, "--match", "vllm")[0] == 0
    assert code == 1
    assert "control_text" in differing(output)
    assert not {"text", "completion"} & differing(output)


@pytest.mark.parametrize("model", [SMOL, GRANITE])
def test_the_rust_server_follows_the_tokenizer_file_and_differs_only_by_habit(model):
    with vllm_render_server("vllm-rs", model_folder(model)) as url:
        code, output = diff(model, url)
    assert code == 1
    assert "(vllm-rs, no fingerprint)" in output
    assert differing(output) == {"tools", "tool_history", "control_text"}
    assert "\nThe engine is compatible." in output
    assert "\nA router would send it token IDs.\n" in output
