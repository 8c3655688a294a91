"""The index against the engines' own caches: it hears their events, and must foresee their hits."""

import json
import os
import random
import subprocess
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest

from render_serve.backends.sglang_images import label
from render_serve.fingerprint.blocks import IMAGE_UUID_PREFIX
from render_serve.router.kv.cache import WorkerCache
from render_serve.router.kv.events import decode_batch
from render_serve.router.kv.index import KvIndex
from render_serve.router.kv.predictions import PromptKeys
from tests.router.kv.one_worker import EMBED, image
from tests.support.kv_events import check_index
from tests.support.stock_servers import vllm_program

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

VLLM_CASES = {
    "plain": {},
    "reports": {"reports": True},
    "large": {"size": 48, "reports": True},
    "small": {"size": 8, "reports": True},
    "drafter": {"lookahead": 1},
    "windows": {"kinds": ["window"]},
    "hybrid": {"kinds": ["window", "full"], "reports": True},
    "partial": {"kinds": ["full", "mamba"], "size": 64, "hash_size": 16},
}
FULL, WINDOW, MAMBA = ("full", 16), ("window", 16), ("mamba", 16)
DESCRIBED, CHUNKS = {"self_describing_kv_events": True}, {"blocks_per_chunk": 3}
SCHEDULER_CASES = {
    "window": {"groups": [WINDOW, WINDOW, FULL]},
    "every window": {"groups": [FULL, WINDOW], "retention": None},
    "large window": {"groups": [("window", 32), FULL]},
    "small window": {"groups": [WINDOW, ("full", 32)]},
    "mamba": {"groups": [MAMBA, MAMBA, FULL]},
    "all kinds": {"groups": [FULL, FULL, WINDOW, MAMBA]},
    "host": {"groups": [FULL], "offload": {}},
    "host, described": {"groups": [FULL], "offload": DESCRIBED},
    "chunks": {"groups": [FULL], "offload": CHUNKS},
    "chunks, described": {"groups": [FULL], "offload": CHUNKS | DESCRIBED},
    "storage": {"groups": [FULL], "offload": {}, "storage": True},
    "storage, described": {"groups": [FULL], "offload": CHUNKS | DESCRIBED, "storage": True},
    "window on host": {"groups": [WINDOW, FULL], "offload": {}},
    "window in chunks": {"groups": [WINDOW, FULL], "offload": CHUNKS | DESCRIBED},
    "mamba on host": {"groups": [MAMBA, FULL], "offload": DESCRIBED},
    "mamba in chunks": {"groups": [MAMBA, FULL], "offload": CHUNKS},
}
# Reports change nothing in the engine, so a test can pass from one trace to the other at any time.
MENDED = ["window", "small window", "window in chunks"]
SCHEDULER_CASES |= {
    f"{case}, reports": SCHEDULER_CASES[case] | {"reports": True} for case in MENDED
}
VLLM = {"VLLM_TARGET_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": "", "VLLM_NO_USAGE_STATS": "1"}
ENVIRONMENTS = {
    "vllm": VLLM,
    "vllm_scheduler": VLLM,
    "sglang": {"PYTHONPATH": str(Path(__file__).parents[2] / "support" / "sglang_on_cpu")},
}
SGLANG_CASES = {
    "1": {"size": 1},
    "4": {"size": 4},
    "64": {"size": 64},
    "1, write through": {"size": 1, "write_back": False},
    "1, write back": {"size": 1, "write_back": True},
    "32, write through": {"size": 32, "write_back": False},
    "32, write back": {"size": 32, "write_back": True},
}


def workload(seed=0, count=1500):
    """Conversations that go on, branch and repeat. Many end on a block's last token."""
    rng, requests = random.Random(seed), []

    def words():
        return [rng.randrange(3)] * rng.choice((5, 11, 16, 32))

    for _ in range(count):
        prompt, output, salt, adapter = rng.choice(requests[-30:] or [([], [], None, None)])
        move = rng.random()
        if move < 0.15 or not 0 < len(prompt) < 250:
            prompt, salt = [rng.randrange(3)] * 32 + words(), rng.choice([None, None, "salt"])
            adapter = rng.choice([None, None, None, "a", "salt"])
        elif move < 0.5:
            prompt = prompt + output + words()
        elif move < 0.8:
            prompt = prompt[: rng.randint(min(32, len(prompt)), len(prompt))] + words()
        requests.append((prompt, words(), salt, adapter))
    return requests


REQUESTS = workload()


def with_images(prompt, *rest):
    """Each run of token 1 or 2 becomes a picture, so that two of a size differ in nothing else."""
    tokens, images = [], []
    for token, run in groupby(prompt):
        length = len(list(run))
        images += (
            [image(f"{token} {length}", len(tokens), length - 1)] if token and length > 4 else []
        )
        tokens += [*[EMBED] * (length - 1), 3] if token and length > 4 else [token] * length
    return tokens, *rest, *images


