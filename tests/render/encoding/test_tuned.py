"""What the tuned encoder reuses, what it keeps apart, and what it trusts fastokens with."""

import json
import random
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tokenizers import AddedToken, Regex, Tokenizer
from tokenizers.models import BPE
from tokenizers.pre_tokenizers import ByteLevel, Sequence, Split

from render_serve.protocol.errors import RenderError
from render_serve.protocol.rendered import Segment
from render_serve.render import deadline, patterns
from render_serve.render.beginnings import Beginnings
from render_serve.render.encoding import fast
from render_serve.render.encoding.caches import PieceCache, Prefix
from render_serve.render.encoding.cuts import Cutter, SplitPattern, Unsupported
from render_serve.render.encoding.encoder import PlainEncoder, make_encoder
from render_serve.render.encoding.stages import Stages
from render_serve.render.encoding.tuned import CHUNK_CHARS, TunedEncoder
from render_serve.render.options import RenderOptions
from tests.support.tokenizer_builds import BUILDS, OTHERS, PROSE, build


def tuned(name, **options):
    return make_encoder(build(name), RenderOptions(**options))


def test_the_next_turn_encodes_only_what_is_new():
    encoder = tuned("llama3")
    history = "".join(f"<s>{PROSE[i : i + 300]}" for i in range(0, 3000, 300))
    first = encoder.encode(history)
    assert first.cached_tokens == 0
    assert encoder.encode(history + "<s>More.").cached_tokens == len(first.ids) - 10


@pytest.mark.parametrize("library", ["auto", "tokenizers"])
def test_a_known_beginning_is_not_cut_up_again(library, monkeypatch):
    encoder, asked = tuned("llama3", encoder=library), []
    turns = [f"<s>{PROSE[i : i + 500]}" for i in range(0, 60_000, 500)]
    segment = TunedEncoder._segment
    monkeypatch.setattr(TunedEncoder, "_segment", lambda *a: asked.append(a[1]) or segment(*a))
    for count in range(100, 120):
        asked.clear()
        ids = encoder.encode(text := "".join(turns[:count])).ids
        assert count == 100 or 0 < "".join(asked).count("<s>") < 20
    assert ids.tolist() == build("llama3").encode(text, add_special_tokens=False).ids
    assert encoder.encode(text, cache_salt="other").cached_tokens == 0


def test_a_longer_token_can_begin_inside_a_known_beginning():
    backend = Tokenizer.from_str(build("llama3").to_str())
    backend.add_special_tokens(["[[a]]b"])
    encoder = TunedEncoder(Stages(backend), 1 << 20, None, chunk_chars=1)
    for text in ("one two [[a]]", "one two [[a]]", "one two [[a]]b"):
        assert encoder.encode(text).ids.tolist() == backend.encode(text).ids[1:-1]


def test_the_prefix_cache_keeps_to_its_size_and_confirms_what_it_finds():
    def put(text, replaces=None):
        prefix = Prefix((Segment(np.zeros(1, np.uint32), text),), len(text), "", [])
        cache.put(cache.place(None, text, len(text)), prefix, prefix.size, replaces)

    def find(text, literal=()):
        return next(
            (at for at, found in cache.find(None, text) if found.begins(text, literal)), None
        )

    cache = Beginnings(50_000, step=100)
    texts = [f"{i:03}" + "x" * (5000 + 100 * i) for i in range(30)]
    for text in texts:
        put(text)
    kept = [text for text in texts if find(text + "more")]
    assert kept == texts[-len(kept) :]
    assert 25_000 < sum(map(len, kept)) < 50_000
    assert find("?" + texts[-1][1:]) is None
    assert find(texts[-1], [(5, 9)]) is None
    put(texts[-1] + "y" * 200, replaces=find(texts[-1]))
    assert find(texts[-1]) is None


