"""The fingerprint's mutations against real engines: a habit excuses none of them."""

import functools
import json
import shutil

import pytest

from render_serve import Renderer
from render_serve.backends.client import Transport
from render_serve.backends.grading import Grader
from render_serve.backends.live_check import check_live
from render_serve.backends.registry import detect
from render_serve.pipeline.probes import Probe
from tests.support.data import GRANITE, SMOL, model_folder
from tests.support.dialects import CHAT, COMPLETIONS
from tests.support.mutations import REAL, Copy
from tests.support.stock_servers import vllm_render_server

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

CASES = {case.id: case.values for case in REAL if case.values[0] in (SMOL, GRANITE)}
# These are the router's own choices. No engine has them, and they change no worker.
for name in ("a pinned date", "control tokens parsed", "the truncation side"):
    del CASES[name]
del CASES["special"]  # It decides what we escape, and changes no ID in an engine.
CASES["unk_token"] = (*CASES["unk_token"][:4], {"prompt": "a\x04"})  # Alone, it is no prompt.
# No probe holds what shows these, so the first live re-check that does must.
LIVE_ONLY = {"unk_token", "a rare replacement", "normalized", "a branch that no probe takes"}
# The Rust renderer has no /detokenize to show a token past our last, and refuses its ID.
NEW_TOKENS = {"a new added token", "a token added in the config only"}


async def found_by(renderer, url, witness):
    """What keeps IDs from the worker for this request: 'probes', 'live' or None."""
    path, model = COMPLETIONS if "prompt" in witness else CHAT, renderer.served_as()
    (rendered,) = renderer.render_request(path, witness)
    async with Transport(None, 120) as transport:
        engine = await detect(transport, url)
        report = await grader(renderer).grade(engine, strict=False)
        if not rendered.features <= report.passed:
            return "probes"
        live = Probe("live", None, path, witness)
        outcome = await check_live(model, engine, report.predicted, live, rendered.date)
        return "live" if outcome.difference else None


@functools.lru_cache(maxsize=2)
def grader(renderer):
    return Grader(renderer.served_as())


@functools.cache
def original(model):
    return Renderer.from_pretrained(model_folder(model))


def changed(folder, model, *edits):
    copy = Copy(model, folder)
    for edit in filter(None, edits):
        edit(copy)
    copy.save()
    return copy


def serve(program, copy):
    flags = []
    for option, value in copy.options.items():
        flags += [
            "--" + option.replace("_", "-"),
            value if type(value) is str else json.dumps(value),
        ]
    return vllm_render_server(program, copy.folder, *flags)


@pytest.mark.parametrize(
    ("program", "name"),
    [
        *(("vllm-rs", name) for name in CASES if name not in NEW_TOKENS),
        # It takes half a minute to start, so it gets one change of each kind.
        ("vllm", "a token added in the config only"),
        ("vllm", "a merge removed"),
        ("vllm", "a default kwarg"),
    ],
)
async def test_a_changed_engine_gets_no_ids(tmp_path, program, name):
    model, start, edit, _, witness = CASES[name]
    ours = changed(tmp_path / "ours", model, start).load() if start else original(model)
    with serve(program, changed(tmp_path / "theirs", model, start, edit)) as url:
        assert await found_by(ours, url, witness) == ("live" if name in LIVE_ONLY else "probes")


@pytest.fixture(scope="module")
def unchanged():
    with vllm_render_server("vllm", model_folder(SMOL)) as url:
        yield url


@pytest.mark.parametrize(
    "name",
    [
        "two IDs swapped",
        "a new added token",
        "a merge reordered",
        "a BOS",
        "lstrip",
        "a word in the template",
        "a space in the template",
        "a tool_use template",
        "a branch that no probe takes",
    ],
)
async def test_a_changed_router_sends_no_ids_to_the_python_server(tmp_path, unchanged, name):
    model, _, edit, _, witness = CASES[name]
    assert await found_by(original(model), unchanged, witness) is None
    found = await found_by(changed(tmp_path / "ours", model, edit).load(), unchanged, witness)
    assert found == ("live" if name in LIVE_ONLY else "probes")


async def test_files_that_change_under_a_running_router_do_not_count(tmp_path, unchanged):
    model, _, edit, _, witness = CASES["two IDs swapped"]
    ours = changed(tmp_path / "ours", model, edit).load()
    shutil.copyfile(model_folder(model) / "tokenizer.json", tmp_path / "ours/tokenizer.json")
    assert await found_by(ours, unchanged, witness) == "probes"
