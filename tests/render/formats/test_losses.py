"""Formats in code keep the promise that templates keep: nothing is lost in silence."""

import pytest

from tests.support.chats import agent_request, codes, say, tool
from tests.support.code_formats import MODEL_TYPES, stand_in
from tests.support.references import unreported_losses


@pytest.mark.parametrize("name", [*MODEL_TYPES, "inkling"])
def test_a_loss_is_reported_exactly_when_there_is_one(name):
    render = stand_in(name).renderer.render
    for seed in range(60):
        request = agent_request(seed) | {"thinking": seed % 2 == 0}
        out = render(request)
        excused = {"text_dropped"} if "developer_dropped" in codes(out) else set()
        assert set(unreported_losses(request, out)) <= excused, seed
    assert codes(render({"messages": [say("user", "Q", name="clerk")]})) == {"name_dropped"}
    assert codes(render({"messages": [say("user", "Q", tools=[tool()])]})) == {"tool_text_dropped"}


def test_wording_that_harmonys_signatures_leave_out_is_reported():
    tools = [tool(), tool("find", by={"anyOf": [{"type": "string", "description": "A barcode."}]})]
    out = stand_in("harmony").renderer.render({"messages": [say("user", "Q")], "tools": tools})
    assert "barcode" not in out.text
    assert "tools[1]" in dict(out.warnings)["tool_text_dropped"]