@pytest.mark.parametrize("flag", [None, "lstrip", "rstrip", "single_word"])
@pytest.mark.parametrize("seed", range(5))
def test_later_turns_are_made_of_the_same_segments_and_stay_exact(flag, seed):
    backend, rng = Tokenizer.from_str(build("llama3").to_str()), random.Random(seed)
    backend.add_special_tokens([AddedToken("<turn>", **{flag: True} if flag else {})])
    ours, plain = TunedEncoder(Stages(backend), 1 << 22, None, 16), PlainEncoder(backend)
    text, literal, earlier, reused = "", [], (), 0
    for _ in range(60):
        at = rng.randrange(5000)
        text += (
            rng.choice(["<s>", "<turn>", " <turn>", "<turn> ", "\n<turn>\n"]) + PROSE[at : at + 40]
        )
        if rng.random() < 0.3:
            literal.append((len(text), len(text) + 6))
            text += "<turn>" + rng.choice(["", " ", "a"])
        ranges = literal[rng.random() < 0.1 :]  # The same text may be another prompt.
        found = ours.encode(text, literal=ranges)
        assert found.ids.tolist() == plain.encode(text, literal=ranges).ids.tolist()
        assert "".join(segment.text for segment in found.segments) == text
        assert np.concatenate([s.ids for s in found.segments]).tolist() == found.ids.tolist()
        reused, earlier = reused + (found.segments[0] in earlier), found.segments
    assert reused > 15


UNCUT = {"xlm-roberta", "strip", "phrases", "prepend-phrases"}


@pytest.mark.parametrize("name", sorted(BUILDS.keys() - UNCUT))
def test_a_growing_text_with_no_special_token_gains(name):
    encoder = tuned(name, encoder="tokenizers")
    text = PROSE[:20_000].lower().replace("the", "one").replace("a b", "a c")  # No added token.
    first = encoder.encode(text)
    assert encoder.encode(text + " and more").cached_tokens > 0.75 * len(first.ids)


def test_text_without_spaces_is_cut_too():
    for text in ("仓库里有很多箱子，" * 2000, '{"a":"b1"},' * 2000):
        chunks = Cutter(Stages(build("qwen")), CHUNK_CHARS).cut(text)
        assert "".join(chunks) == text
        assert max(map(len, chunks)) < 2 * CHUNK_CHARS


def test_a_search_for_a_cut_is_made_in_short_steps_and_misses_none(monkeypatch):
    cutter = Cutter(Stages(build("qwen")), 1)
    with pytest.raises(deadline.DeadlineExceeded):
        deadline.within(-1, lambda: cutter.cut("ab" * 50_000))
    texts = ["a" * n + " b" + "c" * n + " " for n in range(2, 20)]
    expected = [["a" * n, " b" + "c" * n + " "] for n in range(2, 20)]
    monkeypatch.setattr(patterns, "STEP_CHARS", 4)
    assert list(map(cutter.cut, texts)) == expected


def test_salts_share_nothing():
    encoder, text = tuned("llama3"), f"<s>Hello<s>{PROSE[:9000]}"
    for salt in (None, "", "a", "b"):
        assert encoder.encode(text, cache_salt=salt).cached_tokens == 0
    assert encoder.encode(text, cache_salt="a").cached_tokens > 0


def test_the_flags_choose_the_path():
    assert type(tuned("llama3", cache=False, encoder="tokenizers")) is PlainEncoder
    assert tuned("llama3", encoder="tokenizers").fast is None
    uncached = tuned("llama3", cache=False)
    assert [uncached.encode("Hello").cached_tokens for _ in range(2)] == [0, 0]


@pytest.mark.parametrize(("width", "salts"), [(5, 1), (900, 1), (5, 10**9)])
def test_the_cache_keeps_to_its_size_and_to_what_is_in_use(width, salts):
    size = 300_000
    cache = PieceCache(size)
    cache.put(None, [("in use", b"1234")])
    tracemalloc.start()
    try:
        for i in range(5000):
            cache.put(str(i % salts) * 20, [(f"{i}{'中' * width}", bytes(width))])
            assert cache.get(None, ["in use"]) == [b"1234"]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert size / 4 < peak <= size


def test_threads_share_one_encoder():
    encoder = tuned("qwen", cache_size=60_000)
    texts = [PROSE[i * 500 : i * 500 + 5000].replace("\n\n", "<s>") for i in range(60)] * 2
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(lambda text: encoder.encode(text).ids.tolist(), texts))
    assert got == [build("qwen").encode(text, add_special_tokens=False).ids for text in texts]


@pytest.mark.parametrize("name", ["granite", "qwen", "prepend-flagged"])
@pytest.mark.parametrize("unit", ["a", " ", "\n", "1", "中", " \n"])
def test_endless_runs(name, unit):
    text = unit * 20_000 + "x"
    expected = build(name).encode(text, add_special_tokens=False).ids
    assert TunedEncoder(*_parts(name)).encode(text).ids.tolist() == expected


