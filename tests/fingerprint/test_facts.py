import hashlib
import json
import struct
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

from render_serve.fingerprint.facts import encoding_facts, vocabulary_facts
from render_serve.fingerprint.manifest import hash_value
from tests.support.toy_model import toy_tokenizer

WORDS = st.lists(
    st.text('ab"\\/\n\x00\x1f\x7f\u2028é😀 ', min_size=1, max_size=3),
    min_size=2,
    max_size=8,
    unique=True,
)


def plain_vocabulary(tokenizer):
    entries = {(i, token) for token, i in tokenizer.get_vocab(with_added_tokens=False).items()}
    entries |= {(i, token.content) for i, token in tokenizer.get_added_tokens_decoder().items()}
    return {"size": str(len(entries)), "tokens": hash_value(sorted(entries))}


@given(WORDS, WORDS, st.sampled_from([0, 0.5, 1, 2]))
def test_the_vocabulary_hash_equals_the_plain_one(words, added, spacing):
    # Spacings other than 1 give shared IDs and gaps.
    vocab = {word: int(i * spacing) for i, word in enumerate(words)}
    tokenizer = Tokenizer(models.WordLevel(vocab, words[0]))
    tokenizer.add_tokens(added)
    assert vocabulary_facts(tokenizer) == plain_vocabulary(tokenizer)


def test_a_real_vocabulary_spans_many_chunks(smol):
    assert vocabulary_facts(smol.tokenizer.backend) == plain_vocabulary(smol.tokenizer.backend)


@given(WORDS)
def test_the_library_writes_merges_in_canonical_form(words):
    merges = list(pairwise(words))
    tokens = dict.fromkeys([*words, *(a + b for a, b in merges)])
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    assert encoding_facts(tokenizer).facts["merges"] == hash_value(merges)


def template(single):
    return processors.TemplateProcessing(single=single, special_tokens=[("A1", 1), ("B2", 2)])


@pytest.mark.parametrize(
    "processor",
    [
        processors.ByteLevel(),
        processors.RobertaProcessing(("B2", 2), ("A1", 1)),
        processors.BertProcessing(("B2", 2), ("A1", 1)),
        template("A1 $A B2 B2"),
        processors.Sequence([processors.ByteLevel(), template("A1 $A")]),
    ],
)
def test_the_post_processor_fact_is_what_the_library_does(processor):
    tokenizer = toy_tokenizer()
    tokenizer.post_processor = processor
    fact = json.loads(encoding_facts(tokenizer).facts["post_processor"])
    letter = tokenizer.token_to_id("x")
    assert [letter if item == "$" else item for item in fact] == tokenizer.encode("x").ids


def test_unigram_scores_and_the_unknown_id_count():
    def facts(score, unknown):
        model = models.Unigram([("?", 0.0), ("a", score)], unknown)
        return hash_value(encoding_facts(Tokenizer(model)).facts)

    assert len({facts(-1.0, 0), facts(-1.000001, 0), facts(-1.0, 1), facts(-1.0, None)}) == 4


def test_the_library_writes_each_step_as_it_did():
    """If this fails, an upgrade has moved digests: bring the new form back to this one."""
    tokenizer = toy_tokenizer()
    n, p = normalizers, pre_tokenizers
    tokenizer.normalizer = n.Sequence(
        [n.BertNormalizer(), n.Strip(), n.Prepend("_"), n.Replace(Regex(" +"), ""), n.NFKC()]
    )
    split = p.Split("-", "isolated", invert=True)
    tokenizer.pre_tokenizer = p.Sequence(
        [split, p.Digits(True), p.Punctuation(), p.Metaspace(), p.ByteLevel(), p.Digits(False)]
    )
    facts = encoding_facts(tokenizer).facts
    assert json.loads(facts["normalizer"]) == [
        dict.fromkeys(("clean_text", "handle_chinese_chars", "lowercase"), True)
        | {"type": "BertNormalizer"},
        {"type": "Strip", "strip_left": True, "strip_right": True},
        {"type": "Prepend", "prepend": "_"},
        {"type": "Replace", "pattern": {"Regex": " +"}, "content": ""},
        {"type": "NFKC"},
    ]
    assert json.loads(facts["pre_tokenizer"]) == [
        {"type": "Split", "pattern": {"String": "-"}, "behavior": "Isolated", "invert": True},
        {"type": "Digits", "individual_digits": True},
        {"type": "Punctuation", "behavior": "Isolated"},
        {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True},
        {"type": "ByteLevel", "add_prefix_space": True, "use_regex": True},
        {"type": "Digits"},
    ]


def test_scores_are_read_as_the_specification_says():
    """The library's parser does not round correctly, and another language has to follow it."""
    written = "-9.134364128112793"
    held = float(-9134364128112793) / 1e15
    assert held != float(written)
    source = f'{{"model": {{"type": "Unigram", "unk_id": 0, "vocab": [["a", {written}]]}}}}'
    scores = encoding_facts(Tokenizer.from_str(source)).facts["scores"]
    assert scores == hashlib.sha256(struct.pack("<d", held)).hexdigest()


def test_a_component_in_python_leaves_a_gap():
    class Splitter:
        def pre_tokenize(self, text):
            pass

    tokenizer = toy_tokenizer()
    tokenizer.pre_tokenizer = pre_tokenizers.PreTokenizer.custom(Splitter())
    assert "cannot be serialised" in encoding_facts(tokenizer).gap
