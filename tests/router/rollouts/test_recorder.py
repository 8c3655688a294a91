import contextlib
import dataclasses
import math
import os
import random
import shutil
import stat
import subprocess
import sys
import threading
import warnings
from functools import partial

import pytest

from render_serve import SetupError, read_samples
from render_serve.protocol.engine import SamplingParams, StructuredOutputs
from render_serve.router.rollouts import record_file
from render_serve.router.rollouts import recorder as recorder_module
from render_serve.router.rollouts.recorder import Recorder
from render_serve.router.router import Router
from tests.support.data import ROOT
from tests.support.fake_workers import CHAT, FakeOurs, continuation
from tests.support.fleet import metric, until
from tests.support.records import files_in, plain_lines, record, rollout


@pytest.fixture
async def recorder(tmp_path):
    recorder = Recorder(tmp_path / "record")
    recorder.start()
    yield recorder
    await recorder.stop()


async def write(recorder, *rollouts):
    for each in rollouts:
        recorder.record(each)
    await until(lambda: not recorder.describe()["queued"])
    return recorder.describe()


def stored_ids(directory):
    return sum(len(line["prompt_ids"] + line["sampled_ids"]) for line in plain_lines(directory))


def ids(rng, count):
    return [rng.randrange(50_000) for _ in range(count)]


async def test_a_line_says_how_it_was_sampled_and_hides_the_salt(tmp_path):
    shape = StructuredOutputs(regex="a")
    sampling = SamplingParams(
        temperature=0.5, top_k=9, logprobs_mode="processed_logprobs", structured_outputs=shape
    )
    each = rollout([1], [2, 3], logprobs=[-0.1, -math.inf], sampling=sampling, cache_salt="secret")
    await record(tmp_path, [dataclasses.replace(each, adapter_weights="/lora")])
    (line,) = plain_lines(tmp_path)
    assert (line["logprobs"], line["logprobs_mode"]) == ([-0.1, -9999], "processed_logprobs")
    assert line["sampling"].items() >= {"temperature": 0.5, "top_k": 9, "has_grammar": True}.items()
    assert (line["tenant"], line["adapter_weights"]) == (
        "5a258577de8ec70d72ceeac9a06f9c7e",
        "/lora",
    )
    assert b"secret" not in files_in(tmp_path)[0].read_bytes()


@pytest.mark.parametrize("logprobs", [[-1.0], [-1.0, math.nan]])
async def test_logprobs_that_cannot_be_aligned_are_left_out(tmp_path, logprobs):
    await record(tmp_path, [rollout([1], [2, 3], logprobs=logprobs), rollout([1], [])])
    assert [sample["has_logprobs"] for sample in read_samples(tmp_path)] == [False]


async def test_a_conversation_stores_each_token_once(tmp_path):
    rng, history, rollouts = random.Random(0), [], []
    for _ in range(60):
        rollouts.append(each := rollout(history + ids(rng, rng.randint(0, 300)), ids(rng, 50)))
        history = [*each.request.token_ids, *each.output.token_ids]
    await record(tmp_path, rollouts)
    assert stored_ids(tmp_path) == len(history)


async def test_choices_store_their_prompt_once(tmp_path):
    prompt = ids(random.Random(0), 5000)
    await record(tmp_path, [rollout(prompt, [7] * 10, choice=i) for i in range(16)])
    assert stored_ids(tmp_path) == 5000 + 16 * 10


async def test_rewriting_the_recent_history_stores_only_the_rewrite(tmp_path):
    rng, settled, rollouts = random.Random(0), [], []
    for _ in range(60):
        settled += ids(rng, 200)
        rollouts.append(rollout(settled + ids(rng, 100), ids(rng, 50)))
    await record(tmp_path, rollouts)
    assert stored_ids(tmp_path) < 60 * (350 + 128)