def test_text_on_which_the_library_panics_is_the_callers_error():
    backend = Tokenizer.from_str(build("llama3").to_str())
    backend.pre_tokenizer = Split(Regex(r"(?:a|aa)+(?!\S)"), "isolated")
    for encoder in (PlainEncoder(backend), TunedEncoder(Stages(backend), 0, None)):
        with pytest.raises(RenderError, match="cannot encode this text"):
            encoder.encode("a" * 80 + "b")


def _parts(name, made={}):  # noqa: B006
    if name not in made:
        stages = Stages(build(name))
        made[name] = stages, 0, fast.admit(stages)
    return made[name]


def test_a_caller_in_a_hurry_is_not_held_by_new_text():
    with pytest.raises(deadline.DeadlineExceeded):
        deadline.within(0.1, lambda: tuned("llama3", encoder="tokenizers").encode("a" * 900_000))


def test_a_caller_in_a_hurry_is_not_held_by_one_long_word():
    pieces = _parts("llama3")[2]
    with pytest.raises(deadline.DeadlineExceeded):
        deadline.within(0.02, lambda: pieces.encode(["ab" * 100_000]))


def test_a_huge_word_is_merged_on_a_thread_that_then_ends(monkeypatch):
    pieces, threads = _parts("llama3")[2], []
    expected, encode = pieces.encode(["ab" * 5000]), pieces._encode

    def watched(texts):
        threads.append(threading.current_thread())
        return encode(texts)

    monkeypatch.setattr(fast, "_HUGE_CHARS", 9000)
    monkeypatch.setattr(pieces, "_encode", watched)
    assert pieces.encode(["ab" * 5000]) == expected
    assert [thread.is_alive() for thread in threads] == [False]


@pytest.mark.parametrize(
    ("source", "texts"),
    [
        (r" ?\p{L}+| ?[^\s\p{L}]+|\s+(?!\S)|\s+", ["a  \u180eb"]),
        (r"\d{1,3}(?=(?:\d{3})*\b)", ["1234\u093e"]),
        (r"\d{1,3}(?=(?:\d{3})*(?!\d))|\D", ["x" * 5000 + "123" * 99 + n for n in ("", "4")]),
    ],
)
def test_expressions_that_fastokens_reads_in_its_own_way(source, texts):
    alphabet = sorted(ByteLevel.alphabet())
    merges = [("Ġ", "Ġ"), ("1", "2"), ("2", "3")]
    vocabulary = {word: i for i, word in enumerate(alphabet + [a + b for a, b in merges])}
    backend = Tokenizer(BPE(vocabulary, merges))
    as_bytes = ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = Sequence([Split(Regex(source), "isolated"), as_bytes])
    encoder = make_encoder(backend, RenderOptions())
    for text in texts:
        assert encoder.encode(text).ids.tolist() == backend.encode(text).ids


def test_a_disagreement_only_on_long_text_is_seen(monkeypatch):
    honest = fast.FastPieces.encode

    def faulty(self, texts):
        return {t: ids[4:] if len(t) > 1000 else ids for t, ids in honest(self, texts).items()}

    monkeypatch.setattr(fast.FastPieces, "encode", faulty)
    assert fast.admit(Stages(build("llama3"))) is None


@pytest.mark.parametrize("name", ["granite", "smol", "gpt2", "llama3", "qwen", "o200k-flagged"])
def test_fastokens_is_admitted(name):
    assert not _parts(name)[2].ascii_only


def test_fastokens_never_sees_a_byte_that_has_no_token():
    assert _parts("granite")[2].encode(["a\U00050000", "é\x04"]).keys() == {"é\x04"}
    assert _parts("smol")[2].encode(["é", "a\x04"]).keys() == {"é"}


@pytest.mark.parametrize(("wrong_on", "verdict"), [("'s", None), ("\U00010d40", "ascii")])
def test_a_disagreement_at_start_up_narrows_or_ends_its_use(monkeypatch, wrong_on, verdict):
    honest = fast.FastPieces.encode

    def faulty(self, texts):
        return {t: ids[4:] if wrong_on in t else ids for t, ids in honest(self, texts).items()}

    monkeypatch.setattr(fast.FastPieces, "encode", faulty)
    admitted = fast.admit(Stages(build("llama3")))
    assert (admitted and admitted.ascii_only and "ascii") == verdict


