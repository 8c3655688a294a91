"""Changes to real model folders: those that can alter an ID alter the digest, and no others do."""

import datetime
import functools
import json

import pytest

from render_serve import Renderer
from render_serve.fingerprint.differences import explain
from tests.support.data import GRANITE, SMOL, model_folder
from tests.support.dialects import CHAT, COMPLETIONS, body_ids
from tests.support.mutations import (
    CONFIG,
    REAL,
    TOKENIZER,
    Copy,
    before_template,
    both,
    config,
    pipeline,
    pre_tokenizer,
    template,
    template_file,
    text,
)

DAY = datetime.date(2026, 1, 2)


def reformat(m):
    def backwards(pairs):
        return dict(reversed(pairs))

    for name in (TOKENIZER, CONFIG):
        document = json.loads((m.folder / name).read_bytes(), object_pairs_hook=backwards)
        m.write(name, json.dumps(document, indent=3, ensure_ascii=False))


def other_merge_form(m):
    merges = m.model["merges"]
    m.model["merges"] = [p.split(" ") if isinstance(p, str) else " ".join(p) for p in merges]


def nest_pre_tokenizer(m):
    m[TOKENIZER]["pre_tokenizer"] = {
        "type": "Sequence",
        "pretokenizers": [m[TOKENIZER]["pre_tokenizer"]],
    }


def without_inline_template(m):
    del m[CONFIG]["chat_template"]


CUT = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
OFFSETS = {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True}

COSMETIC = {
    "another folder": lambda m: None,
    "JSON layout and key order": reformat,
    "the form of merges": other_merge_form,
    "a nested sequence": nest_pre_tokenizer,
    "an empty normalizer": pipeline(normalizer={"type": "Sequence", "normalizers": []}),
    "offset settings": both(pipeline(post_processor=OFFSETS), pre_tokenizer(1, trim_offsets=False)),
    "an empty prefix": lambda m: m.model.update(continuing_subword_prefix="", dropout=0.0),
    "stored truncation": pipeline(truncation=CUT),
    "a token written as an object": config(eos_token={"content": "<|im_end|>"}),
    "the template in a Jinja file": both(template_file(), without_inline_template),
    "the template as a named list": lambda m: m[CONFIG].update(
        chat_template=[{"name": "default", "template": m.template}]
    ),
    "the template as a flag": lambda m: m.options.update(chat_template=m.template),
    "a comment": before_template("{# Reviewed in May. #}\n"),
    "spacing inside tags": template("{% endif %}", "{%   endif\n%}"),
    "another kind of quote": template("'role'", '"role"'),
    "the context length": both(
        config(model_max_length=64), lambda m: m["config.json"].update(max_position_embeddings=64)
    ),
    "sampling defaults": lambda m: m["generation_config.json"].update(temperature=0.1),
}


@functools.cache
def original(name):
    return Renderer.from_pretrained(model_folder(name), encoder="tokenizers")


def ids(renderer, body):
    return body_ids(renderer, COMPLETIONS if "prompt" in body else CHAT, body, DAY)


@pytest.mark.parametrize(("model", "start", "edit", "part", "witness"), REAL)
def test_a_change_that_alters_ids_alters_the_digest(tmp_path, model, start, edit, part, witness):
    copy, before = Copy(model, tmp_path / "model"), original(model)
    if start is not None:
        start(copy)
        before = copy.load()
    edit(copy)
    after = copy.load()
    assert ids(after, witness) != ids(before, witness)
    assert after.fingerprint.digest != before.fingerprint.digest
    assert part in [found.name for found in explain(before.fingerprint, after.fingerprint).parts]


@pytest.mark.parametrize("name", COSMETIC)
def test_a_cosmetic_change_leaves_the_digest_alone(tmp_path, name):
    copy = Copy(SMOL, tmp_path / "model")
    COSMETIC[name](copy)
    explanation = explain(original(SMOL).fingerprint, copy.load().fingerprint)
    assert explanation.equal, str(explanation)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "same"), [(GRANITE, True), (SMOL, False)])
def test_the_loader_counts_only_by_what_it_loads(model, same):
    other = Renderer.from_pretrained(model_folder(model), tokenizer_loader="transformers")
    explanation = explain(original(model).fingerprint, other.fingerprint)
    assert explanation.equal == same
    assert explanation.flags == (() if same else ("--tokenizer-loader file",))
    assert (ids(other, text("a\n\n3")) == ids(original(model), text("a\n\n3"))) == same
