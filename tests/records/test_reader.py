import json
import random
import subprocess
import sys
import tracemalloc
from collections import Counter
from pathlib import Path

import pytest
from click.testing import CliRunner

from render_serve import SetupError, read_samples
from render_serve.cli.main import root
from render_serve.protocol.images import ImageFile, ImageSpan
from render_serve.router.rollouts import record_file, recorder, written_prefixes
from render_serve.router.rollouts.recorder import Recorder
from tests.support.records import files_in, plain_lines, plain_samples, record, rollout

GOLDEN = Path(__file__).parent / "version_1"  # Never edit it: users hold files like this one.
(GOLDEN_FILE,) = files_in(GOLDEN)
LINES = GOLDEN_FILE.read_bytes().splitlines(keepends=True)
TENANT = "5a258577de8ec70d72ceeac9a06f9c7e"


def brief(directory):
    """Each sample's reply IDs, and its IDs with a 0 for those outside the mask."""
    return [
        (
            [turn["reply_id"] for turn in s["turns"]],
            [i * bit for i, bit in zip(s["token_ids"], s["assistant_tokens_mask"], strict=True)],
        )
        for s in read_samples(directory)
    ]


def test_version_1_still_opens():
    retried, last, other = read_samples(GOLDEN)
    assert retried["token_ids"] == [1, 2, 3, 4, 5, 6, 7, 8]
    assert retried["assistant_tokens_mask"] == [0, 0, 0, 0, 0, 0, 0, 1]
    assert last["token_ids"] == [1, 2, 3, 4, 5, 6, 7, 9, 5]
    assert last["assistant_tokens_mask"] == [0, 0, 0, 1, 1, 0, 0, 1, 1]
    assert last["logprobs"] == [0, 0, 0, -0.5, -0.25, 0, 0, -2, -0.125]
    spans = [(turn["reply_id"], turn["start"], turn["end"]) for turn in last["turns"]]
    assert spans == [("first", 3, 5), ("retry", 7, 9)]
    assert (last["mixed_weights"], last["weights"], last["has_logprobs"]) == (True, "w2", True)
    assert (other["tenant"], other["adapter"], other["fingerprint"]) == (TENANT, "tuned", "")
    assert (other["assistant_tokens_mask"], other["has_logprobs"]) == ([0] * 6 + [1], False)
    assert [retried, last, other] == plain_samples(GOLDEN)


async def test_equal_replies_each_start_a_trajectory_of_their_own(tmp_path):
    firsts = [rollout([1], [2], f"a{i}") for i in range(2)]
    await record(tmp_path, [*firsts, rollout([1, 2, 3], [4], "b0"), rollout([1, 2, 3], [5], "b1")])
    assert brief(tmp_path) == [(["a1", "b0"], [0, 2, 0, 4]), (["a0", "b1"], [0, 2, 0, 5])]


async def test_the_choices_of_a_reply_share_its_history_and_train_on_it_once(tmp_path):
    firsts = [rollout([1], [2], f"a{i}") for i in range(2)]
    await record(tmp_path, firsts + [rollout([1, 2], [3 + i], "b", choice=i) for i in range(2)])
    assert brief(tmp_path) == [
        (["a0"], [0, 2]),
        (["a1", "b"], [0, 0, 3]),
        (["a1", "b"], [0, 2, 4]),
    ]
    assert [sample["choice"] for sample in read_samples(tmp_path)] == [0, 0, 1]


async def test_a_reply_that_came_back_changed_is_context_in_the_next_sample(tmp_path):
    await record(tmp_path, [rollout([1], [2, 3], "a"), rollout([1, 2, 9, 4], [5], "b")])
    assert brief(tmp_path) == [(["a"], [0, 2, 3]), (["b"], [0, 0, 0, 0, 5])]


