"""Checks of what the router predicts for an engine."""

from render_serve.backends.client import Transport
from render_serve.backends.comparing import compare
from render_serve.backends.grading import Grader
from render_serve.backends.registry import detect
from render_serve.pipeline.probes import Probe
from render_serve.render.renderer import utc_today
from tests.support.chats import agent_request
from tests.support.fake_workers import CHAT


async def agent_outcomes(url, renderer, count):
    """How the prediction alone fares on generated requests: {"agreed"}, or each difference."""
    async with Transport(None, 200) as transport:
        backend = await detect(transport, url)
        report = await Grader(renderer.served_as("m")).grade(backend, strict=False)
        found = set()
        for seed in range(count):
            probe = Probe("live", None, CHAT, agent_request(seed, ["<|im_end|>", " 1234 "]))
            outcome = await compare(report.predicted, backend, probe, utc_today())
            if outcome.agrees:
                found.add("agreed")
            elif not outcome.refusals[1]:  # Where it refuses, a re-check is skipped.
                found.add(f"{seed}: {outcome.lines(('predicted', 'engine'))}")
        return found


async def mode_of(fleet, request):
    reply = await fleet.router.generate(request)
    await getattr(reply, "body", reply).aclose()
    return reply.headers["x-render-mode"]
