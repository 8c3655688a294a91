"""Granite on our worker, behind the router's own command, driven by unmodified SDKs."""

from itertools import pairwise

import pytest

from render_serve import read_samples
from tests.support.agents import APIS, WEATHER, Agent, weather
from tests.support.data import GRANITE, model_folder
from tests.support.processes import Server, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    model_folder(GRANITE, weights=True)
    folder, model = tmp_path_factory.mktemp("record"), (GRANITE, "--served-model-name=m")
    with (
        Server("worker", *model, "--max-model-len", 2048) as worker,
        Server("router", *model, "--worker", worker.url, "--record", folder) as router,
    ):
        yield router.wait("/ready").url, folder


@pytest.mark.parametrize("api", APIS)
def test_a_tool_loop_is_one_unbroken_sequence(recording, api):
    url, folder = recording
    fields = {"temperature": 0, "cache_salt": api, "stream": api != "chat", "max_tokens": 80}
    with Agent(api, url, [WEATHER], **fields) as agent:
        calls = [agent.run(f"What is the weather in {c}?", weather) for c in ("Lima", "Oslo")]
    assert calls[0]
    for (prompt, _, sampled), (_, cached, _) in pairwise(agent.usage):
        assert cached >= (prompt + sampled - 1) // 16 * 16  # The last token was never fed.

    def samples():
        found = [(s, [turn["reply_id"] for turn in s["turns"]]) for s in read_samples(folder)]
        return any(ids[-1] == agent.replies[-1].id for _, ids in found) and found

    ids = [reply.id for reply in agent.replies]
    (sample,) = [each for each, own in wait_until(samples) if set(own) & set(ids)]
    assert [turn["reply_id"] for turn in sample["turns"]] == ids
    assert sum(sample["assistant_tokens_mask"]) == sum(sampled for *_, sampled in agent.usage)
