"""The vectors in docs/fingerprint.md hold for our code, and for its text followed by hand."""

import hashlib
import json
import re

from tokenizers import Tokenizer

from render_serve.fingerprint.facts import (
    encoding_facts,
    identify_template,
    template_tokens,
    vocabulary_facts,
)
from render_serve.fingerprint.manifest import Manifest, hash_value
from render_serve.pipeline.probes import FIXED_PROBES, PROBE_DATE
from tests.support.data import ROOT
from tests.support.toy_model import toy_renderer

PAGE = (ROOT / "docs" / "fingerprint.md").read_text("utf-8")
VALUE, TEMPLATE, TOKENIZER, MANIFEST = map(json.loads, re.findall(r"(?s)```json\n(.*?)```", PAGE))


def sha256(text):
    return hashlib.sha256(text.encode()).hexdigest()


def test_our_code_gives_the_vectors():
    assert hash_value(VALUE["value"]) == VALUE["hash"]
    assert list(map(list, template_tokens(TEMPLATE["source"]))) == TEMPLATE["tokens"]
    backend = Tokenizer.from_str(json.dumps(TOKENIZER))
    parts = {
        "vocabulary": vocabulary_facts(backend),
        "encoding": encoding_facts(backend).facts,
        "templates": {"default": identify_template(TEMPLATE["source"]).hash},
    }
    assert Manifest(parts).to_json() == {**MANIFEST, "info": {}}


def test_the_rules_as_written_give_the_vectors():
    assert sha256(r'{"a":"é\n\u001f\"/😀","b":[1,true,null]}') == VALUE["hash"]
    tokens = sha256('[[0,"a"],[1,"b"],[2,"ab"],[3,"<s>"]]')
    added = sha256('[[3,"<s>",["rstrip","special"]]]')
    merges = sha256('[["a","b"]]')
    template = sha256(json.dumps(TEMPLATE["tokens"], separators=(",", ":")))
    vocabulary = sha256(f'{{"size":"4","tokens":"{tokens}"}}')
    templates = sha256(f'{{"default":"{template}"}}')
    encoding = sha256(
        f'{{"added_tokens":"{added}","merges":"{merges}",'
        r'"model":"{\"size\":3,\"type\":\"BPE\"}","normalizer":"[{\"type\":\"NFC\"}]",'
        r'"post_processor":"[3,\"$\",3]","pre_tokenizer":'
        r'"[{\"type\":\"ByteLevel\",\"use_regex\":true}]"}'
    )
    parts = f'{{"encoding":"{encoding}","templates":"{templates}","vocabulary":"{vocabulary}"}}'
    assert sha256(f'{{"complete":true,"parts":{parts},"version":1}}') == MANIFEST["digest"]


def test_the_page_names_every_part_and_fixed_fact(tmp_path):
    parts = toy_renderer(tmp_path).fingerprint.parts
    fixed = ("vocabulary", "encoding", "options", "extension", "rules")
    for name in (*parts, *(fact for part in fixed for fact in parts[part])):
        assert f"`{name}`" in PAGE.partition("## The format")[2]
    assert f"{len(FIXED_PROBES)} fixed requests" in PAGE
    assert str(PROBE_DATE) in PAGE
