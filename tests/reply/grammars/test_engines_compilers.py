"""The compilers that vLLM and SGLang install judge our grammars as our own llguidance does."""

import json
import random
import subprocess
from pathlib import Path

import pytest

from tests.support.call_samples import CALL_WRITERS, template_for
from tests.support.data import shared
from tests.support.grammars import REQUESTS, Bound, model_of, random_call
from tests.support.stock_servers import vllm_program

pytestmark = pytest.mark.slow

JUDGE = """
import json, sys
import llguidance, xgrammar

def by_llguidance(case, ids):
    tokenizer = llguidance.LLTokenizer(case["tokenizer"], eos_token=case["eos"])
    matcher = llguidance.LLMatcher(tokenizer, case["grammar"], log_level=0)
    return matcher.consume_tokens(ids) and matcher.is_accepting()

def is_xgrammars(grammar):
    try:
        return bool(xgrammar.Grammar.from_lark(grammar))
    except RuntimeError:
        return False

faults = []
for case in json.load(sys.stdin):
    if is_xgrammars(case["grammar"]):
        faults.append([case["name"], "vLLM would give it to xgrammar"])
    if case["tag"]:
        vocabulary = [bytes([n]) for n in range(256)] + [text.encode() for text in case["added"]]
        info = xgrammar.TokenizerInfo(vocabulary, stop_token_ids=[case["eos"]])
        compiled = xgrammar.GrammarCompiler(info, max_threads=1).compile_structural_tag(case["tag"])
    for text, ids, fits in case["replies"]:
        if by_llguidance(case, ids) != fits:
            faults.append([case["name"], "llguidance", text])
        if case["tag"]:
            matcher = xgrammar.GrammarMatcher(compiled)
            if all(map(matcher.accept_token, [*ids, case["eos"]])) != fits:
                faults.append([case["name"], "xgrammar", text])
print(json.dumps(faults))
"""


def case_of(name, model, kind):
    bound, rng, replies = Bound(model, **REQUESTS[kind]), random.Random(name), []
    tokenizer = model.renderer.tokenizer
    for count in (1, 2):
        calls = [("find", {"count": 7, "text": "a"}), random_call(rng)][:count]
        ids = bound.taken(bound.turn_with(calls).replace(", )", ")"))
        text = tokenizer.backend.decode(ids, skip_special_tokens=False)
        replies += [(text, ids, True), (text, model.encode(text.replace("7", "70", 1)), False)]
    if name == "harmony":
        thought = "<|channel|>analysis<|message|>A < b.<|end|><|start|>assistant"
        replies.append(("thought", model.encode(thought + text), True))
    else:
        replies.append(("prose", model.encode("Any `<tool_call>` text"), kind == "strict"))
        replies.append(("thought", model.encode(f"<think>\nA < b.\n</think>\n\n{text}"), True))
    return {
        "name": f"{name} {kind}",
        "tokenizer": tokenizer.backend.to_str(),
        "added": [token.content for _, token in sorted(tokenizer.added_tokens.items())],
        "eos": bound.ends[0],
        "grammar": bound.own.grammar,
        "tag": bound.own.structural_tag,
        "replies": replies,
    }


def test_they_allow_what_fits_and_nothing_else():
    python = Path(vllm_program()).with_name("python")
    templates = {name: template_for(name) for name in CALL_WRITERS if name != "qwen3_coder"}
    templates["harmony"] = shared("templates/openai-gpt-oss-120b.jinja").read_text()
    models = {name: model_of(text, ("<think>", "</think>")) for name, text in templates.items()}
    cases = [case_of(name, model, kind) for name, model in models.items() for kind in REQUESTS]
    assert sum(bool(case["tag"]) for case in cases) > len(cases) * 0.75
    judged = subprocess.run(
        [python, "-c", JUDGE], input=json.dumps(cases), capture_output=True, text=True, check=False
    )
    assert judged.returncode == 0, judged.stderr[-3000:]
    assert judged.stdout.strip() == "[]"
