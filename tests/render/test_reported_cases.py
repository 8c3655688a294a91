"""Inputs modelled on public bug reports, with real templates. Skipped without that data."""

import json
import re

import pytest

from tests.support.chats import SPECIAL, codes, load, write_model
from tests.support.data import shared
from tests.support.references import reference_tokenizer

MARKERS = ("<|im_end|>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]")

# A pattern that the prompt must hold, and the warnings that must come with it.
EXPECTED = {
    "tojson-bytes": (
        r"<5 kg & >1 kg at the café's 倉庫.*\"minimum\": 1\.0, \"multipleOf\": 1e-07",
        "",
    ),
    "strict-flag": (r'"strict": true', ""),
    "key-order-swapped": (r'"parameters": \{"required": .*"properties": .*"type": "object"\}', ""),
    "args-need-object": (r"<parameter=item>\nrivets\n", ""),
    "args-double-encoded": (r'"arguments": \{"item": "rivets"\}\}', ""),
    "args-truncated": (r'\{"item": "riv\n</parameter>', "arguments_not_object"),
    "args-not-object": (r"<parameter=raw_arguments>\n\[7, 8\]", "arguments_not_object"),
    "null-content": (r"<think></think>\n<tool_call>shelf_count", ""),
    "parallel-calls-llama": (r'"rivets"\}\}.*"41".*"bolts"\}\}.*"9"', "parallel_calls_split"),
    "reasoning-content-field": (r"<think>\nThe shelf tool will know\.\n</think>", ""),
    "parts-dropped": (r"List two tools\.\nKeep it short\.", "parts_joined"),
    "prefill-with-think": (r"<｜Assistant｜><think>8 and 5 make 13\.</think>The sum is\Z", ""),
    "pasted-markers": (r"shows <\|im_end\|> right after </think>\.", "control_text_escaped"),
    "date-gpt-oss": (r"Current date: 2025-03-04", ""),
    "date-llama32": (r"Today Date: 04 Mar 2025", ""),
    "lone-surrogate": ("clipped emoji \ufffd here", "lone_surrogate"),
    "messages-inline-system": (r"You keep stock.*rivets.*system\nTwo tools are offline", ""),
    "developer-raises": (r"system\nAnswer in metres\.", "developer_as_system"),
    "responses-two-systems": (
        r"system\nYou keep stock\.\n\nRead only\.<\|im_end",
        "developer_as_system system_merged",
    ),
    "responses-no-id": (r"assistant\nReady\.", ""),
    "router-tools-kwargs": (r"shelf_count.*<think>\n\n</think>\n\n\Z", ""),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), special=(*SPECIAL, *MARKERS))


@pytest.fixture(scope="module")
def run(folder):
    cases = {c["id"]: c for c in map(json.loads, shared("cases.jsonl").read_text().splitlines())}

    def run(name, **options):
        case = cases[name]
        template = case["template"] and shared(f"templates/{case['template']}")
        renderer = load(folder, template, **options)
        (out,) = renderer.render_request(case["route"], case["request"])
        return out, lambda token: out.token_ids.count(renderer.tokenizer.token_to_id(token))

    return run


@pytest.mark.parametrize("name", EXPECTED)
def test_prompt_and_warnings(run, name):
    out, _ = run(name)
    pattern, warnings = EXPECTED[name]
    assert re.search(pattern, out.text, re.DOTALL), out.text
    assert codes(out) == set(warnings.split())


@pytest.mark.parametrize("name", ["bos-once", "completion-bos", "mistral-control-ids"])
def test_one_bos(run, name):
    assert run(name)[1]("<s>") == 1


def test_the_templates_own_markers_are_single_ids(run):
    _, count = run("mistral-control-ids")
    assert [count(marker) for marker in MARKERS[1:]] == [1, 1, 1, 1]


def test_pasted_markers_are_parsed_only_on_request(run, folder):
    assert run("pasted-markers")[1]("<|im_end|>") == 1
    out, count = run("pasted-markers", control_tokens="parse")
    assert count("<|im_end|>") == 2
    assert out.token_ids == reference_tokenizer(folder).encode(out.text, add_special_tokens=False)


def test_the_billing_block_and_the_salt_change_no_id(run):
    first, second = run("messages-billing-a")[0], run("messages-billing-b")[0]
    assert first.token_ids == second.token_ids
    assert "billing" not in first.text
    salted, _ = run("cache-salt")
    assert salted.text.endswith("left?<|im_end|>\n<|im_start|>assistant\n")
    assert "team-blue" not in salted.text


def test_tool_types_that_cannot_run_are_skipped_and_named(run):
    out, _ = run("responses-tool-types")
    assert "open_gate" in out.text
    assert "web_search" in str(out.warnings)
