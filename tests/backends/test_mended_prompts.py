"""Where we mend what a template writes and a stock engine does not, it still gets IDs."""

import pytest

from render_serve import Renderer
from tests.support.chat_templates import QUIRKS
from tests.support.chats import write_model
from tests.support.fake_trtllm import FakeTrtllm


@pytest.mark.parametrize("name", ["naming_ids", "inline_results", "three_efforts"])
async def test_every_feature_passes(fleet, tmp_path, name):
    fleet.renderer = Renderer.from_pretrained(write_model(tmp_path, QUIRKS[name]))
    worker = await fleet.add(FakeTrtllm)
    await fleet.route(worker)
    row = fleet.row(worker)
    assert row["grade"] == "compatible"
    assert all(row["features"].values()), row["explanation"]
