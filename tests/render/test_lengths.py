"""A prompt far past the context is refused early, and one that fits never is."""

import random

import pytest
from tokenizers import AddedToken

from render_serve import RenderError
from render_serve.render import lengths
from render_serve.render.lengths import LengthCheck
from tests.support.tokenizer_builds import BUILDS, PROSE, build
from tests.support.toy_model import toy_renderer, toy_tokenizer

UNITS = ["a", "ab", " ", "\n", "=", "1", "中", "😀", "\x04", "e\u0301", PROSE[:300], "x" * 70 + " "]


@pytest.mark.parametrize("name", BUILDS)
def test_slices_never_count_more_than_the_whole(name, monkeypatch):
    """With an eighth of the margin, and cuts far closer together than they are in use."""
    monkeypatch.setattr(lengths, "_SLICE_CHARS", 211)
    monkeypatch.setattr(lengths, "_CUT_TOKENS", lengths._CUT_TOKENS // 8)
    monkeypatch.setattr(lengths, "_SUSPECT_CHARS_PER_TOKEN", 0)
    tokenizer, rng = build(name), random.Random(0)
    added = [token.content for token in tokenizer.get_added_tokens_decoder().values()][:9]

    def count(text):
        return len(tokenizer.encode(text, add_special_tokens=False).ids)

    for _ in range(10):
        text = "".join((unit * 900)[: rng.randint(1, 900)] for unit in rng.sample(UNITS + added, 3))
        LengthCheck(lambda piece: count(piece.strip()), count(text), "prompt").check(text)


@pytest.mark.parametrize("unit", ["a", "word ", "<|im_end|>", "<"])
def test_a_hopeless_prompt_is_not_encoded_in_full(smol, monkeypatch, unit):
    encoded, encode = [], smol.encoder.encode

    def watched(text, **options):
        encoded.append(len(text))
        return encode(text, **options)

    monkeypatch.setattr(smol.encoder, "encode", watched)
    with pytest.raises(RenderError, match=r"maximum context length is 8192.*too long") as caught:
        smol.render({"messages": [{"role": "user", "content": unit * (300_000 // len(unit))}]})
    assert caught.value.param == "messages"
    assert sum(encoded) < 150_000


def test_a_long_text_of_few_tokens_is_rendered(smol):
    (rendered,) = smol.render_request("/v1/completions", {"prompt": "=" * 200_000})
    assert rendered.token_ids == smol.tokenizer.backend.encode("=" * 200_000).ids


def test_a_long_text_is_still_truncated_on_request(smol):
    body = {"prompt": "word " * 60_000 + "end", "truncate_prompt_tokens": 2}
    assert smol.render_request("/v1/completions", body)[0].text == " word end"


def test_spaces_that_a_token_takes_are_not_counted(tmp_path):
    tokenizer = toy_tokenizer()
    tokenizer.add_special_tokens([AddedToken("<r>", rstrip=True, normalized=False)])
    renderer = toy_renderer(tmp_path, tokenizer=tokenizer, max_model_len=100)
    body = {"prompt": "<r>" + " \t" * 100_000, "add_special_tokens": False}
    assert renderer.render_request("/v1/completions", body)[0].token_ids == [
        tokenizer.token_to_id("<r>")
    ]