def test_a_word_that_no_merge_leads_to():
    layout = json.loads(build("qwen").to_str())
    layout["added_tokens"], layout["post_processor"] = [], None
    layout["model"]["vocab"]["zqzq"] = len(layout["model"]["vocab"])
    backend = Tokenizer.from_str(json.dumps(layout))
    got = make_encoder(backend, RenderOptions()).encode("zqzq").ids.tolist()
    assert got == backend.encode("zqzq").ids


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["granite", "smol", "phi-3-mini", "qwen", "o200k-flagged", *OTHERS]
)
def test_every_character_and_every_token(name):
    encoder, backend = TunedEncoder(*_parts(name)), build(name)
    points = [*range(0xD800), *range(0xE000, 0x33500), *range(0x33500, 0x110000, 97)]
    words = [f"a{c}'s 1{c}1.{c} " for c in map(chr, points)]
    words += [backend.decode([i]) + "\n" for i in range(backend.get_vocab_size())]
    for start in range(0, len(words), 100):
        text = "".join(words[start : start + 100])
        expected = backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        assert encoder.encode(text).ids.tolist() == expected, ascii(text)


@pytest.mark.parametrize("name", ["granite", "gpt2", "xlm-roberta", "prepend-flagged"])
def test_literal_text_gives_no_special_token_and_loses_nothing(name):
    backend = build(name)
    token_id, token = min(backend.get_added_tokens_decoder().items())
    text = f"{token.content}a {token.content} b"
    at = len(token.content) + 2
    for encoder in (PlainEncoder(backend), TunedEncoder(*_parts(name))):
        ids = encoder.encode(text, literal=[(at + 1, at + 2)]).ids.tolist()
        assert (ids[0], ids.count(token_id)) == (token_id, 1)
        spelled = "".join(map(backend.id_to_token, ids[1:])).replace("Ġ", "").replace("▁", "")
        assert spelled == f"a{token.content}b"


def test_all_literal_text_is_what_tokenizers_gives_with_special_tokens_split():
    backend = Tokenizer.from_str(build("llama3").to_str())
    encoder, text = PlainEncoder(build("llama3")), "go [[halt]] <s>\n]] left"
    backend.encode_special_tokens = True
    got = encoder.encode(text, add_special_tokens=True, literal=[(0, len(text))])
    assert got.ids.tolist() == backend.encode(text).ids


def test_random_sets_of_added_tokens():
    rng = random.Random(0)
    layout = json.loads(build("metaspace-first").to_str())
    bare = json.dumps({**layout, "added_tokens": [], "post_processor": None})
    flags = ("lstrip", "rstrip", "single_word", "normalized")
    for _ in range(120):
        backend = Tokenizer.from_str(bare)
        words = sorted(
            {rng.choice("ab<") + "".join(rng.choices("ab< ", k=n)) for n in (0, 1, 2, 2)}
        )
        backend.add_tokens([AddedToken(w, **{f: rng.random() < 0.3 for f in flags}) for w in words])
        encoder = TunedEncoder(Stages(backend), 1 << 20, None, chunk_chars=1)
        for _ in range(30):
            text = "".join(rng.choices("ab<  é\n", k=rng.randrange(14)))
            assert encoder.encode(text).ids.tolist() == backend.encode(text).ids, (words, text)


def test_a_cut_that_is_proved_for_a_random_expression_holds():
    rng, proved = random.Random(0), 0
    atoms = ["a", "b", " ", "[ab]", r"\s", "[^a]", "(?:ab| )", "(?i:A)"]

    def branch():
        items = (rng.choice(atoms) + rng.choice(["", "", "?", "+", "*", "{2}"]) for _ in range(2))
        return "".join(items) + rng.choice(["", "", "(?!a)", "(?= )"])

    for _ in range(300):
        source = "|".join(branch() for _ in range(rng.randint(1, 3)))
        try:
            pattern = SplitPattern(source)
        except Unsupported:
            continue
        split = Split(Regex(source), "isolated").pre_tokenize_str
        for _ in range(20):
            left, right = ("".join(rng.choices("ab ", k=rng.randint(1, 4))) for _ in range(2))
            if pattern.is_blind(left[-1], right[0]) and (
                pattern.starts_match(left[-1]) or pattern.starts_match(right[0])
            ):
                proved += 1
                apart = [word for word, _ in split(left) + split(right)]
                assert apart == [word for word, _ in split(left + right)], (source, left, right)
    assert proved > 300


@pytest.mark.parametrize("source", ["^a", "a$", r"\ba", "(?<=a)b", "a++", "a+?", r"(a)\1", "a*"])
def test_expressions_beyond_the_proof(source):
    with pytest.raises(Unsupported):
        SplitPattern(source)
