import dataclasses
import functools
import random
from types import SimpleNamespace

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models

from render_serve.protocol.reply import ContentDelta
from render_serve.render.loading.tokenizer import ModelTokenizer
from render_serve.reply.detokenizer import Detokenizer, Vocabulary
from render_serve.reply.reader import ReadOptions
from tests.support.data import GPT2, GRANITE, SMOL, XLM_R, model_folder, shared
from tests.support.replies import NO_PROMPT, Model, collect, random_split, write_model

TEXTS = ["B 倉x𠮷y庫 🧰", "  two spaces,\n\n\ta tab ", "It's é and e\u0301.", "\ufffd stays"]
WORDS = ["<unk>", "▁", "▁a", "b", "▁▁", "##c", "d</w>", "e</w>", ".", "'s"]
DECODERS = {
    "byte fallback": decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    ),
    "metaspace": decoders.Metaspace(),
    "word piece": decoders.WordPiece(),
    "suffix": decoders.BPEDecoder(),
    "no decoder": None,
}


@functools.cache
def tokenizer(name):
    if name in DECODERS:
        tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), *WORDS]
        vocabulary = {token: index for index, token in enumerate(tokens)}
        backend = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
        backend.decoder = DECODERS[name]
        backend.add_special_tokens(["<s>"])
    else:
        folder = shared(f"tokenizers/{name}") if name.startswith("phi") else model_folder(name)
        backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return ModelTokenizer(backend, {}, backend.get_added_tokens_decoder(), backend.get_vocab_size())


def stream(vocabulary, ids, skip=True, prompt=()):
    detokenizer = Detokenizer(vocabulary, skip, {})
    detokenizer.follow(prompt)
    return "".join(map(detokenizer.step, ids)) + detokenizer.finish()


@pytest.mark.parametrize(
    "name", [SMOL, GRANITE, GPT2, XLM_R, "phi-3-mini", "phi-3-vision", *DECODERS]
)
def test_equals_the_one_shot_decode(name):
    model, rng = tokenizer(name), random.Random(name)
    vocabulary = Vocabulary(model)
    # Stray bytes are in the mix, but for byte fallback, which has a test of its own.
    low = 259 if name.startswith("phi") else 256 if name in DECODERS else 0
    for _ in range(300):
        ids = []
        for _ in range(rng.randint(0, 6)):
            ids += rng.choice(
                [
                    model.backend.encode(rng.choice(TEXTS), add_special_tokens=False).ids,
                    [rng.randrange(low, model.vocab_size) for _ in range(3)],
                    [rng.randrange(low, low + 256) for _ in range(3)],
                    [rng.choice(sorted(model.added_tokens))],
                    [model.vocab_size + 7],
                ]
            )
        for skip in (True, False):
            assert stream(vocabulary, ids, skip) == model.decode(ids, skip_special_tokens=skip), ids


@pytest.mark.parametrize("name", [GPT2, "byte fallback"])
def test_a_tokenizer_that_is_python_code(name):
    model = tokenizer(name)
    methods = ("decode", "token_to_id", "id_to_token")
    code = SimpleNamespace(**{method: getattr(model.backend, method) for method in methods})
    vocabulary = Vocabulary(dataclasses.replace(model, pipeline=code, texts={}))
    for text in TEXTS:
        ids = model.backend.encode(text).ids
        assert stream(vocabulary, ids) == model.decode(ids)


def test_a_bad_fallback_byte_does_not_spoil_its_neighbours():
    vocabulary = Vocabulary(tokenizer("byte fallback"))
    assert stream(vocabulary, bytes.fromhex("41e2e2c2bb41")) == "A\ufffd\ufffd»A"
    assert stream(vocabulary, "🧰".encode()[:3]) == "\ufffd" * 3


def test_a_leading_space_is_kept_after_text_and_dropped_after_a_header():
    model = tokenizer("byte fallback")
    vocabulary, word = Vocabulary(model), model.token_to_id("▁a")
    assert stream(vocabulary, [word], prompt=[word]) == " a"
    assert stream(vocabulary, [word], prompt=[word, model.token_to_id("<s>")]) == "a"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(write_model(tmp_path_factory.mktemp("bytes")))


def test_a_character_split_by_the_prompts_end(model):
    prompt = np.array(list(bytes.fromhex("536e6f7720e298")), dtype=np.uint32)
    assert model.read([[0x83], [0x21]], ReadOptions(), prompt).content == "☃!"


def test_invalid_bytes_do_not_stop_the_stream(model):
    chunks = [[byte] for byte in bytes.fromhex("20e2e2c2bb41")]
    assert model.read(chunks, ReadOptions(), resume=True).content == " \ufffd\ufffd»A"


def test_the_token_that_ended_the_sequence_is_not_content(model):
    reader = model.format.reader(NO_PROMPT, ReadOptions())
    assert reader.feed(list(b"ab."), stopped=True) == [ContentDelta("ab")]
    assert reader.tokens_read == 3


def test_token_bytes(model):
    assert [model.format.token_bytes(i) for i in (0xE2, 256, 9999)] == [b"\xe2", b"<|eos|>", b""]


def first_stop(text, stops, min_tokens):
    """The plain reference: the text's length at the first stop, and that stop."""
    for end in range(min_tokens + 1, len(text) + 1):
        if met := [stop for stop in stops if text[:end].endswith(stop)]:
            return end, max(met, key=len)
    return len(text), None


def test_stop_strings_span_tokens_and_never_leak(model):
    rng = random.Random(5)
    for _ in range(1500):
        text = "".join(rng.choices("ab]^\n", k=rng.randint(0, 20)))
        stops = [
            "".join(rng.choices("ab]^", k=rng.randint(1, 4))) for _ in range(rng.randint(1, 3))
        ]
        include, min_tokens = rng.random() < 0.5, rng.choice([0, 0, 6])
        options = ReadOptions(
            stop=["", *stops], include_stop_str_in_output=include, min_tokens=min_tokens
        )
        reader, events = model.format.reader(NO_PROMPT, options), []
        for chunk in random_split(list(text.encode()), rng):
            events += reader.feed(chunk)
            if rng.random() < 0.2:
                reader = model.format.reader(NO_PROMPT, options, reader.save())
        end, stop = first_stop(text, stops, min_tokens)
        expected = text[: end if include or stop is None else end - len(stop)]
        assert collect(events + reader.finish()).content == expected
        assert (reader.stop_string, reader.tokens_read) == (stop, end)


def test_a_stop_string_within_one_token():
    model = Model(model_folder(SMOL))
    reader = model.format.reader(NO_PROMPT, ReadOptions(stop=["ita"]))
    assert reader.feed(model.encode("The capital of France")) == [ContentDelta("The cap")]
    assert (reader.finish(), reader.tokens_read) == ([], 2)