async def test_each_full_file_stands_alone(tmp_path, recorder, monkeypatch):
    monkeypatch.setattr(record_file, "_MOST_BYTES", 1000)
    for turn in range(1, 10):
        await write(recorder, rollout([1, 2] * turn, [1]))
    files = files_in(tmp_path / "record")
    assert len(files) > 2
    assert sum(len(s["turns"]) for path in files for s in read_samples(path)) == 9
    assert [len(sample["turns"]) for sample in read_samples(*files)] == [9]


@pytest.mark.parametrize("how", ["file moved", "folder moved", "folder deleted"])
async def test_what_is_taken_away_is_begun_anew(tmp_path, recorder, how):
    folder = tmp_path / "record"
    first = await write(recorder, rollout([1], [2]))
    if how == "folder deleted":
        shutil.rmtree(folder)
    else:
        (folder / first["file"] if how == "file moved" else folder).rename(tmp_path / "old")
    assert (await write(recorder, rollout([1, 2], [3])))["written"] == 2
    assert [sample["assistant_tokens_mask"] for sample in read_samples(folder)] == [[0, 0, 1]]


async def test_a_lost_mount_is_reported_once_until_it_is_back(tmp_path, caplog):
    mount, before = tmp_path / "mount", metric("recorded_sequences_total", result="write_failed")
    recorder = Recorder(mount / "record")
    recorder.start()
    await write(recorder, rollout([1], [2]))
    mount.rename(tmp_path / "away")
    for _ in range(3):
        state = await write(recorder, rollout([1, 2], [3]))
    assert (state["error"], state["write_failed"]) == ("No such file or directory", 3)
    assert metric("recorded_sequences_total", result="write_failed") == before + 3
    assert caplog.text.count("not being recorded") == 1
    (tmp_path / "away").rename(mount)
    assert (await write(recorder, rollout([1, 2, 3], [4])))["error"] is None
    await recorder.stop()
    assert [s["assistant_tokens_mask"] for s in read_samples(mount / "record")] == [[0, 1, 0, 1]]


def child(code, directory):
    """A process of its own, for what would harm the test's."""
    start = (
        "import asyncio, itertools, resource, sys, time\n"
        "from tests.support.records import Recorder, rollout\n"
        "recorder = Recorder(sys.argv[1])\n"
        "def settle():\n"
        "    while recorder.describe()['queued']: time.sleep(0.001)\n"
    )
    command = [sys.executable, "-B", "-c", start + code, directory]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


FULL_DISK = """
def room(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
turns = [rollout([7] * (1000 * i + 999), [7], str(i)) for i in range(7)]
room(6000)  # For two lines and a part of the third, which are written in one go.
for each in turns[:4]:
    recorder.record(each)
recorder.start()
for size, each in zip((10, 0, resource.RLIM_INFINITY), turns[4:]):
    settle()
    print(recorder.describe()["error"])
    room(size)
    recorder.record(each)
asyncio.run(recorder.stop())
print(*map(recorder.describe().get, ("error", "written", "write_failed")))
"""


def test_a_full_disk_leaves_whole_lines_and_recording_resumes(tmp_path):
    logged, *printed = child(FULL_DISK, tmp_path).communicate()[0].decode().splitlines()
    assert "not being recorded" in logged
    assert printed == ["File too large"] * 3 + ["None 3 4"]
    assert len(files_in(tmp_path)) == 2
    assert [line["reply_id"] for line in plain_lines(tmp_path)] == ["0", "1", "6"]
    (sample,) = read_samples(tmp_path)
    assert sum(sample["assistant_tokens_mask"]) == 3


ENDLESS = """
recorder.start()
for i in itertools.count():
    recorder.record(rollout([i // 5] * (20_000 * (i % 5) + 1), [i // 5], str(i)))
    if i % 5 == 4:
        settle()
        print(i, flush=True)
"""


def test_a_killed_router_leaves_every_line_that_it_had_written(tmp_path):
    with child(ENDLESS, tmp_path) as process:
        try:
            assert [int(process.stdout.readline()) for _ in range(3)] == [4, 9, 14]
        finally:
            process.kill()
    with warnings.catch_warnings(action="ignore"):  # Its last line may be torn.
        turns = [int(t["reply_id"]) for s in read_samples(tmp_path) for t in s["turns"]]
    assert turns == list(range(max(15, len(turns))))


