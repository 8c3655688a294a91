"""A grade is a prediction: requests that use only passed features get the engine's own IDs."""

import pytest

from render_serve import Renderer
from render_serve.backends.client import Transport
from render_serve.backends.grading import Grader
from render_serve.backends.registry import detect
from render_serve.pipeline.probes import Probe
from tests.support.chats import agent_request
from tests.support.data import SMOL, model_folder
from tests.support.dialects import CHAT
from tests.support.stock_servers import vllm_render_server

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.mark.parametrize(("engine", "loader"), [("vllm", "transformers"), ("vllm-rs", "file")])
async def test_the_grades_hold_for_requests_that_are_not_probes(engine, loader):
    renderer = Renderer.from_pretrained(model_folder(SMOL), tokenizer_loader=loader)
    compared = 0
    with vllm_render_server(engine, model_folder(SMOL)) as url:
        async with Transport(None, 60) as client:
            peer = await detect(client, url)
            assert peer.name == engine
            passed = (await Grader(renderer.served_as()).grade(peer, strict=True)).passed
            for seed in range(600):
                body = agent_request(seed, ["<|im_end|>"] * (seed % 9 == 0))
                if (ours := renderer.render(body)).features <= passed:
                    theirs = await peer.ids(Probe("", None, CHAT, body), ours.date)
                    assert theirs == ours.token_ids, seed
                    compared += 1
    assert compared >= 30