async def test_turns_are_joined_only_after_the_same_images(tmp_path):
    def seen(prompt, sampled, name, *letters):
        files = (ImageFile(64 * letter, 1, 1, "") for letter in letters)
        images = [ImageSpan(file, 2 * at, 2 * at + 1, 9, [9], "") for at, file in enumerate(files)]
        return rollout(prompt, sampled, name, images=images)

    firsts = [seen([9], [2], "a", "a"), seen([9], [2], "b", "b")]
    await record(tmp_path, [*firsts, *(seen([9, 2, 9], [3], f"{x}2", x, "f") for x in "ac")])
    assert [names for names, _ in brief(tmp_path)] == [["b"], ["a", "a2"], ["c2"]]
    samples = list(read_samples(tmp_path))
    assert samples[1]["image_hashes"].split() == [64 * "a", 64 * "f"]
    assert samples == plain_samples(tmp_path)


@pytest.mark.parametrize("other", [{"cache_salt": "s"}, {"model": "n"}, {"adapter": "a"}])
async def test_tenants_models_and_adapters_are_never_joined(tmp_path, other):
    await record(tmp_path, [rollout([1], [2], "a"), rollout([1, 2], [3], "b", **other)])
    assert brief(tmp_path) == [(["a"], [0, 2]), (["b"], [0, 0, 3])]


async def test_turns_at_two_routers_are_joined_even_if_their_clocks_disagree(tmp_path):
    await record(tmp_path, [rollout([1, 2, 3], [4], "b")])
    await record(tmp_path, [rollout([1], [2], "a")])
    assert brief(tmp_path) == [(["a", "b"], [0, 2, 0, 4])]


def random_rollouts(rng):
    """Of so few different tokens that equal sequences and chance prefixes are common."""
    known = [[]]
    for number in range(60):
        prompt = rng.choice(known[-6:])
        if rng.random() < 0.3:
            prompt = prompt[: rng.randint(0, len(prompt))]
        prompt = prompt + rng.choices([1, 2**32 - 1], k=rng.choice([0, 0, 1, 3, 9]))
        salt = rng.choice([None] * 9 + ["s"])
        for choice in range(rng.choice([1, 1, 3])):
            sampled = rng.choices([1, 2**32 - 1], k=rng.randint(1, 3))
            logprobs = rng.choice([None, [-rng.random() for _ in sampled]])
            weights = rng.choice("vwww")
            yield rollout(prompt, sampled, f"r{number}", logprobs, choice, weights, cache_salt=salt)
            known.append(prompt + sampled)