@contextlib.contextmanager
def hung_disk(monkeypatch):
    freed, append = threading.Event(), record_file.RecordFile.append
    monkeypatch.setattr(record_file.RecordFile, "append", lambda *a: freed.wait() and append(*a))
    try:
        yield
    finally:
        freed.set()


async def test_a_hung_disk_fills_a_bounded_queue(tmp_path, recorder, monkeypatch, caplog):
    monkeypatch.setattr(recorder_module, "_QUEUE_BYTES", 100_000)
    with hung_disk(monkeypatch):
        for i in range(10):
            recorder.record(rollout([i] * 10_000, [1]))
        assert recorder.describe().items() >= {"queued": 3, "queue_full": 7}.items()
    await write(recorder)
    assert (await write(recorder, rollout([1], [2])))["written"] == 4
    assert caplog.text.count("faster than the disk") == 1


async def test_a_hung_disk_does_not_hold_up_the_stop(recorder, monkeypatch, caplog):
    monkeypatch.setattr(recorder_module, "_FLUSH_S", 0.01)
    with hung_disk(monkeypatch):
        recorder.record(rollout([1], [2]))
        await recorder.stop()
        assert "1 sequences had not reached" in caplog.text
    await write(recorder)


async def test_only_the_owner_reads_unless_the_folder_is_a_groups(tmp_path):
    (shared := tmp_path / "shared").mkdir()
    shared.chmod(0o2750)
    umask = os.umask(0o022)
    try:
        for folder in (private := tmp_path / "private", shared):
            await record(folder, [rollout([1], [2])])
    finally:
        os.umask(umask)
    paths = [private, *files_in(private), *files_in(shared)]
    assert [stat.S_IMODE(path.stat().st_mode) & 0o777 for path in paths] == [0o700, 0o600, 0o640]


@pytest.mark.parametrize(("name", "cause"), [("f", "it is not a folder"), ("f/x", "Not a dir")])
def test_an_unusable_folder_stops_the_start(tmp_path, name, cause):
    (tmp_path / "f").touch()
    with pytest.raises(SetupError, match=f"--record: cannot write to .*{name}: {cause}"):
        Recorder(tmp_path / name)


def test_an_empty_name_is_not_the_working_directory():
    with pytest.raises(SetupError, match="--record needs a folder"):
        Recorder("")


ASK = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 6}


@pytest.fixture
def routed(tmp_path, monkeypatch):
    """The recorder of the fleet's router."""
    recorder = Recorder(tmp_path)
    monkeypatch.setattr("tests.support.fleet.Router", partial(Router, recorder=recorder))
    return recorder


async def test_a_stream_that_fails_over_is_one_turn(fleet, front, routed, smol, tmp_path):
    first, second = await fleet.add(FakeOurs), await fleet.add(FakeOurs)
    client = await front(first, second)
    first.faults.append((3, "end"))
    reply = (await client.post(CHAT, json=ASK)).json()
    await write(routed)
    (sample,) = read_samples(tmp_path)
    prompt = smol.render(ASK).token_ids
    assert len(first.headers) == len(second.headers) == 1
    assert sample["token_ids"] == prompt + continuation(prompt, 6)
    assert sample["assistant_tokens_mask"] == [0] * len(prompt) + [1] * 6
    assert (sample["reply_id"], sample["model"], sample["weights"]) == (reply["id"], "m", "w")


async def test_a_reply_in_text_mode_is_counted_as_lost(fleet, front, routed, odd, caplog):
    client = await front(await fleet.add(FakeOurs, odd))
    assert (await client.post(CHAT, json=ASK)).headers["x-render-mode"] == "text"
    state = (await client.get("/server_info")).json()["router"]["record"]
    assert (state["text_mode"], state["queued"], state["written"]) == (1, 0, 0)
    assert "text mode gives no token IDs" in caplog.text
