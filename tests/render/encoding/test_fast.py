import random

import pytest
from tokenizers import Tokenizer
from tokenizers.pre_tokenizers import ByteLevel, Digits, Sequence

from render_serve.render.encoding import fast
from render_serve.render.encoding.stages import Stages, pack
from tests.support.tokenizer_builds import build

PARTS = [*"a1 \n.'é中😀\xa0", "  ", "\n\n", "2024", "'s", " the", *"²٣Ⅷ３𝟗\U00011de0"]


# GPT-2 has tokens of several digits, which must not be used once digits are split.
@pytest.mark.parametrize(
    ("name", "individual", "prefix", "rebuilt"),
    [
        ("smol", True, False, True),
        ("gpt2", True, False, True),
        ("gpt2", False, False, False),
        ("gpt2", True, True, False),
    ],
)
def test_digits_are_split_as_tokenizers_splits_them(name, individual, prefix, rebuilt):
    backend, rng = Tokenizer(build(name).model), random.Random(0)
    backend.pre_tokenizer = Sequence([Digits(individual), ByteLevel(add_prefix_space=prefix)])
    stages = Stages(backend)
    assert (fast._with_digits_as_tokens(stages) is not None) == rebuilt
    texts = ["".join(rng.choices(PARTS, k=rng.choice((2, 4, 9)))) for _ in range(2000)]
    if rebuilt:
        got = fast.FastPieces(stages).encode(texts)
        assert got == {text: pack(backend.encode(text).ids) for text in got}
        assert len(got) > 400


def test_only_a_numeral_beyond_ascii_keeps_a_text_from_fastokens():
    pieces = fast.admit(Stages(build("smol")))
    texts = ["é 12", "一二三", "😀 1", "x²", "²", "３", "😀𝟗"]
    assert list(filter(pieces.accepts, texts)) == texts[:3]