@pytest.mark.parametrize("seed", range(12))
async def test_the_reader_agrees_with_one_written_from_the_page(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(written_prefixes, "_BLOCK", rng.choice([1, 4, 7, 128]))
    monkeypatch.setattr(record_file, "_MOST_PREFIXES", rng.choice([30, 10_000]))
    monkeypatch.setattr(recorder, "_BATCH_BYTES", 4000)
    rollouts, routers = list(random_rollouts(rng)), [Recorder(tmp_path), Recorder(tmp_path)]
    for each in rng.sample(rollouts, len(rollouts)) if seed % 3 == 0 else rollouts:
        rng.choice(routers).record(each)
    for router in routers:
        router.start()
        await router.stop()

    given = {(r.reply_id, r.output.index): r for r in rollouts}
    for line in plain_lines(tmp_path):
        each = given.pop((line["reply_id"], line["choice"]))
        assert line["sequence"] == [*each.request.token_ids, *each.output.token_ids]
    assert not given
    samples = list(read_samples(tmp_path))
    assert samples == plain_samples(tmp_path)
    trained = Counter(turn["id"] for s in samples for turn in s["turns"] if turn["in_mask"])
    assert (len(trained), set(trained.values())) == (len(rollouts), {1})
    masked = sum(sum(sample["assistant_tokens_mask"]) for sample in samples)
    assert masked == sum(len(each.output.token_ids) for each in rollouts)


async def test_memory_holds_one_sample_at_a_time(tmp_path):
    await record(tmp_path, (rollout([i] * 3500, [7] * 500) for i in range(150)))
    tracemalloc.start()
    try:
        assert sum(len(sample["token_ids"]) for sample in read_samples(tmp_path)) == 600_000
        assert tracemalloc.get_traced_memory()[1] < 600_000 * 3  # An array takes 4 for each.
    finally:
        tracemalloc.stop()


def write(tmp_path, *lines):
    (tmp_path / "rollouts-x.jsonl").write_bytes(b"".join(lines))
    return tmp_path


def changed(number, **fields):
    return json.dumps(json.loads(LINES[number]) | fields).encode() + b"\n"


def test_a_last_line_that_is_cut_anywhere_is_named_and_left_out(tmp_path):
    last = LINES[1].replace(b"second", "sécond".encode())
    cuts = [*range(1, len(last) - 1, 7), last.index(b"\xa9"), len(last) - 2]
    for torn in [b"\0" * 9, last[:40] + b"\0" * 9, *(last[:cut] for cut in cuts)]:
        with pytest.warns(UserWarning, match="rollouts-x.jsonl, line 2: left out"):
            assert brief(write(tmp_path, LINES[0], torn)) == [(["first"], [0, 0, 0, 4, 5])]


def test_files_may_be_joined_saved_again_or_hold_later_keys(tmp_path):
    lines = [b"\xef\xbb\xbf", LINES[0].replace(b"\n", b"\r\n\n"), changed(1, later=[1]), *LINES[2:]]
    assert brief(write(tmp_path, b"".join(lines).rstrip())) == brief(GOLDEN)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (changed(1, version=2, sampled_ids="new"), "has version 2, and this release reads"),
        (changed(1, version=2).rstrip(), "has version 2"),
        (LINES[1][:50] + b"\n", "truncated|malformed"),
        (b"\xff\xfe\n", "malformed"),
        (b"not a record", "malformed"),
        (b"".join(LINES[1:]).replace(b"\n", b"\r"), "trailing characters"),
        (b'{"token_ids": [1]}\n', "missing required field `version`"),
        (b'{"a":' + b"[" * 100_000 + b"\n", ""),
        (changed(1, base="gone"), "its base 'gone' is on no earlier line"),
        (changed(1, base=None), "it has no base"),
        (changed(1, base_tokens=6), "its base has only 5"),
        (changed(1, tenant="t"), "another tenant"),
        (changed(1, sampled_ids=[]), r"\$.sampled_ids"),
        (changed(1, prompt_ids=[2**32]), r"\$.prompt_ids\[0\]"),
        (changed(1, logprobs=[-1, -1]), "2 logprobs for 1 sampled IDs"),
        (LINES[0], "was read before"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    with pytest.raises(ValueError, match=f"rollouts-x.jsonl, line 2: .*({cause})"):
        brief(write(tmp_path, LINES[0], line))


@pytest.mark.parametrize("name", ["", "typo"])
def test_a_wrong_folder_is_no_empty_record(tmp_path, name):
    with pytest.raises(FileNotFoundError):
        brief(tmp_path / name)


def test_a_trainer_imports_no_server():
    code = "import sys; from render_serve import read_samples; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"fastapi", "tokenizers", "jinja2", "torch", "aiohttp"}.intersection(modules)


def command(*paths):
    return CliRunner().invoke(root, ["samples", *map(str, paths)], catch_exceptions=False)


def types_of(value):
    if isinstance(value, dict):
        return tuple((key, types_of(item)) for key, item in value.items())
    if isinstance(value, list):
        (only,) = set(map(types_of, value))
        return (only,)
    assert value is not None
    return type(value)


def test_the_command_writes_the_samples_under_one_schema():
    result = command(GOLDEN_FILE)
    samples = [json.loads(line) for line in result.stdout.splitlines()]
    assert (samples, result.stderr, result.exit_code) == (list(read_samples(GOLDEN)), "", 0)
    assert len(set(map(types_of, samples))) == 1


def test_the_command_goes_on_after_damage_and_fails(tmp_path):
    result = command(write(tmp_path, *[b"{\n"] * 30, *LINES))
    assert (result.stdout, result.exit_code) == (command(GOLDEN).stdout, 1)
    *named, total = result.stderr.splitlines()
    assert (len(named), total) == (20, "lines that could not be read: 30")


def test_a_torn_line_does_not_fail_the_command(tmp_path):
    result = command(write(tmp_path, *LINES, b'{"vers'))
    assert (result.exit_code, "line 5: left out" in result.stderr) == (0, True)


def test_the_command_says_when_a_folder_holds_no_record(tmp_path):
    (tmp_path / "samples.jsonl").touch()
    with pytest.raises(SetupError, match=r"there is no rollouts-\*.jsonl in"):
        command(tmp_path)