PICTURED = [with_images(*request) for request in REQUESTS[:800]]
SENT = [
    [*r[:4], *((i.start, i.end, IMAGE_UUID_PREFIX + i.file.digest, label(i)) for i in r[4:])]
    for r in PICTURED
]
VLLM_CASES |= {
    f"{case}, images": VLLM_CASES[case] | {"requests": SENT}
    for case in ("reports", "small", "drafter")
}
SGLANG_IMAGE_CASES = {
    f"{size}, {'dynamo' if dynamo else 'default'}": {
        "size": size,
        "dynamo": dynamo,
        "requests": SENT,
    }
    for size, dynamo in ((1, True), (4, True), (64, True), (1, False))
}


def drive(python, engine, cases, folder, count=None):
    script, result = Path(__file__).with_name(f"drive_{engine}.py"), folder / "traces.json"
    done = subprocess.run(
        [python, script, result],
        input=json.dumps({name: {"requests": REQUESTS[:count]} | cases[name] for name in cases}),
        env=os.environ | ENVIRONMENTS[engine],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(result.read_text())


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    python = Path(vllm_program()).with_name("python")
    return drive(python, "vllm", VLLM_CASES, tmp_path_factory.mktemp("vllm"))


@pytest.fixture(scope="module")
def scheduler(tmp_path_factory):
    python = Path(vllm_program()).with_name("python")
    return drive(python, "vllm_scheduler", SCHEDULER_CASES, tmp_path_factory.mktemp("vllm"), 1000)


@pytest.fixture(scope="module")
def sglang(tmp_path_factory):
    if not (program := os.environ.get("RENDER_SERVE_TEST_SGLANG")):
        pytest.skip("RENDER_SERVE_TEST_SGLANG is not set")
    python = Path(program).with_name("python")
    return drive(
        python, "sglang", SGLANG_CASES | SGLANG_IMAGE_CASES, tmp_path_factory.mktemp("sglang")
    )


class Followed:
    """What an index that hears the trace from request `start` on expects of each request.

    While it wants reports it hears those of `reported`, and then a request takes ten seconds.
    """

    def __init__(self, trace, start=0, reported=None, requests=REQUESTS):
        self.index = KvIndex(10_000, 600, lambda: 10 * len(self.ours) if reported else 0)
        self.cache = self.index.add()
        self.cache.following, self.ours, self.credits, self.most = True, [], [], 0
        if reported and start:  # As the subscriber does when it has missed batches.
            self.index.drop_events(self.cache, lost=True)
        self.theirs, payloads, self.loaded = map(list, zip(*trace[start:], strict=True))
        for request, batches in zip(requests[start:], payloads, strict=False):
            prompt, _, salt, adapter, *images = request
            keys = PromptKeys(np.array(prompt, np.uint32), salt, adapter=adapter, images=images)
            if reported and self.index.wants_reports(self.cache):
                batches = reported[start + len(self.ours)][1]
            hits, credits = self.index.weigh(keys, [self.cache])
            self.ours += hits
            self.credits += credits
            for payload in batches:
                self.index.apply(self.cache, decode_batch(bytes.fromhex(payload)).events)
            self.most = max(self.most, self.index.blocks)
            check_index(self.index)
        self.precise = self.index.is_precise(self.cache)
        self.errors = np.subtract(self.ours, self.theirs)


@pytest.mark.parametrize("case", ["plain", "reports"])
def test_vllms_hits_are_foreseen_exactly(vllm, case):
    followed = Followed(vllm[case])
    assert followed.ours == followed.theirs
    assert followed.precise
    assert len(set(followed.theirs)) > 10


def test_reports_mend_a_late_start(vllm):
    unaided, mended = (Followed(vllm[case], start=500) for case in ("plain", "reports"))
    assert unaided.index.wants_reports(unaided.cache)
    assert unaided.errors.max() == mended.errors.max() == 0
    assert unaided.errors[100:].any()
    assert not mended.errors[100:].any()


@pytest.mark.parametrize("case", ["large", "small"])
def test_a_first_block_that_is_held_twice_is_forgotten_early_and_never_late(vllm, case):
    followed = Followed(vllm[case])
    assert followed.errors.max() == 0
    assert np.mean(followed.errors > -16) > 0.95


def test_a_drafter_costs_at_most_the_last_block(vllm):
    assert set(Followed(vllm["drafter"]).errors) == {0, 16}


def test_windows_alone_are_not_taken_for_an_empty_cache(vllm):
    followed = Followed(vllm["windows"])
    assert any(followed.theirs)
    assert not followed.precise
    assert not followed.index.wants_reports(followed.cache)


def test_a_hybrid_model_is_followed_while_requests_overlap(vllm):
    followed = Followed(vllm["hybrid"])
    assert followed.errors.max() == 0
    assert np.mean(followed.errors == 0) > 0.99


def test_partial_blocks_leave_the_whole_ones_alone(vllm):
    followed = Followed(vllm["partial"])
    assert any(hit % 64 for hit in followed.theirs)
    assert (followed.cache.block_size, followed.index.wants_reports(followed.cache)) == (64, False)
    assert sum(followed.ours) > 0.9 * sum(hit - hit % 64 for hit in followed.theirs)


@pytest.mark.parametrize(
    "case", [case for case in SCHEDULER_CASES if case.removesuffix(", reports") not in MENDED]
)
def test_groups_and_tiers_are_foreseen_exactly(scheduler, case):
    followed = Followed(scheduler[case])
    # A prompt that was loaded whole is reported whole, though its last token is computed.
    most = [len(prompt) - 1 for prompt, *_ in REQUESTS[: len(followed.theirs)]]
    assert followed.ours == np.minimum(followed.theirs, most).tolist()
    assert followed.precise
    assert len(set(followed.theirs)) > 5
    near, settings = np.subtract(followed.theirs, followed.loaded), SCHEDULER_CASES[case]
    far, worth = followed.ours - near, followed.credits - near
    assert (np.count_nonzero(far) > 100) == ("offload" in settings)
    assert (far // 4 <= worth).all()
    assert (worth <= far - far // 4).all()
    assert (worth < far // 2).any() == ("storage" in settings)


@pytest.mark.parametrize("case", MENDED)
def test_windows_are_foreseen_exactly_but_for_stores_that_look_like_reports(
    scheduler, case, monkeypatch
):
    """This trace has no reports. A router cannot know that, as another may have asked for them."""
    monkeypatch.setattr(WorkerCache, "is_report", lambda *_: False)
    followed = Followed(scheduler[case])
    most = [len(prompt) - 1 for prompt, *_ in REQUESTS[: len(followed.theirs)]]
    errors = followed.ours - np.minimum(followed.theirs, most)
    assert errors.min() == 0
    # Of a window's smaller blocks, only those that end with one of full attention are checked.
    assert np.mean(errors > 0) <= (0.01 if case == "small window" else 0)


@pytest.mark.parametrize("case", MENDED)
@pytest.mark.parametrize("start", [0, 300])
def test_reports_mend_what_a_windows_events_leave_open(scheduler, case, start):
    """While reports are asked for, a short prompt's store is taken for one, and loses a copy."""
    followed = Followed(scheduler[case], start, scheduler[f"{case}, reports"])
    errors, unaided = followed.errors[100:], Followed(scheduler[case], start).errors[100:]
    assert np.count_nonzero(errors) < np.count_nonzero(unaided) / 5
    assert np.mean(errors == 0) > (0.94 if (case, start) == ("window", 300) else 0.95)
    assert np.mean(errors > 0) < 0.01


@pytest.mark.parametrize("case", SGLANG_CASES)
def test_sglangs_hits_are_foreseen_to_the_block(sglang, case):
    followed, step = Followed(sglang[case]), max(SGLANG_CASES[case]["size"], 16)
    assert [hit // step for hit in followed.ours] == [hit // step for hit in followed.theirs]
    assert followed.errors.max() == 0
    assert followed.precise
    if "write_back" in SGLANG_CASES[case]:
        worth = sum(followed.ours) - sum(followed.loaded) / 4
        assert sum(followed.credits) == pytest.approx(worth, rel=0.02)
        assert sum(followed.loaded) > sum(followed.theirs) / 5
    else:
        assert followed.most < 400  # For 1,600 tokens.


def past_an_image(hits):
    return sum(hit > r[4].end for hit, r in zip(hits, PICTURED, strict=True) if r[4:])


@pytest.mark.parametrize("case", ["reports", "small", "drafter"])
def test_vllms_hits_on_images_are_foreseen_as_those_on_text_are(vllm, case):
    followed = Followed(vllm[f"{case}, images"], requests=PICTURED)
    assert past_an_image(followed.ours) > 200
    if case == "small":
        assert followed.errors.max() == 0
        assert np.mean(followed.errors > -16) > 0.95
    else:
        assert set(followed.errors) == ({0, 16} if case == "drafter" else {0})


@pytest.mark.parametrize("case", SGLANG_IMAGE_CASES)
def test_sglangs_hits_are_foreseen_up_to_the_first_image_that_it_does_not_label(sglang, case):
    followed, settings = Followed(sglang[case], requests=PICTURED), SGLANG_IMAGE_CASES[case]
    hits, step = followed.theirs, max(settings["size"], 16)
    assert past_an_image(hits) > 200
    if not settings["dynamo"]:
        hits = [
            min([hit, *(i.start for i in r[4:])]) for hit, r in zip(hits, PICTURED, strict=True)
        ]
    assert [hit // step for hit in followed.ours] == [hit // step for hit in hits]
    assert followed.precise
